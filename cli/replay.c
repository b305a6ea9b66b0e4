#include "base/mem.h"
#include "cli/commands.h"
#include "cli/follow.h"

static int replay(const struct args *args, struct error *err)
{
    const char *id = run_operand(args, err);
    scoped_client struct client *client = id ? client_open(args, CLIENT_RUNS_CODE, err) : NULL;

    if (!client)
        return -1;
    scoped_free char *path = xprintf("/v1/runs/%s/replay", id);
    return follow_run(client, args, path, JSON_LITERAL("{}"), 1, err);
}

const struct command replay_command = {
    .name = "replay",
    .summary = "Run a run's code again from its journal, and compare",
    .syntax = {"RUN", 1, 1},
    .syntax.about =
        "Runs the code of a run that has ended again, calling no model and no tool, and\n"
        "prints the verdict.\n\n"
        "Exit status: 0 identical, 1 diverged, 2 could not be run, 3 cancelled, 5 inconclusive.",
    .syntax.groups = {client_flags},
    .act = replay,
};
