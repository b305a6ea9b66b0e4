#include "base/mem.h"
#include "cli/client/client.h"
#include "cli/commands/commands.h"
#include "cli/terminal.h"

static const struct flag flags[] = {
    {"family", NULL, "Also delete its relatives: forks, replays, follow-ups and sub-agents"},
    {0},
};

static int delete_run(const struct args *args, struct error *err)
{
    scoped_response struct response reply = {0};
    const char *id = run_operand(args, err);
    scoped_client struct client *client = id ? client_open(args, CLIENT_BRIEF, err) : NULL;

    if (!client)
        return -1;
    scoped_free char *path =
        xprintf("/v1/runs/%s%s", id, args_value(args, "family") ? "?family=true" : "");
    if (connection_send(client_connection(client), "DELETE", path, &(struct buf){0}, &reply, err) <
        0)
        return -1;
    if (args_value(args, "json")) {
        say_json(stdout, reply.json);
        return STATUS_OK;
    }
    json_each (member, json_get(reply.json, "deleted")) {
        scoped_free char *name = json_strdup(member);
        say(stdout, "Deleted %s\n", name ? name : "");
    }
    return STATUS_OK;
}

const struct subcommand delete_subcommand = {
    .name = "delete",
    .summary = "Delete a finished run, or its family",
    .syntax = {"RUN", 1, 1},
    .syntax.about =
        "Deletes a run for good, with the files that nothing else uses. A run that has\n"
        "relatives goes only with all of them, once all have ended.",
    .syntax.groups = {flags, client_flags},
    .act = delete_run,
};
