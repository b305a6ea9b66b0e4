/* reprise rules test: what a set of rules would have done to past runs. */
#include "base/mem.h"
#include "cli/client/client.h"
#include "cli/client/input.h"
#include "cli/commands/commands.h"
#include "cli/terminal.h"

#include <inttypes.h>
#include <string.h>

#define WORD_WIDTH 80

static const struct flag flags[] = {
    {"runs", "N", "Look at this many of the latest runs; 1000 by default"},
    {0},
};

static int put_rules(struct buf *body, const char *path, struct error *err)
{
    scoped_buf struct buf text = {0};
    struct json file;

    if (read_text_file(path, &text, err) < 0)
        return -1;
    if (json_parse(buf_str(&text), text.len, &file, err) < 0)
        return error_set(err, err->kind, err->code, "%s: %s", path, err->message);
    struct json rules = json_type(file) == JSON_OBJECT ? json_get(file, "rules") : file;
    if (json_type(rules) != JSON_ARRAY)
        return usage_error(err, "%s holds neither an array of rules nor an object with \"rules\"",
                           path);
    json_put(body, "rules", rules);
    return 0;
}

static void print_call(struct json call)
{
    scoped_free char *run = one_line(json_get(call, "run"), WORD_WIDTH);
    scoped_free char *action = one_line(json_get(call, "action"), WORD_WIDTH);
    scoped_free char *target = one_line(json_get(call, "target"), WORD_WIDTH);
    scoped_free char *status = one_line(json_get(call, "status"), WORD_WIDTH);

    say(stdout, "%-4s  %s  call %" PRId64 " to %s (was: %s)\n", action, run,
        json_int(json_get(call, "call"), 0), target, status);
    say_block(stdout, "      | ", json_get(call, "message"));
}

static void print_report(struct json report)
{
    struct json listed = json_get(report, "data");
    int64_t asked = json_int(json_get(report, "asked"), 0);
    int64_t denied = json_int(json_get(report, "denied"), 0);
    int64_t unlisted = asked + denied - (int64_t)json_count(listed);

    json_each (call, listed)
        print_call(call);
    if (unlisted > 0)
        say(stdout, "and %" PRId64 " more\n", unlisted);
    say(stdout,
        "Calls: %" PRId64 ", would ask: %" PRId64 ", would be denied: %" PRId64
        ". Runs with calls: %" PRId64 ", affected: %" PRId64 ".\n",
        json_int(json_get(report, "calls"), 0), asked, denied,
        json_int(json_get(report, "runs"), 0), json_int(json_get(report, "stopped_runs"), 0));
}

static int test_rules(const struct args *args, struct error *err)
{
    scoped_response struct response reply = {0};
    scoped_buf struct buf body = {0};

    if (strcmp(args->operands[0], "test") != 0)
        return usage_error(err, "expected test, or test FILE");
    json_open(&body, NULL, '{');
    if ((args->operand_count > 1 && put_rules(&body, args->operands[1], err) < 0) ||
        put_json_flag(&body, args, "runs", err) < 0)
        return -1;
    json_close(&body, '}');
    scoped_client struct client *client = client_open(args, CLIENT_BRIEF, err);
    if (!client || client_post(client, json_of(&body), &reply, err, "/v1/rules/test") < 0)
        return -1;
    if (args_value(args, "json"))
        say_json(stdout, reply.json);
    else
        print_report(reply.json);
    return STATUS_OK;
}

const struct subcommand rules_subcommand = {
    .name = "rules",
    .summary = "Say what a set of rules would have done to past runs",
    .syntax = {"test [FILE]", 1, 2},
    .syntax.about = "FILE holds an array of rules, or a configuration that has \"rules\". Without\n"
                    "it, the server's own are tried. Nothing is run, sent or changed.",
    .syntax.groups = {flags, client_flags},
    .act = test_rules,
};
