#include "cli/client/transfer.h"
#include "cli/commands/commands.h"

static int export(const struct args *args, struct error *err)
{
    const char *id = run_operand(args, err);
    scoped_client struct client *client = id ? client_open(args, CLIENT_BRIEF, err) : NULL;

    if (!client)
        return -1;
    scoped_free char *path = xprintf("/v1/runs/%s/export", id);
    return download_file(client, path, args_value(args, "output"), err);
}

static const struct flag flags[] = {
    {"output", "FILE", "Write to this file, not to standard output", .letter = 'o'},
    {0},
};

const struct subcommand export_subcommand = {
    .name = "export",
    .summary = "Write a run and its files as one file",
    .syntax = {"RUN", 1, 1},
    .syntax.about =
        "Writes a run that has ended, with its inputs and artifacts, for `reprise import` or\n"
        "`reprise replay FILE` on any machine. The file holds all that the run saw and did,\n"
        "and the seed of its random numbers, so share it with care.",
    .syntax.groups = {flags, client_flags},
    .act = export,
};
