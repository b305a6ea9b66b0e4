#include "api/next_step.h"

#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/mem.h"
#include "server/egress/credentials.h"
#include "server/runner/live.h"
#include "server/runner/runner.h"
#include "server/views/view.h"
#include "storage/index/outlines.h"
#include "storage/index/steps.h"
#include "storage/store.h"

#include <string.h>

struct next_step {
    struct api *api;
    struct caller caller;
    char *run, *origin;
    next_step_render *render;
    const struct next_step_handlers *handlers;
    void *arg;
    struct buf decision;        /* An open object, until it has been accepted. */
    LIST_ENTRY(next_step) link; /* While it is in line. */
    struct buf masks;
    struct credentials *credentials;
    int number; /* That the decision was last offered for. */
    struct runner_watch *watch;
    struct live_listener *listener;
    struct buf early_output; /* An open array of what came before word that the step is ours. */
    char told_wait[2 * ID_SIZE];
    bool is_patient, in_line, accepted, left, interrupts;
    bool busy, stale; /* With a read or a decision; which may have missed a commit. */

    /* The reading job's own, until it ends. */
    struct buf state, rendered;
    bool finished;
};

struct buf next_step_decision(const struct buf *code)
{
    struct buf decision = {0};

    json_open(&decision, NULL, '{');
    json_put_str(&decision, "decision", "run");
    json_put_buf(&decision, "code", code);
    return decision;
}

void next_step_interrupt(struct next_step *step)
{
    step->interrupts = true;
    next_step_leave(step);
}

static void act_on_step(const struct next_step *step, runner_action *action, int64_t which)
{
    scoped_buf struct buf number = {0};

    json_put_int(&number, NULL, which);
    action(step->api->runner, &(struct run_request){step->run, json_of(&number), step->caller.name},
           NULL, NULL);
}

static void look(struct next_step *step);

static bool is_first_in_line(const struct next_step *step)
{
    for (struct next_step *older = LIST_NEXT(step, link); older; older = LIST_NEXT(older, link))
        if (strcmp(older->run, step->run) == 0)
            return false;
    return true;
}

/* The next may now be first, or have a step to ask to yield. */
static void leave_line(struct next_step *step)
{
    struct next_step *other, *first = NULL, *first_impatient = NULL;

    if (!step->in_line)
        return;
    step->in_line = false;
    LIST_REMOVE(step, link);
    LIST_FOREACH (other, &step->api->next_steps, link) {
        if (strcmp(other->run, step->run) == 0) {
            first = other;
            first_impatient = other->is_patient ? first_impatient : other;
        }
    }
    if (first && !step->api->stopping)
        look(first);
    if (first_impatient && first_impatient != first && !step->api->stopping)
        look(first_impatient);
}

void next_step_leave(struct next_step *step)
{
    if (!step)
        return;
    runner_unwatch(step->watch);
    live_unlisten(step->listener);
    step->watch = NULL;
    step->listener = NULL;
    step->left = true;
    if (step->interrupts && step->accepted && !step->api->stopping) {
        step->interrupts = false;
        act_on_step(step, runner_interrupt, step->number);
    }
    if (step->busy)
        return;
    leave_line(step);
    credentials_free(step->credentials);
    buf_free(&step->masks);
    buf_free(&step->decision);
    buf_free(&step->early_output);
    buf_free(&step->state);
    buf_free(&step->rendered);
    free(step->run);
    free(step->origin);
    free(step);
}

static void conclude(struct next_step *step, const struct error *err)
{
    step->handlers->done(step->arg, &step->rendered, err);
    next_step_leave(step);
}

static bool asks_for_step(struct json run)
{
    return json_is(json_get(json_get(run, "waiting"), "reason"), "next_step");
}

static bool has_ended(struct json run)
{
    return choice_index(json_get(run, "status"), FIELDS("succeeded", "failed", "cancelled")) >= 0;
}

static int render_step(struct db *db, struct next_step *step, struct json run, struct error *err)
{
    struct json waiting = json_get(run, "waiting");
    bool is_last = json_int(json_get(run, "step_count"), 0) == step->number;
    scoped_part struct run_part part = {0};
    scoped_buf struct buf outcome = {0}, message = {0};

    if (steps_read(db, step->run, step->number, &part, err) < 0)
        return -1;
    if (!part.step.outcome.text)
        return 0;
    buf_add(&outcome, part.step.outcome.text, part.step.outcome.len);
    if (outlines_expand(db, step->run, &outcome, SIZE_MAX, err) < 0)
        return -1;
    credentials_unmask(step->credentials, &outcome);
    /* The first line of the wait's message only says what the wait is. */
    if (!is_last)
        buf_putc(&message, '\n');
    json_decode(is_last ? json_get(waiting, "message") : json_get(json_of(&outcome), "notice"),
                &message);
    const char *notice = strchrnul(buf_str(&message), '\n');
    step->render(&step->rendered, json_of(&outcome), notice + !!*notice);
    step->finished = true;
    return 0;
}

/* A step is over only once the run has gone on, since by then its variables have been saved. */
static int read_state(struct db *db, void *arg, struct error *err)
{
    struct next_step *step = arg;

    if (view_run(db, &(struct view_query){.run = step->run, .project = step->caller.project},
                 &step->state, err) < 0)
        return -1;
    struct json run = json_of(&step->state);
    int64_t count = json_int(json_get(run, "step_count"), 0);
    bool is_over =
        count > step->number || (count == step->number && (asks_for_step(run) || has_ended(run)));
    return step->accepted && is_over ? render_step(db, step, run, err) : 0;
}

/* Gives the id of a wait that someone else must end, if there is one, and fills `why`. */
static struct json find_wait(const struct next_step *step, struct json run, struct error *why)
{
    struct json below = json_get(run, "sub_agent_waiting");
    struct json waiting = json_get(below.text ? below : run, "waiting");
    scoped_free char *sub_agent = json_strdup(json_get(below, "run"));
    scoped_free char *reason = json_strdup(json_get(waiting, "reason"));
    scoped_free char *message = json_strdup(json_get(waiting, "message"));

    if (!reason ||
        choice_index(json_get(waiting, "reason"), FIELDS("next_step", "sleep", "outage")) >= 0)
        return (struct json){0};
    error_set(why, ERR_UNPROCESSABLE, "run_waiting",
              "%s is waiting (%s) at %.200s/runs/%s : %.500s\n%s",
              step->accepted ? "This step" : "An earlier step", reason, step->origin,
              sub_agent ?: step->run, message ?: "",
              step->accepted ? "It goes on once that is decided, so do not send it again."
                             : "This one was not run.");
    return json_get(waiting, "id");
}

static void on_decided(void *arg, const char *run, const struct error *err)
{
    struct next_step *step = arg;
    scoped_buf struct buf early = step->early_output;

    step->early_output = (struct buf){0};
    step->accepted = !err;
    step->busy = false;
    if (step->left) {
        next_step_leave(step);
        return;
    }
    if (err && strcmp(err->code, "stale_decision") != 0) {
        conclude(step, err);
        return;
    }
    if (step->accepted) {
        leave_line(step);
        buf_free(&step->decision);
        step->handlers->accepted(step->arg, step->number);
        json_close(&early, ']');
        json_each (data, json_of(&early))
            step->handlers->output(step->arg, data);
    }
    look(step);
}

static void offer(struct next_step *step, struct json waiting)
{
    size_t open = step->decision.len;

    step->number = (int)json_int(json_get(waiting, "step"), 0);
    json_open(&step->early_output, NULL, '[');
    json_put(&step->decision, "id", json_get(waiting, "id"));
    json_close(&step->decision, '}');
    struct run_request order = {.run = step->run,
                                .body = json_of(&step->decision),
                                .author = step->caller.name,
                                .project = step->caller.project,
                                .masks = json_of(&step->masks)};
    /* Only the length goes back: the runner copies the body before it can answer. */
    step->decision.len = open;
    step->busy = true;
    runner_decide(step->api->runner, &order, on_decided, step);
}

static void act_on(struct next_step *step, struct json run)
{
    struct error why;
    struct json wait = find_wait(step, run, &why);
    char status[16];

    if (step->finished) {
        conclude(step, NULL);
    } else if (has_ended(run)) {
        scoped_free char *cause = json_strdup(json_get(json_get(run, "error"), "message"));
        error_set(&why, ERR_CONFLICT, "run_ended", "%s has ended (%s)%s%.600s", step->run,
                  json_copy(json_get(run, "status"), status, sizeof(status)), cause ? ": " : "",
                  cause ?: "");
        conclude(step, &why);
    } else if (!step->accepted && wait.text && !step->is_patient) {
        conclude(step, &why);
    } else if (!step->accepted && asks_for_step(run) && is_first_in_line(step)) {
        offer(step, json_get(run, "waiting"));
    } else if (!step->accepted) {
        if (!step->is_patient && !asks_for_step(run))
            act_on_step(step, runner_ask_to_yield, json_int(json_get(run, "step_count"), 0));
        if (step->stale)
            look(step);
    } else {
        if (wait.text ? !json_is(wait, step->told_wait) : *step->told_wait) {
            json_copy(wait, step->told_wait, sizeof(step->told_wait));
            step->handlers->waiting(step->arg, wait.text ? &why : NULL);
        }
        if (step->stale)
            look(step);
    }
}

static void on_read(void *arg, const struct error *err)
{
    struct next_step *step = arg;
    scoped_buf struct buf state = step->state;

    step->state = (struct buf){0};
    step->busy = false;
    if (step->left)
        next_step_leave(step);
    else if (err)
        conclude(step, err);
    else
        act_on(step, json_of(&state));
}

static void look(struct next_step *step)
{
    step->stale = step->busy;
    if (step->busy)
        return;
    step->busy = true;
    (step->accepted ? store_read : store_lookup)(step->api->store, step->caller.project, read_state,
                                                 on_read, step);
}

static void on_commit(void *arg, bool settled)
{
    struct next_step *step = arg;

    if (settled || *step->told_wait)
        look(step);
}

static void on_live(void *arg, const struct live_event *event)
{
    struct next_step *step = arg;

    if (strcmp(event->type, "live.output") != 0 ||
        json_int(json_get(event->data, "step"), 0) != step->number)
        return;
    if (step->accepted)
        step->handlers->output(step->arg, event->data);
    else if (step->early_output.len)
        json_put(&step->early_output, NULL, event->data);
}

struct next_step *next_step_start(struct api *api, const struct next_step_order *order,
                                  struct buf *decision)
{
    struct next_step *step =
        xnew(struct next_step, api, *order->caller, xstrdup(order->run), xstrdup(order->origin),
             order->render, order->handlers, order->arg, *decision,
             .credentials = credentials_hold(order->credentials), .is_patient = order->is_patient,
             .in_line = true);

    json_put_optional(&step->masks, NULL, order->masks);
    LIST_INSERT_HEAD(&api->next_steps, step, link);
    *decision = (struct buf){0};
    step->watch = runner_watch(api->runner, step->run, on_commit, step);
    step->listener = live_listen(api->live, step->run, on_live, step);
    look(step);
    return step;
}
