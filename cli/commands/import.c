#include "cli/client/transfer.h"
#include "cli/commands/commands.h"
#include "cli/terminal.h"

static int import(const struct args *args, struct error *err)
{
    scoped_response struct response run = {0};
    scoped_client struct client *client = client_open(args, CLIENT_BRIEF, err);

    if (!client || import_file(client, args->operands[0], &run, err) < 0)
        return -1;
    if (args_value(args, "json")) {
        say_json(stdout, run.json);
        return STATUS_OK;
    }
    say_block(stderr, "Sealed by ", json_get(json_get(run.json, "imported"), "signer"));
    say_block(stdout, "", json_get(run.json, "id"));
    return STATUS_OK;
}

const struct subcommand import_subcommand = {
    .name = "import",
    .summary = "Take in a run that was exported",
    .syntax = {"FILE", 1, 1},
    .syntax.about =
        "Checks a file from `reprise export` (- for standard input), stores its run under the\n"
        "same id, and prints the id. Nothing is executed.",
    .syntax.groups = {client_flags},
    .act = import,
};
