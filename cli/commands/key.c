#include "base/json/write.h"
#include "base/mem.h"
#include "cli/client/client.h"
#include "cli/commands/commands.h"
#include "cli/commands/directory/key_replace.h"
#include "cli/terminal.h"
#include "server/request/projects.h"

#include <string.h>

#define ROW "%-24s  %-22s  %-24s  %s\n"

static int create(const struct args *args, struct client *client, struct error *err)
{
    scoped_free char *scopes = xstrdup(args_value(args, "scopes"));
    scoped_response struct response made = {0};
    scoped_buf struct buf body = {0};
    char *rest = NULL;

    json_open(&body, NULL, '{');
    json_put_str(&body, "name", args->operands[1]);
    json_open(&body, "scopes", '[');
    for (char *scope = strtok_r(scopes, ", ", &rest); scope; scope = strtok_r(NULL, ", ", &rest))
        json_put_str(&body, NULL, scope);
    json_close(&body, ']');
    json_close(&body, '}');
    if (client_post(client, json_of(&body), &made, err, "/v1/keys") < 0)
        return -1;
    if (args_value(args, "json")) {
        say_json(stdout, made.json);
        return STATUS_OK;
    }
    scoped_free char *key = one_line(json_get(made.json, "key"), 200);
    say(stdout, "%s\n", key);
    say(stderr, "Keep this key now: it cannot be shown again.\n");
    return STATUS_OK;
}

static void print_row(struct json key)
{
    scoped_free char *name = one_line(json_get(key, "name"), NAME_SIZE);
    scoped_free char *created = one_line(json_get(key, "created_at"), 40);
    scoped_free char *revoked = one_line(json_get(key, "revoked_at"), 40);
    scoped_buf struct buf scopes = {0};

    json_each (scope, json_get(key, "scopes")) {
        buf_puts(&scopes, scopes.len ? "," : "");
        json_decode(scope, &scopes);
    }
    say(stdout, ROW, name, buf_str(&scopes), created,
        json_present(json_get(key, "revoked_at")) ? revoked : "-");
}

static int list(const struct args *args, struct client *client, struct error *err)
{
    scoped_buf struct buf keys = {0};

    if (client_list(client, "/v1/keys?limit=1000", INT64_MAX, &keys, err) < 0)
        return -1;
    if (args_value(args, "json")) {
        say_json(stdout, json_of(&keys));
        return STATUS_OK;
    }
    printf(ROW, "NAME", "SCOPES", "CREATED", "REVOKED");
    json_each (key, json_of(&keys))
        print_row(key);
    return STATUS_OK;
}

static int revoke_key(const struct args *args, struct client *client, struct error *err)
{
    scoped_free char *path = xprintf("/v1/keys/%s", args->operands[1]);
    scoped_response struct response key = {0};

    if (connection_send(client_connection(client), "DELETE", path, &(struct buf){0}, &key, err) < 0)
        return -1;
    if (args_value(args, "json"))
        say_json(stdout, key.json);
    else
        say(stdout, "Revoked %s.\n", args->operands[1]);
    return STATUS_OK;
}

static int manage(const struct args *args, struct error *err)
{
    const char *verb = args->operands[0], *project = args_value(args, "project");
    int (*act)(const struct args *, struct client *, struct error *) =
        strcmp(verb, "create") == 0   ? create
        : strcmp(verb, "list") == 0   ? list
        : strcmp(verb, "revoke") == 0 ? revoke_key
                                      : NULL;

    if (strcmp(verb, "replace") == 0)
        return key_replace(args, err);
    if (!act || args->operand_count != (act == list ? 1 : 2))
        return usage_error(err, "expected create NAME, list, revoke NAME or replace KEY");
    if (args_value(args, "accept-loss"))
        return usage_error(err, "--accept-loss is for replace signing");
    if (act != list && !is_plain_name(args->operands[1]))
        return usage_error(err, "NAME: " PLAIN_NAME_RULE);
    if ((act == create) != (args_value(args, "scopes") != NULL))
        return usage_error(err, "create, and nothing else, needs --scopes, such as read,run");
    if (project)
        setenv(PROJECT_VARIABLE, project, 1);
    scoped_client struct client *client = client_open(args, CLIENT_BRIEF, err);
    return client ? act(args, client, err) : -1;
}

static const struct flag flags[] = {
    {"scopes", "LIST", "What a new key may do: any of read,run,review,admin,metrics"},
    {"project", "NAME", "The project, if it is not your key's own"},
    {"accept-loss", NULL, "Replace the signing key though the cluster's secret is lost"},
    {0},
};

const struct subcommand key_subcommand = {
    .name = "key",
    .summary = "Create, list or revoke API keys; replace the data directory's keys",
    .syntax = {"create NAME | list | revoke NAME | replace signing|admin", 1, 2},
    .syntax.about =
        "Manages one project's API keys. A new key is printed once.\n\n"
        "`replace` makes a new signing.key or admin.key in the data directory, whether or not\n"
        "the old one is at hand. Stop the server first. Runs that the old key sealed are\n"
        "sealed again, so they still verify. With REPRISE_DATABASE_URL, it replaces the keys\n"
        "that the servers share: the administrator's becomes $REPRISE_API_KEY.",
    .syntax.groups = {flags, client_flags},
    .act = manage,
};
