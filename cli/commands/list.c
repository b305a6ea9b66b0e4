#include "base/json/write.h"
#include "base/mem.h"
#include "cli/client/client.h"
#include "cli/commands/commands.h"
#include "cli/terminal.h"

#include <inttypes.h>
#include <string.h>

#define DEFAULT_LIMIT 20
#define PAGE_MAX 1000
#define ROW "%-30s  %-9s  %-6s  %-20s  %5s  %s\n"

static void print_row(struct json run)
{
    struct json task = json_get(run, "task");
    scoped_free char *id = one_line(json_get(run, "id"), 40);
    scoped_free char *status = one_line(json_get(run, "status"), 20);
    scoped_free char *kind = one_line(json_get(run, "kind"), 20);
    scoped_free char *created = one_line(json_get(run, "created_at"), 40);
    scoped_free char *to_the_second = xprintf("%.19sZ", created);
    scoped_free char *steps = one_line(json_get(run, "step_count"), 20);
    scoped_free char *summary = one_line(task, 50);

    say(stdout, ROW, id, status, kind, to_the_second, steps,
        json_present(task) ? summary : "(script)");
}

static int list(const struct args *args, struct error *err)
{
    const char *given = args_value(args, "limit");
    scoped_buf struct buf path = {0};
    scoped_buf struct buf runs = {0};
    struct json number = {0};

    if (given && json_parse(given, strlen(given), &number, err) < 0)
        number = (struct json){0};
    int64_t limit = given ? json_int(number, 0) : DEFAULT_LIMIT;
    if (limit < 1)
        return usage_error(err, "--limit takes a whole number from 1, not '%s'", given);
    buf_printf(&path, "/v1/runs?limit=%" PRId64, limit < PAGE_MAX ? limit : PAGE_MAX);
    path_add_parameter(&path, "status", args_value(args, "status"));
    path_add_parameter(&path, "waiting_for", args_value(args, "waiting-for"));
    path_add_parameter(&path, "search", args_value(args, "search"));
    path_add_parameter(&path, "cause", args_value(args, "cause"));
    path_add_parameter(&path, "tool", args_value(args, "tool"));
    path_add_parameter(&path, "write_outcome", args_value(args, "write-outcome"));
    scoped_client struct client *client = client_open(args, CLIENT_BRIEF, err);
    if (!client || client_list(client, path.data, limit, &runs, err) < 0)
        return -1;
    if (args_value(args, "json")) {
        say_json(stdout, json_of(&runs));
        return STATUS_OK;
    }
    printf(ROW, "ID", "STATUS", "KIND", "CREATED", "STEPS", "TASK");
    json_each (run, json_of(&runs))
        print_row(run);
    return STATUS_OK;
}

static const struct flag flags[] = {
    {"status", "STATUS", "Only queued, running, waiting, succeeded, failed or cancelled"},
    {"waiting-for", "WHAT", "Only those that wait for a decision, sleep, signal or outage"},
    {"search", "WORDS", "Only those whose task, code, output or findings have them all"},
    {"cause", "CAUSE", "Only those with this first cause, resolved or not"},
    {"tool", "NAME", "Only those that called this tool, or an origin such as https://example.com"},
    {"write-outcome", "OUTCOME", "Only those with a write that is done, refused or unknown"},
    {"limit", "N", "At most this many; 20 by default"},
    {0},
};

const struct subcommand list_subcommand = {
    .name = "list",
    .summary = "List runs",
    .syntax.about = "Lists runs, newest first.",
    .syntax.groups = {flags, client_flags},
    .act = list,
};
