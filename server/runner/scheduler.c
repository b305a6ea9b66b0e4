#include "server/runner/internal.h"

#include "base/log.h"
#include "base/mem.h"
#include "storage/tables/runs.h"

#include <stdio.h>
#include <string.h>
#include <sys/param.h>

#define TICKS_PER_RETRY 4
#define MEASURE_MS 100
#define MAX_BACKOFF_MS 8000
#define TOLD_PER_TICK 64

static int64_t now(const struct runner *runner)
{
    return runner->env.clock->monotonic_ms(runner->env.arg);
}

static void loop_soon(struct runner *runner)
{
    runner->env.clock->timer_set(runner->loop_timer, 0);
}

void scheduler_wake(struct loaded_run *run)
{
    if (run->awake)
        return;
    run->awake = true;
    TAILQ_INSERT_TAIL(&run->runner->awake, run, turn_link);
    loop_soon(run->runner);
}

void scheduler_post(struct loaded_run *run, struct input *input)
{
    TAILQ_INSERT_TAIL(&run->inputs, input, link);
    run->input_bytes += input_size(input);
    scheduler_wake(run);
}

struct input *scheduler_take(struct loaded_run *run, struct input *input)
{
    TAILQ_REMOVE(&run->inputs, input, link);
    run->input_bytes -= input_size(input);
    return input;
}

void scheduler_set_arriving(struct loaded_run *run, bool arriving)
{
    if (arriving != run->arriving)
        run->queue->arriving += arriving ? 1 : -1;
    run->arriving = arriving;
}

void scheduler_set_slot(struct loaded_run *run, bool held)
{
    if (held == run->has_slot)
        return;
    run->has_slot = held;
    keeping_note(run, (struct kept){0});
    run->queue->active += held ? 1 : -1;
    run->runner->slots_taken += held ? 1 : -1;
}

/* Runs that have no sandbox yet have still to take their share of what is free. */
static void measure(struct runner *runner)
{
    const struct loaded_run *run;
    const char *cause = "";
    int running = 0, asking = 0;

    if (now(runner) < runner->measure_at)
        return;
    TAILQ_FOREACH (run, &runner->runs, link) {
        running += run->has_slot && run->sandbox_ready;
        asking += run->has_slot && run->sandbox_ready && run->model;
    }
    int room = runner->env.sandbox->headroom(runner->env.arg, running - asking, &cause);
    /* One run may always try, so that no estimate can stop the server for good. */
    runner->slots_affordable = MAX(1, running + (runner->backoff_ms ? MIN(room, 1) : room));
    runner->measure_at = now(runner) + MEASURE_MS;
    if (runner->backoff_ms && room > 1)
        return;
    free(runner->shortage);
    bool outgrown = runner->slots_that_fit < MIN(running + room, runner->parts.max_active_runs);
    runner->shortage = xstrdup(outgrown ? "the server is short of memory" : cause);
}

void scheduler_back_off(struct runner *runner, const char *cause)
{
    if (runner->slots_affordable == 0 && now(runner) < runner->measure_at)
        return;
    log_warn(NULL, "runs have to wait: %s", cause);
    runner->backoff_ms = MIN(MAX_BACKOFF_MS, MAX(TICK_MS, 2 * runner->backoff_ms));
    runner->slots_affordable = 0;
    runner->measure_at = now(runner) + runner->backoff_ms;
    free(runner->shortage);
    runner->shortage = xstrdup(cause);
}

static bool is_open(const struct runner *runner)
{
    return !runner->stopping && !runner->draining && !runner->database_is_away &&
           runner->slots_taken < runner->parts.max_active_runs;
}

static bool can_afford_slot(struct runner *runner)
{
    measure(runner);
    return runner->slots_taken < MIN(runner->slots_affordable, runner->slots_that_fit);
}

void scheduler_give_slot(struct loaded_run *run)
{
    if (run->starting)
        return;
    scheduler_set_arriving(run, false);
    scheduler_set_slot(run, true);
    run->starting = true;
    scheduler_post(run, input_new(INPUT_START, NULL, (struct json){0}));
}

void scheduler_review_slot(struct loaded_run *run)
{
    struct runner *runner = run->runner;

    if (handover_is_leaving(run))
        machine_suspend(run->machine);
    /* A commit may hang for as long, and a run's clocks must not go on meanwhile. */
    if (runner->database_is_away && machine_active(run->machine))
        machine_hold(run->machine, NULL);
    if (run->starting || machine_active(run->machine) || concurrency_keeps_slot(run))
        return;
    scheduler_set_slot(run, false);
    if (disk_wait_holds_run(run) || run->record->status != RUN_QUEUED || !is_open(runner) ||
        !project_has_room(run->queue) || run->record->deferred || run->queue->is_elsewhere)
        return;
    /* Only a commit can tell whether it is next, and gives it a ticket if so. */
    if (concurrency_lacks_key(run) && !queue_has(runner->queue, run->id))
        return;
    if (can_afford_slot(runner)) {
        /* Starting at once saves a commit, and reading the run again. */
        if (!queue_ready(runner->queue))
            scheduler_give_slot(run);
    } else if (runner->kept_count > run->kept.exists) {
        /* It joins the queue, and so has them evicted. */
    } else if (!json_present(run->record->delay)) {
        machine_delay(run->machine, runner->shortage);
    }
}

void scheduler_on_committed(struct loaded_run *run, enum run_status status)
{
    scheduler_set_arriving(run, false);
    if (status >= RUN_WAITING)
        queue_remove(run->runner->queue, run->id);
    if (status == RUN_QUEUED && !run->has_slot && !run->disk.blocked && !run->record->deferred &&
        !concurrency_lacks_key(run))
        queue_add(run->runner->queue, run->queue, run->id, queue_place_of(run->record));
}

static void give_out_slots(struct runner *runner)
{
    char id[ID_SIZE];

    while (is_open(runner) && queue_ready(runner->queue) && can_afford_slot(runner)) {
        struct project_queue *queue = queue_take(runner->queue, id);
        struct loaded_run *run = loading_begin(runner, id, queue->project);
        run->queue = queue;
        scheduler_give_slot(run);
    }
}

/* Runs keep sandboxes only in the room that active runs leave. */
static void make_room(struct runner *runner)
{
    if (runner->kept_count && queue_ready(runner->queue) && is_open(runner))
        keeping_evict(runner, NULL);
    keeping_make_room(runner);
}

/* Runs that cannot be read or committed are left as a crash would leave them, unless they only wait
 * for the database. */
static bool all_stopped(const struct runner *runner)
{
    const struct loaded_run *run;

    TAILQ_FOREACH (run, &runner->runs, link)
        if ((!run->stalled || run->awaits_database) && run->state != LOAD_FAILED)
            return false;
    return true;
}

static void give_turn(struct loaded_run *run)
{
    TAILQ_REMOVE(&run->runner->awake, run, turn_link);
    run->awake = false;
    if (run->off_loop)
        return;
    if (!loading_advance(run) || (run->state == LOAD_DONE && !driver_turn(run)) ||
        handover_abandons(run))
        loaded_run_free(run);
}

/* The one place where inputs are taken up. Only its timer and runner_free() call it. */
static void loop(void *arg)
{
    struct runner *runner = arg;

    do {
        while (!TAILQ_EMPTY(&runner->awake))
            give_turn(TAILQ_FIRST(&runner->awake));
        give_out_slots(runner);
        make_room(runner);
    } while (!TAILQ_EMPTY(&runner->awake));
    runner->env.clock->timer_set(runner->loop_timer, -1);
    void (*stopped)(void *) = runner->stopped;
    if (stopped && all_stopped(runner)) {
        runner->stopped = NULL;
        stopped(runner->stopped_arg);
    }
}

/* A run that is queued for want of a resource says so once it has had a turn. */
static void tell_of_shortage(void *runner, const char *run, const char *project)
{
    runner_submit(runner, run, project, input_new(INPUT_NONE, NULL, (struct json){0}));
}

void scheduler_on_tick(struct runner *runner)
{
    if (++runner->ticks % TICKS_PER_RETRY == 0) {
        loading_retry(runner, LOAD_FAILED);
        runner->slots_that_fit += runner->slots_that_fit < runner->parts.max_active_runs;
    }
    if (is_open(runner) && queue_ready(runner->queue) && !can_afford_slot(runner))
        queue_visit_new(runner->queue, TOLD_PER_TICK, tell_of_shortage, runner);
    loop_soon(runner);
}

static void enqueue(void *arg, const char *id, const char *project, struct queue_place place)
{
    struct queue *queue = arg;

    queue_add(queue, queue_of_project(queue, project), id, place);
}

struct recovery {
    struct queue *queue;
    int64_t now;
    struct outages outages;
    struct error error;
};

/* Before any run can meet the same outage, and take it for a mistake in the set-up. */
static void note_outage(void *outages, const char *model, const char *run, int64_t retry_at)
{
    outages_admit(outages, model, INT64_MAX, 0);
}

static int find_unfinished(struct db *db, void *arg, struct error *err)
{
    struct recovery *recovery = arg;

    if (runs_awaiting_models(db, 1, note_outage, &recovery->outages, err) < 0)
        return -1;
    return queue_index_find_all(db, recovery->now, enqueue, recovery->queue, err);
}

static void on_unfinished_found(void *arg, const struct error *err)
{
    if (err)
        ((struct recovery *)arg)->error = *err;
}

struct runner *runner_new(const struct runner_parts *parts, struct error *err)
{
    const struct environment *env = parts->environment;
    struct recovery recovery = {queue_new(parts->projects, parts->cluster != NULL),
                                env->clock->unix_ms(env->arg)};

    if (!parts->cluster)
        env->store->read(env->arg, NULL, find_unfinished, on_unfinished_found, &recovery);
    env->store->drain(env->arg);
    if (recovery.error.code) {
        *err = recovery.error;
        queue_free(recovery.queue);
        outages_free(&recovery.outages);
        return NULL;
    }
    struct runner *runner = xalloc(sizeof(*runner));
    *runner = (struct runner){
        .parts = *parts,
        .env = *env,
        .runs = TAILQ_HEAD_INITIALIZER(runner->runs),
        .awake = TAILQ_HEAD_INITIALIZER(runner->awake),
        .started_at = env->clock->unix_ms(env->arg),
        .ledger_sleepers = TAILQ_HEAD_INITIALIZER(runner->ledger_sleepers),
        .loop_timer = env->clock->timer_new(env->arg, loop, runner),
        .outages = recovery.outages,
        .queue = recovery.queue,
        .slots_that_fit = parts->max_active_runs,
    };
    runner->alarms = alarms_new(&runner->env);
    calendar_watch(runner);
    duties_start(runner);
    if (parts->cluster)
        handover_start(runner);
    loop_soon(runner);
    return runner;
}

void runner_stop(struct runner *runner, void (*stopped)(void *arg), void *arg)
{
    struct loaded_run *run;

    runner->stopping = true;
    runner->stopped = stopped;
    runner->stopped_arg = arg;
    TAILQ_FOREACH (run, &runner->runs, link)
        scheduler_wake(run);
    loop_soon(runner);
}

void runner_renew_catalogs(struct runner *runner)
{
    queue_renew_catalogs(runner->queue);
    loop_soon(runner);
}

int runner_drain(struct runner *runner)
{
    runner->draining = true;
    return runner_active(runner);
}

int runner_active(const struct runner *runner)
{
    return runner->slots_taken;
}

void runner_free(struct runner *runner)
{
    if (!runner)
        return;
    runner_stop(runner, NULL, NULL);
    for (loop(runner); runner->jobs; loop(runner))
        runner->env.store->drain(runner->env.arg);
    while (!TAILQ_EMPTY(&runner->runs))
        loaded_run_free(TAILQ_FIRST(&runner->runs));
    /* A lock that one of them held has passed to the next, whose question is now with the store. */
    runner->env.store->drain(runner->env.arg);
    runner->env.clock->timer_free(runner->loop_timer);
    waking_free(runner);
    free(runner->duties);
    alarms_free(runner->alarms);
    queue_free(runner->queue);
    map_free(&runner->locked_families);
    map_free(&runner->too_new);
    map_free(&runner->watches);
    outages_free(&runner->outages);
    free(runner->shortage);
    free(runner);
}
