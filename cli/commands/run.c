#include "base/mem.h"
#include "cli/client/attach.h"
#include "cli/client/follow.h"
#include "cli/client/input.h"
#include "cli/commands/commands.h"

static int put_work(struct buf *body, const struct args *args, struct error *err)
{
    const char *task = args->operand_count ? args->operands[0] : NULL;
    const char *path = args_value(args, "script");

    if (!task == !path)
        return usage_error(err, "give either a TASK or --script FILE");
    if (task)
        return put_task(body, task, args, err);
    if (args_value(args, "image"))
        return usage_error(err, "--image goes with a TASK");
    json_open(body, "script", '[');
    for (size_t i = 0; (path = args_nth(args, "script", i)); i++)
        if (put_file(body, NULL, path, err) < 0)
            return -1;
    json_close(body, ']');
    return 0;
}

static int run(const struct args *args, struct error *err)
{
    scoped_buf struct buf body = {0};

    json_open(&body, NULL, '{');
    if (put_work(&body, args, err) < 0 || put_variables(&body, args, err) < 0 ||
        put_credentials(&body, args, err) < 0 || put_queueing(&body, args, err) < 0 ||
        put_text_flag(&body, args, "subject", err) < 0)
        return -1;
    scoped_client struct client *client = follow_open_client(args, err);
    if (!client || put_agent(&body, args, client_model(client), err) < 0 ||
        put_inputs(&body, client, args, err) < 0)
        return -1;
    json_close(&body, '}');
    return follow_run(client, args, "/v1/runs", json_of(&body), 1, err);
}

static const struct flag flags[] = {
    {"script", "FILE", "Run this Python as one step, with no model", .repeatable = true},
    {"subject", "TEXT", "The user that the run acts for"},
    {0},
};

const struct subcommand run_subcommand = {
    .name = "run",
    .summary = "Run a task or a script, and print its answer",
    .syntax.operands = "[TASK]",
    .syntax.max_operands = 1,
    .syntax.about =
        "Gives TASK (- for standard input) to an agent. Steps go to standard error as they\n"
        "happen, and the answer to standard output. Ctrl-C cancels the run. If no server\n"
        "answers and REPRISE_URL is not set, a temporary one is started.\n\n"
        "Exit status: 0 succeeded, 1 failed, 2 could not be run, 3 cancelled, 4 waiting.",
    .syntax.groups = {flags, task_flags, attach_flags, credential_flags, queue_flags,
                      base_agent_flags, agent_flags, policy_flags, client_flags},
    .act = run,
};
