#include "base/mem.h"
#include "cli/client/follow.h"
#include "cli/client/input.h"
#include "cli/client/report.h"
#include "cli/commands/commands.h"
#include "cli/terminal.h"

#include <inttypes.h>

static void print_writes(struct json plan, const char *key, const char *heading)
{
    struct json writes = json_get(plan, key);

    printf("%s:%s\n", heading, json_count(writes) ? "" : " none");
    json_each (write, writes) {
        scoped_free char *run = one_line(json_get(write, "run"), 40);
        printf("  %s step %" PRId64, run, json_int(json_get(write, "step"), 0));
        report_call(stdout, "  ", write, SIZE_MAX);
        putchar('\n');
    }
}

static int dry_run(struct client *client, const struct args *args, const char *path,
                   struct json body, struct error *err)
{
    scoped_response struct response plan = {0};

    if (client_post(client, body, &plan, err, "%s?dry_run=true", path) < 0)
        return -1;
    if (args_value(args, "json")) {
        say_json(stdout, plan.json);
        return STATUS_OK;
    }
    say_block(stdout, "From step: ", json_get(plan.json, "from_step"));
    print_writes(plan.json, "kept", "Writes kept from earlier steps");
    print_writes(plan.json, "reusable", "Writes reused if the same call is made");
    print_writes(plan.json, "in_doubt", "Writes in doubt");
    say_block(stdout, "Any other write: ", json_get(plan.json, "writes"));
    return STATUS_OK;
}

static int fork_run(const struct args *args, struct error *err)
{
    const char *id = run_operand(args, err);
    scoped_buf struct buf body = {0};

    json_open(&body, NULL, '{');
    if (!id || put_json_flag(&body, args, "from-step", err) < 0 ||
        put_file_flag(&body, args, "code", err) < 0 ||
        put_text_flag(&body, args, "message", err) < 0 ||
        put_text_flag(&body, args, "writes", err) < 0 || put_credentials(&body, args, err) < 0 ||
        put_queueing(&body, args, err) < 0)
        return -1;
    scoped_client struct client *client = follow_open_client(args, err);
    if (!client || put_agent(&body, args, client_model(client), err) < 0)
        return -1;
    json_close(&body, '}');
    scoped_free char *path = xprintf("/v1/runs/%s/fork", id);
    if (args_value(args, "dry-run"))
        return dry_run(client, args, path, json_of(&body), err);
    return follow_run(client, args, path, json_of(&body), 1, err);
}

static const struct flag flags[] = {
    {"from-step", "N", "The first step to do anew; by default the failed or last one"},
    {"code", "FILE", "Run this Python as that step (- for standard input)"},
    {"message", "TEXT", "Say this to the model before that step"},
    {"writes", "RULE", "For a write that matches no recorded one: ask, live or deny"},
    {"dry-run", NULL, "Start nothing; list the writes that would be kept or reused"},
    {0},
};

const struct subcommand fork_subcommand = {
    .name = "fork",
    .summary = "Go on from a step of a run, without repeating its writes",
    .syntax = {"RUN", 1, 1},
    .syntax.about =
        "Starts a new run with the earlier steps of one that has ended, and follows it as\n"
        "`reprise run` does. What is not given stays as it was.",
    .syntax.groups = {flags, credential_flags, queue_flags, base_agent_flags, agent_flags,
                      policy_flags, client_flags},
    .act = fork_run,
};
