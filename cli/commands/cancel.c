#include "cli/client/follow.h"
#include "cli/client/report.h"
#include "cli/commands/commands.h"
#include "cli/terminal.h"

static int cancel(const struct args *args, struct error *err)
{
    scoped_response struct response run = {0};
    const char *id = run_operand(args, err);
    scoped_client struct client *client = id ? client_open(args, CLIENT_BRIEF, err) : NULL;

    if (!client || cancel_run(client, id, &run, err) < 0)
        return -1;
    if (args_value(args, "json"))
        say_json(stdout, run.json);
    else
        report_outcome(stdout, client, run.json);
    return json_is(json_get(run.json, "status"), "cancelled") ? STATUS_OK : STATUS_FAILED;
}

const struct subcommand cancel_subcommand = {
    .name = "cancel",
    .summary = "Cancel a run",
    .syntax = {"RUN", 1, 1},
    .syntax.about = "Cancels a run and waits for it to stop. A write in flight settles first.\n\n"
                    "Exit status: 0 cancelled, 1 it had ended otherwise, 2 could not be asked.",
    .syntax.groups = {client_flags},
    .act = cancel,
};
