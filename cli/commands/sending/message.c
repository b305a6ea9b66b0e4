#include "cli/client/client.h"
#include "cli/client/input.h"
#include "cli/commands/commands.h"
#include "cli/commands/sending/send.h"

static int send_message(const struct args *args, struct error *err)
{
    scoped_buf struct buf body = {0};

    if (require_utf8("TEXT", args->operands[1], err) < 0)
        return -1;
    json_open(&body, NULL, '{');
    json_put_str(&body, "text", args->operands[1]);
    json_put_bool(&body, "interrupt", args_value(args, "interrupt") != NULL);
    json_close(&body, '}');
    return send_to_run(args, "messages", json_of(&body), err);
}

static const struct flag flags[] = {
    {"interrupt", NULL, "End a sleep or a wait for a signal, so that it is read soon"},
    {0},
};

const struct subcommand message_subcommand = {
    .name = "message",
    .summary = "Say something to a run's model",
    .syntax = {"RUN TEXT", 2, 2},
    .syntax.about = "The model reads it before it writes its next step. For a run that has ended,\n"
                    "see `reprise follow-up`.",
    .syntax.groups = {flags, send_flags, client_flags},
    .act = send_message,
};
