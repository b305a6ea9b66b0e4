#include "base/id.h"
#include "base/mem.h"
#include "cli/client/follow.h"
#include "cli/client/transfer.h"
#include "cli/commands/commands.h"

#include <string.h>
#include <unistd.h>

static int replay_run(struct client *client, const struct args *args, const char *id,
                      struct error *err)
{
    scoped_free char *path = xprintf("/v1/runs/%s/replay", id);

    return follow_run(client, args, path, JSON_LITERAL("{}"), 1, err);
}

static int replay_file(const struct args *args, const char *path, struct error *err)
{
    scoped_response struct response run = {0};
    char id[ID_SIZE];

    if (strcmp(path, "-") != 0 && access(path, F_OK) < 0)
        return usage_error(err, "'%s' is not a run's id, as `reprise list` shows them, or a file",
                           path);
    scoped_client struct client *client = client_open(args, CLIENT_SCRATCH, err);
    if (!client || import_file(client, path, &run, err) < 0)
        return -1;
    if (!id_valid("run", json_copy(json_get(run.json, "id"), id, sizeof(id))))
        return error_set(err, ERR_UNAVAILABLE, "refused", "the server's reply is not a run");
    return replay_run(client, args, id, err);
}

static int replay(const struct args *args, struct error *err)
{
    if (!id_valid("run", args->operands[0]))
        return replay_file(args, args->operands[0], err);
    scoped_client struct client *client = client_open(args, CLIENT_RUNS_CODE, err);
    return client ? replay_run(client, args, args->operands[0], err) : -1;
}

const struct subcommand replay_subcommand = {
    .name = "replay",
    .summary = "Run a run's code again from its journal, and compare",
    .syntax = {"RUN|FILE", 1, 1},
    .syntax.about =
        "Runs the code of a run that has ended again, calling no model and no tool, and\n"
        "prints the verdict. A FILE from `reprise export` is imported first; if no server\n"
        "answers, into a temporary one that keeps nothing.\n\n"
        "Exit status: 0 identical, 1 diverged, 2 could not be run, 3 cancelled, 5 inconclusive.",
    .syntax.groups = {client_flags},
    .act = replay,
};
