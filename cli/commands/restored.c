/* reprise restored: the runs that came from a backup, and the operator's word on them. */
#include "cli/client/client.h"
#include "cli/commands/commands.h"
#include "cli/terminal.h"

#include <inttypes.h>

static const struct flag flags[] = {
    {"clear", NULL, "Let them write unasked: none would repeat a write made since the backup"},
    {0},
};

static int restored(const struct args *args, struct error *err)
{
    scoped_response struct response reply = {0};
    scoped_client struct client *client = client_open(args, CLIENT_BRIEF, err);
    bool clears = args_value(args, "clear");

    if (!client || connection_send(client_connection(client), clears ? "DELETE" : "GET",
                                   "/v1/restored", &(struct buf){0}, &reply, err) < 0)
        return -1;
    int64_t runs = json_int(json_get(reply.json, "runs"), 0);
    if (args_value(args, "json"))
        say_json(stdout, reply.json);
    else if (!runs)
        say(stdout, "No run is marked as restored from a backup.\n");
    else
        say(stdout, "Restored runs: %" PRId64 ", unfinished: %" PRId64 ". %s\n", runs,
            json_int(json_get(reply.json, "unfinished"), 0),
            clears ? "The mark is cleared, and they go on."
                   : "They and their forks ask before each write.");
    return STATUS_OK;
}

const struct subcommand restored_subcommand = {
    .name = "restored",
    .summary = "Show or clear the mark on runs that came from a backup",
    .syntax = {"", 0, 0},
    .syntax.about =
        "A backup does not know of writes that were made after it, so its runs and their\n"
        "forks ask before each write. Decide or cancel those that may have gone on, and\n"
        "then clear the mark. Needs the server's administrator's key.",
    .syntax.groups = {flags, client_flags},
    .act = restored,
};
