#include "server/runner/internal.h"

#include "base/json/write.h"
#include "base/mem.h"
#include "server/request/traceparent.h"
#include "storage/tables/runs.h"

#include <string.h>

/* The watches of one run are a list whose first is in the runner's map. */
struct runner_watch {
    struct runner *runner;
    char *run;
    void (*changed)(void *arg, bool settled);
    void *arg;
    struct runner_watch *next, *previous;
};

struct runner_watch *runner_watch(struct runner *runner, const char *run,
                                  void (*changed)(void *arg, bool settled), void *arg)
{
    struct runner_watch *watch = xalloc(sizeof(*watch));

    *watch =
        (struct runner_watch){runner, xstrdup(run), changed, arg, map_get(&runner->watches, run)};
    if (watch->next)
        watch->next->previous = watch;
    map_put(&runner->watches, run, watch);
    return watch;
}

void runner_unwatch(struct runner_watch *watch)
{
    if (!watch)
        return;
    if (watch->next)
        watch->next->previous = watch->previous;
    if (watch->previous)
        watch->previous->next = watch->next;
    else if (watch->next)
        map_put(&watch->runner->watches, watch->run, watch->next);
    else
        map_remove(&watch->runner->watches, watch->run);
    free(watch->run);
    free(watch);
}

void runner_tell_watches(struct runner *runner, const char *run, bool settled)
{
    for (struct runner_watch *watch = map_get(&runner->watches, run), *next; watch; watch = next) {
        next = watch->next;
        watch->changed(watch->arg, settled);
    }
}

const struct catalog *runner_catalog(const struct runner *runner, const char *project)
{
    return projects_catalog(runner->parts.projects, project);
}

struct alarms *runner_alarms(const struct runner *runner)
{
    return runner->alarms;
}

const struct seal_key *runner_key(const struct runner *runner)
{
    return runner->parts.key;
}

static int shutting_down(struct error *err)
{
    return error_set(err, ERR_UNAVAILABLE, "shutting_down", "the server is shutting down");
}

int runner_ready(const struct runner *runner, struct error *err)
{
    if (runner->draining || runner->stopping)
        return shutting_down(err);
    return runner->parts.max_active_runs
               ? 0
               : error_set(err, ERR_UNAVAILABLE, "not_ready", "the server is paused");
}

struct input *input_new(enum input_type type, const void *source, struct json data)
{
    struct input *input = xalloc(sizeof(*input));

    input->type = type;
    input->source = source;
    if (data.text)
        buf_add(&input->data, data.text, data.len);
    return input;
}

void input_clear(struct input *input)
{
    buf_free(&input->data);
    buf_free(&input->text);
    buf_free(&input->masks);
    buf_free(&input->reply.text);
    buf_free(&input->reply.reasoning);
    buf_free(&input->reply.tool_calls);
    buf_free(&input->reply.echo);
    if (input->answer)
        ledger_answer_free(input->answer);
    free(input->answer);
    input->answer = NULL;
    credentials_free(input->credentials);
    input->credentials = NULL;
    record_free(input->record);
    input->record = NULL;
}

void input_answer(struct input *input, const char *run, const struct error *err)
{
    if (input->done)
        input->done(input->arg, err ? NULL : run, err);
    input_clear(input);
    free(input);
}

void input_abandon(const struct runner *runner, struct input *input)
{
    struct error err;

    if (runner->parts.cluster && !runner->stopping && !runner->draining)
        error_set(&err, ERR_UNAVAILABLE, "not_held",
                  "the project is moving to another server; send the request again");
    else
        shutting_down(&err);
    input_answer(input, NULL, &err);
}

void runner_submit(struct runner *runner, const char *id, const char *project, struct input *input)
{
    const struct loaded_run *run = map_get(&runner->runs_by_id, id);

    if (runner->stopping || (run && handover_is_leaving(run)))
        input_abandon(runner, input);
    else
        scheduler_post(loading_begin(runner, id, project), input);
}

static struct input *command_new(enum input_type type, struct json data, runner_done *done,
                                 void *arg)
{
    struct input *input = input_new(type, NULL, data);

    input->done = done;
    input->arg = arg;
    return input;
}

/* NULL if the request has been refused. Nothing reads the creation before the loop does. */
static struct creation *make_run(struct runner *runner, const char *route, origin_function *make,
                                 const struct run_request *request, runner_done *done, void *arg)
{
    struct input *input = command_new(INPUT_NONE, (struct json){0}, done, arg);
    char id[ID_SIZE];

    if (runner->stopping || runner->draining) {
        input_abandon(runner, input);
        return NULL;
    }
    id_new("run", id);
    struct loaded_run *run = loading_begin(runner, id, request->project);
    run->unborn = true;
    run->creation = xalloc(sizeof(*run->creation));
    *run->creation = (struct creation){
        .make = make,
        .route = route,
        .source = xstrdup_or_null(request->run),
        .author = xstrdup(request->author),
        .traceparent =
            traceparent_valid(request->traceparent) ? xstrdup(request->traceparent) : NULL,
        .key = xstrdup_or_null(request->idempotency_key),
    };
    memcpy(run->creation->holder, id, ID_SIZE);
    if (request->body.text)
        buf_add(&run->creation->body, request->body.text, request->body.len);
    json_put_optional(&run->creation->masks, NULL, request->masks);
    scheduler_post(run, input);
    return run->creation;
}

void runner_create(struct runner *runner, const struct run_request *request, runner_done *done,
                   void *arg)
{
    make_run(runner, "create", origin_create, request, done, arg);
}

void runner_create_claimed(struct runner *runner, const struct run_request *request,
                           runner_claim *claim, runner_done *done, void *arg)
{
    struct creation *creation = make_run(runner, "claimed", origin_create, request, done, arg);

    if (creation) {
        creation->claim = claim;
        creation->claim_arg = arg;
    }
}

void runner_replay(struct runner *runner, const struct run_request *request, runner_done *done,
                   void *arg)
{
    make_run(runner, "replay", origin_replay, request, done, arg);
}

void runner_fork(struct runner *runner, const struct run_request *request, runner_done *done,
                 void *arg)
{
    make_run(runner, "fork", origin_fork, request, done, arg);
}

void runner_retry(struct runner *runner, const struct run_request *request, runner_done *done,
                  void *arg)
{
    scoped_free char *key = xprintf(RETRY_KEY "%s", request->run);
    struct run_request once = *request;

    once.idempotency_key = key;
    if (!once.body.text)
        once.body = JSON_LITERAL("{}");
    make_run(runner, "retry", origin_retry, &once, done, arg);
}

void runner_follow_up(struct runner *runner, const struct run_request *request, runner_done *done,
                      void *arg)
{
    make_run(runner, "follow_up", origin_follow_up, request, done, arg);
}

static void act_on_run(struct runner *runner, enum input_type type,
                       const struct run_request *request, runner_done *done, void *arg)
{
    struct input *input = command_new(type, request->body, done, arg);

    buf_puts(&input->text, request->author);
    input->may_review = request->may_review;
    json_put_optional(&input->masks, NULL, request->masks);
    runner_submit(runner, request->run, request->project, input);
}

void runner_decide(struct runner *runner, const struct run_request *request, runner_done *done,
                   void *arg)
{
    act_on_run(runner, INPUT_DECIDE, request, done, arg);
}

void runner_cancel(struct runner *runner, const struct run_request *request, runner_done *done,
                   void *arg)
{
    act_on_run(runner, INPUT_CANCEL, request, done, arg);
}

void runner_interrupt(struct runner *runner, const struct run_request *request, runner_done *done,
                      void *arg)
{
    act_on_run(runner, INPUT_INTERRUPT, request, done, arg);
}

void runner_ask_to_yield(struct runner *runner, const struct run_request *request,
                         runner_done *done, void *arg)
{
    act_on_run(runner, INPUT_YIELD, request, done, arg);
}

/* `route` keeps the keys of each kind of request apart. */
static void send_mail(struct runner *runner, enum input_type type, const char *route,
                      const struct run_request *request, runner_done *done, void *arg)
{
    struct input *input = command_new(type, request->body, done, arg);
    const char *key = request->idempotency_key;

    input->is_callback = !request->author;
    buf_puts(&input->text, request->author ?: "");
    if (key)
        sha256_hex2(route, strlen(route) + 1, key, strlen(key), input->key);
    runner_submit(runner, request->run, request->project, input);
}

void runner_signal(struct runner *runner, const struct run_request *request, runner_done *done,
                   void *arg)
{
    send_mail(runner, INPUT_SIGNAL, request->author ? "signal" : "callback", request, done, arg);
}

void runner_message(struct runner *runner, const struct run_request *request, runner_done *done,
                    void *arg)
{
    send_mail(runner, INPUT_MESSAGE, "message", request, done, arg);
}
