#include "base/json/write.h"
#include "cli/client/report.h"
#include "cli/commands/commands.h"
#include "cli/terminal.h"

static void print_json(struct json run, struct json steps)
{
    scoped_buf struct buf whole = {0};

    json_open(&whole, NULL, '{');
    json_put_members(&whole, run, NULL);
    json_put(&whole, "steps", steps);
    json_close(&whole, '}');
    say_json(stdout, json_of(&whole));
}

static void print_text(const struct client *client, struct json run, struct json steps)
{
    say_block(stdout, "Created ", json_get(run, "created_at"));
    say_block(stdout, "Imported by ", json_get(json_get(run, "imported"), "by"));
    say_block(stdout, "Sealed by ", json_get(json_get(run, "imported"), "signer"));
    say_block(stdout, "Fork of ", json_get(json_get(run, "fork"), "of"));
    if (json_int(json_get(run, "priority"), 0))
        say_block(stdout, "Priority ", json_get(run, "priority"));
    say_block(stdout, "Concurrency key ", json_get(run, "concurrency_key"));
    say_block(stdout, "Task     | ", json_get(run, "task"));
    json_each (step, steps) {
        report_step_start(stdout, step);
        report_step_end(stdout, step);
    }
    report_outcome(stdout, client, run);
    report_start(stdout, run);
    report_blocker(stdout, run);
    say_block(stdout, "Answer   | ", json_get(run, "answer"));
}

static int show(const struct args *args, struct error *err)
{
    scoped_response struct response run = {0}, steps = {0};
    const char *id = run_operand(args, err);
    scoped_client struct client *client = id ? client_open(args, CLIENT_BRIEF, err) : NULL;

    if (!client || client_get(client, &run, err, "/v1/runs/%s", id) < 0 ||
        client_get(client, &steps, err, "/v1/runs/%s/steps", id) < 0)
        return -1;
    if (args_value(args, "json"))
        print_json(run.json, json_get(steps.json, "data"));
    else
        print_text(client, run.json, json_get(steps.json, "data"));
    return STATUS_OK;
}

const struct subcommand show_subcommand = {
    .name = "show",
    .summary = "Show a run and its steps",
    .syntax = {"RUN", 1, 1},
    .syntax.about = "Shows a run's task, each step's code, calls and output, and its outcome.",
    .syntax.groups = {client_flags},
    .act = show,
};
