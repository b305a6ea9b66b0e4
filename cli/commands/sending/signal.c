#include "cli/client/client.h"
#include "cli/client/input.h"
#include "cli/commands/commands.h"
#include "cli/commands/sending/send.h"

static int send_signal(const struct args *args, struct error *err)
{
    scoped_buf struct buf body = {0};

    json_open(&body, NULL, '{');
    json_put_str(&body, "name", args->operands[1]);
    if (require_utf8("NAME", args->operands[1], err) < 0 ||
        (args->operand_count > 2 && put_json_or_text(&body, "value", args->operands[2], err) < 0))
        return -1;
    json_close(&body, '}');
    return send_to_run(args, "signals", json_of(&body), err);
}

const struct subcommand signal_subcommand = {
    .name = "signal",
    .summary = "Send a signal to a run",
    .syntax = {"RUN NAME [VALUE]", 2, 3},
    .syntax.about = "The run's wait_for_signal(NAME) returns VALUE: JSON, or else text, or True\n"
                    "without one. A signal that comes early is kept.",
    .syntax.groups = {send_flags, client_flags},
    .act = send_signal,
};
