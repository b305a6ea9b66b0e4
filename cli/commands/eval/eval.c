#include "base/mem.h"
#include "cli/client/follow.h"
#include "cli/client/input.h"
#include "cli/client/report.h"
#include "cli/commands/commands.h"
#include "cli/commands/eval/cases.h"
#include "cli/commands/eval/report.h"
#include "cli/terminal.h"

#include <signal.h>
#include <string.h>

#define USUAL_AT_ONCE 4
#define MAX_AGENTS 16

struct contender {
    const char *label;
    struct buf agent;
};

/* One case on one agent. Attempt N is case N / contenders on agent N % contenders. */
struct attempt {
    char run[ID_SIZE]; /* "" unless it is under way. */
    struct buf result;
};

struct evaluation {
    struct client *client;
    struct eval_cases cases;
    struct contender contenders[MAX_AGENTS];
    size_t contender_count;
    struct attempt *attempts;
    size_t attempt_count, started, finished;
    bool writes_only;
};

static volatile sig_atomic_t interrupted;

static void on_interrupt(int number)
{
    interrupted = 1;
}

static void evaluation_free(struct evaluation *evaluation)
{
    for (size_t i = 0; i < evaluation->attempt_count; i++) {
        scoped_response struct response run = {0};
        struct error ignored; /* The command is already ending with a cause of its own. */
        if (*evaluation->attempts[i].run)
            cancel_run(evaluation->client, evaluation->attempts[i].run, &run, &ignored);
        buf_free(&evaluation->attempts[i].result);
    }
    free(evaluation->attempts);
    for (size_t i = 0; i < evaluation->contender_count; i++)
        buf_free(&evaluation->contenders[i].agent);
    eval_cases_free(&evaluation->cases);
    client_release(&evaluation->client);
}

static int start_attempt(struct evaluation *evaluation, struct error *err)
{
    size_t number = evaluation->started++;
    const struct eval_case *subject =
        &evaluation->cases.items[number / evaluation->contender_count];
    const struct contender *contender =
        &evaluation->contenders[number % evaluation->contender_count];
    scoped_response struct response run = {0};
    scoped_buf struct buf body = {0};
    char id[ID_SIZE];

    json_open(&body, NULL, '{');
    json_put_members(&body, json_of(&subject->request), NULL);
    json_put(&body, "agent", json_of(&contender->agent));
    json_close(&body, '}');
    if (client_post(evaluation->client, json_of(&body), &run, err,
                    *subject->run ? "/v1/runs/%s/fork" : "/v1/runs%s", subject->run) < 0)
        return error_set(err, err->kind, err->code, "%s with %s: %s", subject->label,
                         contender->label, err->message);
    if (!id_valid("run", json_copy(json_get(run.json, "id"), id, sizeof(id))))
        return error_set(err, ERR_UNAVAILABLE, "refused", "the server's reply is not a run");
    memcpy(evaluation->attempts[number].run, id, ID_SIZE);
    return 0;
}

/* Its sub-agents' too. */
static int count_writes(struct client *client, const char *run, int64_t after_step, int64_t *count,
                        struct error *err)
{
    scoped_response struct response calls = {0};
    char child[ID_SIZE];

    if (client_get(client, &calls, err, "/v1/runs/%s/calls", run) < 0)
        return -1;
    struct json data = json_get(calls.json, "data");
    json_each (call, data) {
        if (json_int(json_get(call, "step"), 0) <= after_step)
            continue;
        *count += json_is(json_get(call, "effect"), "write");
        if (id_valid("run", json_copy(json_get(call, "child"), child, sizeof(child))) &&
            count_writes(client, child, 0, count, err) < 0)
            return -1;
    }
    return 0;
}

/* NULL if the run passed. The caller frees it. `comparison` is absent unless it is a trial. */
static char *failure_of(struct json run, const char *reason, struct json expected,
                        struct json comparison, bool writes_only)
{
    struct json writes = json_get(comparison, "writes");

    /* A run that failed has missed writes for that reason, which says more. */
    if (json_int(json_get(writes, "changed"), 0) || json_int(json_get(writes, "added"), 0) ||
        (json_int(json_get(writes, "missing"), 0) && json_is(json_get(run, "status"), "succeeded")))
        return xstrdup("writes_differ");
    if (reason)
        return xprintf("waiting_for_%s", reason);
    if (!json_is(json_get(run, "status"), "succeeded"))
        return one_line(json_get(json_get(run, "error"), "code"), 64);
    if (comparison.text && writes_only)
        return NULL;
    if (!expected.text)
        return xstrdup("unchecked");
    return eval_answer_matches(expected, json_get(run, "answer")) ? NULL : xstrdup("wrong_answer");
}

static int finish_attempt(struct evaluation *evaluation, size_t number, struct response *run,
                          const char *reason, struct error *err)
{
    struct attempt *attempt = &evaluation->attempts[number];
    const struct eval_case *subject =
        &evaluation->cases.items[number / evaluation->contender_count];
    scoped_response struct response comparison = {0};

    if (*subject->run &&
        client_get(evaluation->client, &comparison, err, "/v1/runs/%s/trial", attempt->run) < 0)
        return -1;
    scoped_free char *failure = failure_of(run->json, reason, json_of(&subject->expected),
                                           comparison.json, evaluation->writes_only);
    int64_t earlier = json_int(json_get(run->json, "earlier_steps"), 0), writes = 0;
    struct buf *out = &attempt->result;

    if ((!run_ended(run->json) && cancel_run(evaluation->client, attempt->run, run, err) < 0) ||
        count_writes(evaluation->client, attempt->run, earlier, &writes, err) < 0)
        return -1;
    json_open(out, NULL, '{');
    json_put_str(out, "case", subject->label);
    json_put_str(out, "run", attempt->run);
    json_put_str(out, "failure", failure);
    json_put(out, "answer", json_get(run->json, "answer"));
    json_put_optional(out, "expected", json_of(&subject->expected));
    json_put_int(out, "steps", json_int(json_get(run->json, "step_count"), 0) - earlier);
    json_put_members(out, json_get(run->json, "usage"), NULL);
    json_put_double(out, "seconds",
                    (double)(json_time(json_get(run->json, "finished_at")) -
                             json_time(json_get(run->json, "created_at"))) /
                        1000);
    json_put_int(out, "writes_attempted", writes);
    json_put_optional(out, "trial", comparison.json);
    json_close(out, '}');
    say(stderr, "[%zu/%zu] %s  %s  %s: %s\n", ++evaluation->finished, evaluation->attempt_count,
        attempt->run, evaluation->contenders[number % evaluation->contender_count].label,
        subject->label, failure ? failure : "passed");
    *attempt->run = '\0';
    return 0;
}

/* Waits a moment for the oldest attempt under way, and looks at the others. */
static int poll_attempts(struct evaluation *evaluation, struct error *err)
{
    const char *wait = "0.2";

    for (size_t i = 0; i < evaluation->started; i++) {
        scoped_response struct response run = {0};
        if (!*evaluation->attempts[i].run)
            continue;
        if (client_get(evaluation->client, &run, err, "/v1/runs/%s?wait=%s",
                       evaluation->attempts[i].run, wait) < 0)
            return -1;
        scoped_free char *reason = json_strdup(json_get(run_wait(run.json), "reason"));
        if (run_settled(run.json) && finish_attempt(evaluation, i, &run, reason, err) < 0)
            return -1;
        wait = "0";
    }
    return 0;
}

static int gather(struct evaluation *evaluation, const struct args *args, struct error *err)
{
    const char *given;

    if (args->operand_count && eval_cases_read(&evaluation->cases, args->operands[0], err) < 0)
        return -1;
    if (!evaluation->cases.count && !args_value(args, "run"))
        return usage_error(err, "give a file with at least one task, or --run RUN");
    evaluation->writes_only = args_value(args, "writes-only") != NULL;
    if (evaluation->writes_only && !args_value(args, "run"))
        return usage_error(err, "--writes-only goes with --run");
    if (args_nth(args, "agent", MAX_AGENTS))
        return usage_error(err, "at most %d agents can be compared", MAX_AGENTS);
    evaluation->client = client_open(args, CLIENT_RUNS_CODE, err);
    if (!evaluation->client)
        return -1;
    for (size_t i = 0; (given = args_nth(args, "run", i)); i++)
        if (eval_cases_add_run(&evaluation->cases, evaluation->client, given, err) < 0)
            return -1;
    for (size_t i = 0; (given = args_nth(args, "agent", i)) || i == 0; i++) {
        struct contender *contender = &evaluation->contenders[evaluation->contender_count++];
        contender->label = given ? given : "default";
        if (write_agent(&contender->agent, given, args, client_model(evaluation->client), err) < 0)
            return -1;
    }
    evaluation->attempt_count = evaluation->cases.count * evaluation->contender_count;
    evaluation->attempts = xalloc(evaluation->attempt_count * sizeof(*evaluation->attempts));
    return 0;
}

static int report(const struct evaluation *evaluation, const struct args *args, double required)
{
    scoped_buf struct buf summaries = {0};
    int status = STATUS_OK;

    json_open(&summaries, NULL, '[');
    for (size_t agent = 0; agent < evaluation->contender_count; agent++) {
        scoped_buf struct buf results = {0};
        json_open(&results, NULL, '[');
        for (size_t i = agent; i < evaluation->attempt_count; i += evaluation->contender_count)
            json_put(&results, NULL, json_of(&evaluation->attempts[i].result));
        json_close(&results, ']');
        eval_summarize(&summaries, evaluation->contenders[agent].label, json_of(&results));
    }
    json_close(&summaries, ']');
    if (args_value(args, "json"))
        say_json(stdout, json_of(&summaries));
    else
        eval_print(json_of(&summaries));
    json_each (summary, json_of(&summaries))
        if (100 * json_double(json_get(summary, "passed"), 0) <
            required * (double)evaluation->cases.count)
            status = STATUS_FAILED;
    return status;
}

static int read_number(const struct args *args, const char *name, double least, double most,
                       double *out, struct error *err)
{
    const char *given = args_value(args, name);
    char *end = NULL;

    if (given)
        *out = strtod(given, &end);
    if (given && (end == given || *end || !(*out >= least && *out <= most)))
        return usage_error(err, "--%s takes a number from %g to %g, not '%s'", name, least, most,
                           given);
    return 0;
}

static int evaluate(const struct args *args, struct error *err)
{
    struct sigaction once = {.sa_handler = on_interrupt, .sa_flags = SA_RESETHAND | SA_RESTART};
    __attribute__((cleanup(evaluation_free))) struct evaluation evaluation = {0};
    double at_once = USUAL_AT_ONCE, required = 0;

    if (read_number(args, "at-once", 1, 1000, &at_once, err) < 0 ||
        read_number(args, "require", 0, 100, &required, err) < 0 ||
        gather(&evaluation, args, err) < 0)
        return -1;
    sigaction(SIGINT, &once, NULL);
    while (evaluation.finished < evaluation.attempt_count && !interrupted) {
        bool has_room = evaluation.started < evaluation.attempt_count &&
                        (double)(evaluation.started - evaluation.finished + 1) <= at_once;
        if ((has_room ? start_attempt(&evaluation, err) : poll_attempts(&evaluation, err)) < 0)
            return -1;
    }
    return interrupted ? STATUS_CANCELLED : report(&evaluation, args, required);
}

static const struct flag flags[] = {
    {"agent", "AGENT", "A stored agent, or a .json file that holds one; each is a column",
     .repeatable = true},
    {"run", "RUN", "A past run to try again, expecting its writes and its answer",
     .repeatable = true},
    {"writes-only", NULL, "With --run: expect the same writes, and any answer"},
    {"at-once", "N", "How many runs go at the same time; 4 by default"},
    {"require", "PERCENT", "Exit with 1 if an agent passes fewer of the cases"},
    {0},
};

const struct subcommand eval_subcommand = {
    .name = "eval",
    .summary = "Compare agents on a set of tasks, with writes denied",
    .syntax.operands = "[TASKS.jsonl]",
    .syntax.max_operands = 1,
    .syntax.about =
        "Gives every case to every agent, and shows the outcomes side by side. A line of\n"
        "the file has \"task\" and \"expected\", and perhaps \"id\", \"variables\", \"inputs\" "
        "and\n"
        "\"images\". No write is sent. The other options apply to every agent.\n"
        "With --run, reads are answered from that run's journal where they match, and\n"
        "each write that differs from the run's is shown.",
    .syntax.groups = {flags, agent_flags, policy_flags, client_flags},
    .act = evaluate,
};
