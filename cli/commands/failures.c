#include "base/json/write.h"
#include "base/mem.h"
#include "cli/client/client.h"
#include "cli/client/failure_filter.h"
#include "cli/commands/commands.h"
#include "cli/terminal.h"

#include <inttypes.h>
#include <string.h>

#define ROW "%7s  %-20s  %-20s  %s\n"

static void print_group(struct json group)
{
    scoped_free char *count = one_line(json_get(group, "count"), 20);
    scoped_free char *first = one_line(json_get(group, "first_at"), 40);
    scoped_free char *last = one_line(json_get(group, "last_at"), 40);
    scoped_free char *cause = json_strdup(json_get(group, "cause"));

    /* The cause is shown whole, since --cause takes it back. */
    say(stdout, "%7s  %.19sZ  %.19sZ  %s\n", count, first, last, cause ? cause : "");
}

static int print_groups(const struct args *args, struct client *client, const char *path,
                        struct error *err)
{
    scoped_buf struct buf list = {0};

    if (client_list(client, path, INT64_MAX, &list, err) < 0)
        return -1;
    struct json groups = json_of(&list);
    if (args_value(args, "json")) {
        say_json(stdout, groups);
        return STATUS_OK;
    }
    if (!json_count(groups)) {
        puts("No failure is open.");
        return STATUS_OK;
    }
    printf(ROW, "RUNS", "FIRST", "LAST", "CAUSE");
    json_each (group, groups)
        print_group(group);
    struct json runs = json_get(json_at(groups, 0), "runs");
    if (args_value(args, "cause"))
        json_each (run, runs)
            say_block(stdout, "         ", run);
    return STATUS_OK;
}

static int dismiss(const struct args *args, struct client *client, struct json filter,
                   struct error *err)
{
    scoped_buf struct buf body = {0};
    scoped_response struct response reply = {0};
    int64_t dismissed = 0;

    json_open(&body, NULL, '{');
    json_put(&body, "filter", filter);
    json_put_str(&body, "note", args_value(args, "dismiss"));
    json_close(&body, '}');
    do {
        if (client_post(client, json_of(&body), &reply, err, "/v1/dismissals") < 0)
            return -1;
        dismissed += json_int(json_get(reply.json, "dismissed"), 0);
    } while (json_int(json_get(reply.json, "remaining"), 0) > 0);
    if (args_value(args, "json"))
        printf("{\"dismissed\":%" PRId64 "}\n", dismissed);
    else
        printf("Dismissed %" PRId64 " run%s.\n", dismissed, dismissed == 1 ? "" : "s");
    return STATUS_OK;
}

static int failures(const struct args *args, struct error *err)
{
    scoped_buf struct buf path = {0}, filter = {0};

    buf_puts(&path, "/v1/failures?limit=200");
    if (put_failure_filter(args, &path, &filter, err) < 0)
        return -1;
    if (args_value(args, "dismiss") && !args_value(args, "cause"))
        return usage_error(err, "--dismiss needs --cause, to say which group");
    scoped_client struct client *client = client_open(args, CLIENT_BRIEF, err);
    if (!client)
        return -1;
    return args_value(args, "dismiss") ? dismiss(args, client, json_of(&filter), err)
                                       : print_groups(args, client, path.data, err);
}

static const struct flag flags[] = {
    {"cause", "CAUSE", "Only this group, with its latest runs"},
    {"dismiss", "NOTE", "Close the group that --cause names, and say why it needs no retry"},
    {0},
};

const struct subcommand failures_subcommand = {
    .name = "failures",
    .summary = "Group failed runs by cause",
    .syntax.about = "Lists the runs that failed or lost a write, and are neither resolved nor\n"
                    "dismissed, grouped by first cause. The largest group comes first.",
    .syntax.groups = {flags, failure_filter_flags, client_flags},
    .act = failures,
};
