#include "base/io/http_client.h"
#include "base/mem.h"
#include "cli/client/client.h"
#include "cli/client/input.h"
#include "cli/commands/commands.h"
#include "cli/terminal.h"

#include <string.h>

static int list(struct client *client, const struct args *args, struct error *err)
{
    scoped_buf struct buf agents = {0};

    if (client_list(client, "/v1/agents?limit=1000", INT64_MAX, &agents, err) < 0)
        return -1;
    if (args_value(args, "json")) {
        say_json(stdout, json_of(&agents));
        return STATUS_OK;
    }
    json_each (agent, json_of(&agents)) {
        scoped_free char *name = one_line(json_get(agent, "name"), 64);
        scoped_free char *about = json_strdup(json_get(json_get(agent, "agent"), "description"));
        say(stdout, "%s@%.0f  %.*s\n", name, json_double(json_get(agent, "version"), 0),
            about ? (int)strcspn(about, "\n") : 0, about ? about : "");
    }
    return STATUS_OK;
}

static int act(const struct args *args, struct error *err)
{
    static const struct {
        const char *word, *method;
        size_t operands;
    } verbs[] = {{"list", NULL, 1}, {"get", "GET", 2}, {"put", "PUT", 3}, {"delete", "DELETE", 2}};
    scoped_response struct response reply = {0};
    scoped_buf struct buf body = {0};
    size_t verb = 0;

    while (verb < countof(verbs) && strcmp(verbs[verb].word, args->operands[0]) != 0)
        verb++;
    if (verb == countof(verbs) || args->operand_count != verbs[verb].operands)
        return usage_error(err, "expected list, get NAME, put NAME FILE or delete NAME");
    if (args->operand_count == 3 && read_text_file(args->operands[2], &body, err) < 0)
        return -1;
    scoped_client struct client *client = client_open(args, CLIENT_BRIEF, err);
    if (!client)
        return -1;
    if (!verbs[verb].method)
        return list(client, args, err);
    scoped_free char *name = url_escape(args->operands[1]);
    scoped_free char *path = xprintf("/v1/agents/%s", name);
    if (connection_send(client_connection(client), verbs[verb].method, path, &body, &reply, err) <
        0)
        return -1;
    say_json(stdout, reply.json);
    return STATUS_OK;
}

const struct subcommand agent_subcommand = {
    .name = "agent",
    .summary = "List, print, store or delete stored agents",
    .syntax = {"list | get NAME | put NAME FILE | delete NAME", 1, 3},
    .syntax.about = "`get` prints one JSON file that holds the agent and its sub-agents, and that\n"
                    "`put` accepts on any server. NAME@2 is the second version.",
    .syntax.groups = {client_flags},
    .act = act,
};
