#include "base/mem.h"
#include "cli/client/client.h"
#include "cli/commands/commands.h"
#include "cli/terminal.h"

static const struct flag flags[] = {
    {"data", "DIR", "Read the server's key from this data directory"},
    {0},
};

static int login(const struct args *args, struct error *err)
{
    scoped_response struct response link = {0};
    scoped_client struct client *client = client_open(args, CLIENT_LASTING, err);

    if (!client || client_post(client, JSON_LITERAL("{}"), &link, err, "/v1/sign-in-links") < 0)
        return -1;
    scoped_free char *path = json_strdup(json_get(link.json, "path"));
    if (!path)
        return error_set(err, ERR_INTERNAL, "refused", "%s gave no link", client_url(client));
    say(stdout, "%s%s\n", client_url(client), path);
    return STATUS_OK;
}

const struct subcommand login_subcommand = {
    .name = "login",
    .summary = "Print a link that signs in to the run browser",
    .syntax = {"", 0, 0},
    .syntax.about =
        "Prints a link that signs one browser in under your key. It works once, within\n"
        "15 minutes.",
    .syntax.groups = {flags},
    .act = login,
};
