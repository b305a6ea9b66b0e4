#include "base/io/http_client.h"
#include "base/json/fields.h"
#include "base/mem.h"
#include "cli/client/client.h"
#include "cli/client/follow.h"
#include "cli/client/input.h"
#include "cli/commands/commands.h"
#include "cli/terminal.h"

#include <string.h>

#define ROW "%-24s  %-8s  %-25s  %s\n"
#define WIDTH 200

static const char *state_of(struct json schedule)
{
    if (json_true(json_get(schedule, "paused")))
        return "paused";
    return json_present(json_get(schedule, "error")) ? "failing" : "active";
}

static void print_row(struct json schedule)
{
    scoped_free char *name = one_line(json_get(schedule, "name"), WIDTH);
    scoped_free char *cron = one_line(json_get(schedule, "cron"), WIDTH);
    scoped_free char *zone = one_line(json_get(schedule, "time_zone"), WIDTH);
    scoped_free char *times = xprintf("%s in %s", cron, zone);
    scoped_free char *next = json_strdup(json_at(json_get(schedule, "next_times"), 0));

    say(stdout, ROW, name, state_of(schedule),
        next && !json_true(json_get(schedule, "paused")) ? next : "-", times);
    say_block(stdout, "  ", json_get(json_get(schedule, "error"), "message"));
}

static void print_entry(struct json entry)
{
    const struct json parts[] = {json_get(entry, "time"), json_get(entry, "outcome"),
                                 json_get(entry, "through"), json_get(entry, "run"),
                                 json_get(json_get(entry, "error"), "message")};

    for (size_t i = 0; i < countof(parts); i++) {
        scoped_free char *text = json_present(parts[i]) ? one_line(parts[i], WIDTH) : NULL;
        if (text)
            say(stdout, "%s%s", i == 2 ? " through " : "  ", text);
    }
    putchar('\n');
}

static void print_schedule(struct json schedule)
{
    printf(ROW, "NAME", "STATE", "NEXT", "TIMES");
    print_row(schedule);
    printf("\nNext times%s:\n", json_true(json_get(schedule, "paused")) ? ", if resumed" : "");
    json_each (time, json_get(schedule, "next_times"))
        say_block(stdout, "  ", time);
    if (json_count(json_get(schedule, "history")))
        printf("\nHistory:\n");
    json_each (entry, json_get(schedule, "history"))
        print_entry(entry);
}

static int list(struct client *client, const struct args *args, struct error *err)
{
    scoped_buf struct buf schedules = {0};

    if (client_list(client, "/v1/schedules?limit=100", INT64_MAX, &schedules, err) < 0)
        return -1;
    if (args_value(args, "json")) {
        say_json(stdout, json_of(&schedules));
        return STATUS_OK;
    }
    printf(ROW, "NAME", "STATE", "NEXT", "TIMES");
    json_each (schedule, json_of(&schedules))
        print_row(schedule);
    return STATUS_OK;
}

/* The file, with the flags laid over it. */
static int write_definition(struct buf *body, const struct args *args, struct error *err)
{
    scoped_buf struct buf file = {0}, flags = {0};
    struct json given = {0};

    if (args->operand_count == 3 && (read_text_file(args->operands[2], &file, err) < 0 ||
                                     json_parse(buf_str(&file), file.len, &given, err) < 0))
        return -1;
    if (given.text && json_type(given) != JSON_OBJECT)
        return usage_error(err, "%s must hold a JSON object", args->operands[2]);
    json_open(&flags, NULL, '{');
    for (const char *const *flag = FIELDS("cron", "time-zone", "overlap", "missed"); *flag; flag++)
        if (put_text_flag(&flags, args, *flag, err) < 0)
            return -1;
    json_open(&flags, "run", '{');
    if (put_text_flag(&flags, args, "task", err) < 0 ||
        put_text_flag(&flags, args, "agent", err) < 0 || put_credentials(&flags, args, err) < 0)
        return -1;
    json_close(&flags, '}');
    json_close(&flags, '}');
    json_put_merged(body, NULL, given, json_of(&flags));
    return 0;
}

static const struct verb {
    const char *word, *method, *suffix;
    size_t min_operands, max_operands;
} verbs[] = {
    {"list", NULL, "", 1, 1},
    {"show", "GET", "", 2, 2},
    {"put", "PUT", "", 2, 3},
    {"pause", "POST", "/pause", 2, 2},
    {"resume", "POST", "/resume", 2, 2},
    {"run", "POST", "/run", 2, 2},
    {"delete", "DELETE", "", 2, 2},
};

static int act(const struct args *args, struct error *err)
{
    const struct verb *verb = verbs;
    scoped_response struct response reply = {0};
    scoped_buf struct buf body = {0};

    while (verb < verbs + countof(verbs) && strcmp(verb->word, args->operands[0]) != 0)
        verb++;
    if (verb == verbs + countof(verbs) || args->operand_count < verb->min_operands ||
        args->operand_count > verb->max_operands)
        return usage_error(err, "expected list, put NAME [FILE], or one of show, pause, resume, "
                                "run and delete with a NAME");
    bool runs = strcmp(verb->word, "run") == 0;
    if (strcmp(verb->word, "put") == 0 && write_definition(&body, args, err) < 0)
        return -1;
    scoped_client struct client *client =
        client_open(args, runs ? CLIENT_RUNS_CODE : CLIENT_BRIEF, err);
    if (!client)
        return -1;
    if (!verb->method)
        return list(client, args, err);
    scoped_free char *name = url_escape(args->operands[1]);
    scoped_free char *path = xprintf("/v1/schedules/%s%s", name, verb->suffix);
    if (runs)
        return follow_run(client, args, path, JSON_LITERAL("{}"), 1, err);
    if (connection_send(client_connection(client), verb->method, path, &body, &reply, err) < 0)
        return -1;
    if (args_value(args, "json"))
        say_json(stdout, reply.json);
    else if (strcmp(verb->word, "delete") == 0)
        say(stdout, "Deleted %s\n", args->operands[1]);
    else
        print_schedule(reply.json);
    return STATUS_OK;
}

static const struct flag flags[] = {
    {"cron", "EXPRESSION", "Minute, hour, day of month, month and day of week"},
    {"time-zone", "ZONE", "Such as Europe/Paris; UTC by default"},
    {"overlap", "WHAT", "If its last run has not ended: allow (the default), skip or queue"},
    {"missed", "WHICH", "Which missed times get runs: latest (the default), all or skip"},
    {"task", "TEXT", "Each run's task"},
    {"agent", "NAME", "The stored agent that does it"},
    {0},
};

const struct subcommand schedule_subcommand = {
    .name = "schedule",
    .summary = "List, store, pause, run or delete schedules",
    .syntax = {"list | put NAME [FILE] | show|pause|resume|run|delete NAME", 1, 3},
    .syntax.about =
        "`put` stores a whole schedule: a JSON file such as `show --json` prints, the flags\n"
        "below, or the flags laid over the file. Its runs are made only while `reprise serve`\n"
        "runs. `run` makes one at once, and follows it as `reprise run` does.",
    .syntax.groups = {flags, credential_flags, client_flags},
    .act = act,
};
