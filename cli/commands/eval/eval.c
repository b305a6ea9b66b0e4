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

/* One case on one agent. Trial N is case N / contenders on agent N % contenders. */
struct trial {
    char run[ID_SIZE]; /* "" unless it is under way. */
    struct buf result;
};

struct evaluation {
    struct client *client;
    struct eval_cases cases;
    struct contender contenders[MAX_AGENTS];
    size_t contender_count;
    struct trial *trials;
    size_t trial_count, started, finished;
};

static volatile sig_atomic_t interrupted;

static void on_interrupt(int number)
{
    interrupted = 1;
}

static void evaluation_free(struct evaluation *evaluation)
{
    for (size_t i = 0; i < evaluation->trial_count; i++) {
        scoped_response struct response run = {0};
        struct error ignored; /* The command is already ending with a cause of its own. */
        if (*evaluation->trials[i].run)
            cancel_run(evaluation->client, evaluation->trials[i].run, &run, &ignored);
        buf_free(&evaluation->trials[i].result);
    }
    free(evaluation->trials);
    for (size_t i = 0; i < evaluation->contender_count; i++)
        buf_free(&evaluation->contenders[i].agent);
    eval_cases_free(&evaluation->cases);
    client_release(&evaluation->client);
}

static int start_trial(struct evaluation *evaluation, struct error *err)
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
    memcpy(evaluation->trials[number].run, id, ID_SIZE);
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

/* NULL if the run passed. The caller frees it. */
static char *failure_of(struct json run, const char *reason, struct json expected)
{
    if (reason)
        return xprintf("waiting_for_%s", reason);
    if (!json_is(json_get(run, "status"), "succeeded"))
        return one_line(json_get(json_get(run, "error"), "code"), 64);
    if (!expected.text)
        return xstrdup("unchecked");
    return eval_answer_matches(expected, json_get(run, "answer")) ? NULL : xstrdup("wrong_answer");
}

static int finish_trial(struct evaluation *evaluation, size_t number, struct response *run,
                        const char *reason, struct error *err)
{
    struct trial *trial = &evaluation->trials[number];
    const struct eval_case *subject =
        &evaluation->cases.items[number / evaluation->contender_count];
    scoped_free char *failure = failure_of(run->json, reason, json_of(&subject->expected));
    int64_t earlier = json_int(json_get(run->json, "earlier_steps"), 0), writes = 0;
    struct buf *out = &trial->result;

    if ((!run_ended(run->json) && cancel_run(evaluation->client, trial->run, run, err) < 0) ||
        count_writes(evaluation->client, trial->run, earlier, &writes, err) < 0)
        return -1;
    json_open(out, NULL, '{');
    json_put_str(out, "case", subject->label);
    json_put_str(out, "run", trial->run);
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
    json_close(out, '}');
    say(stderr, "[%zu/%zu] %s  %s  %s: %s\n", ++evaluation->finished, evaluation->trial_count,
        trial->run, evaluation->contenders[number % evaluation->contender_count].label,
        subject->label, failure ? failure : "passed");
    *trial->run = '\0';
    return 0;
}

/* Waits a moment for the oldest trial under way, and looks at the others. */
static int poll_trials(struct evaluation *evaluation, struct error *err)
{
    const char *wait = "0.2";

    for (size_t i = 0; i < evaluation->started; i++) {
        scoped_response struct response run = {0};
        if (!*evaluation->trials[i].run)
            continue;
        if (client_get(evaluation->client, &run, err, "/v1/runs/%s?wait=%s",
                       evaluation->trials[i].run, wait) < 0)
            return -1;
        scoped_free char *reason = json_strdup(json_get(run_wait(run.json), "reason"));
        if (run_settled(run.json) && finish_trial(evaluation, i, &run, reason, err) < 0)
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
    evaluation->trial_count = evaluation->cases.count * evaluation->contender_count;
    evaluation->trials = xalloc(evaluation->trial_count * sizeof(*evaluation->trials));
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
        for (size_t i = agent; i < evaluation->trial_count; i += evaluation->contender_count)
            json_put(&results, NULL, json_of(&evaluation->trials[i].result));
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
    while (evaluation.finished < evaluation.trial_count && !interrupted) {
        bool has_room = evaluation.started < evaluation.trial_count &&
                        (double)(evaluation.started - evaluation.finished + 1) <= at_once;
        if ((has_room ? start_trial(&evaluation, err) : poll_trials(&evaluation, err)) < 0)
            return -1;
    }
    return interrupted ? STATUS_CANCELLED : report(&evaluation, args, required);
}

static const struct flag flags[] = {
    {"agent", "AGENT", "A stored agent, or a .json file that holds one; each is a column",
     .repeatable = true},
    {"run", "RUN", "A past run to do again, expecting its answer", .repeatable = true},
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
        "\"images\". No write is sent. The other options apply to every agent.",
    .syntax.groups = {flags, agent_flags, policy_flags, client_flags},
    .act = evaluate,
};
