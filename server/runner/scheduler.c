#include "server/runner/loaded_run.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/mem.h"
#include "server/runner/sub_agents.h"
#include "storage/store.h"
#include "storage/tables/runs.h"

#include <event2/event.h>
#include <stdio.h>
#include <string.h>

#define EXPIRY_POLL_MS 500
#define POLLS_PER_RETRY 4

void scheduler_dispatch_soon(struct scheduler *scheduler)
{
    event_active(scheduler->dispatch, 0, 0);
}

static void enqueue(void *arg, const char *id, const char *project)
{
    struct queue *queue = arg;

    queue_add(queue, queue_lane(queue, project), id, false);
}

void loaded_run_set_arriving(struct loaded_run *loaded_run, bool arriving)
{
    loaded_run->lane->arriving += arriving - loaded_run->arriving;
    loaded_run->arriving = arriving;
}

void scheduler_retry_later(struct scheduler *scheduler, struct lane *lane, const char *id,
                           const struct error *err)
{
    if (err->kind != ERR_DISK_FULL && strcmp(err->code, "storage_error") != 0)
        return;
    struct unread *run = array_push(scheduler->unread, scheduler->unread_count);
    run->lane = lane;
    snprintf(run->id, sizeof(run->id), "%s", id);
}

void loaded_run_set_slot(struct loaded_run *loaded_run, bool held)
{
    struct scheduler *scheduler = loaded_run->scheduler;

    if (held)
        loaded_run_set_arriving(loaded_run, false);
    loaded_run->lane->active += held - loaded_run->has_slot;
    scheduler->slots_taken += held - loaded_run->has_slot;
    if (held != loaded_run->has_slot)
        scheduler_dispatch_soon(scheduler);
    loaded_run->has_slot = held;
}

static bool has_free_slot(const struct scheduler *scheduler)
{
    return !scheduler->stopping && !scheduler->draining &&
           scheduler->slots_taken < scheduler->host.parts->max_active_runs;
}

static void on_changed(void *owner)
{
    struct loaded_run *loaded_run = owner;
    struct scheduler *scheduler = loaded_run->scheduler;
    struct machine *machine = driver_machine(loaded_run->driver);

    if (scheduler->stopping) {
        machine_suspend(machine);
    } else if (!driver_stalled(loaded_run->driver) && !machine_active(machine)) {
        /* Starting at once saves a commit, and reading the run again. */
        if (driver_record(loaded_run->driver)->status == RUN_QUEUED && has_free_slot(scheduler) &&
            lane_has_room(loaded_run->lane) && !queue_ready(scheduler->queue))
            loaded_run_set_slot(loaded_run, true);
        if (loaded_run->has_slot)
            machine_start(machine);
    }
    loaded_run_set_slot(loaded_run, machine_active(machine));
}

static void on_committed(void *owner, enum run_status status, const struct error *err)
{
    struct loaded_run *loaded_run = owner;
    struct scheduler *scheduler = loaded_run->scheduler;
    const struct record *record = driver_record(loaded_run->driver);
    char parent[ID_SIZE];

    if (scheduler->stopping)
        scheduler_dispatch_soon(scheduler);
    if (err)
        return;
    loaded_run->committed = true;
    loaded_run_set_arriving(loaded_run, false);
    if (status >= RUN_WAITING)
        queue_remove(scheduler->queue, loaded_run->id);
    if (status == RUN_QUEUED && !loaded_run->has_slot) {
        /* Work that has begun goes before work that has not, so that little is ever half done. */
        queue_add(scheduler->queue, loaded_run->lane, loaded_run->id,
                  record->active_ms || json_present(record->parent));
        scheduler_dispatch_soon(scheduler);
    }
    if (status > RUN_WAITING && *json_copy(json_get(record->parent, "run"), parent, sizeof(parent)))
        children_ended(scheduler->children, parent, record->id);
    if (status >= RUN_WAITING)
        log_info(loaded_run->id, "%s", run_status_names[status]);
    scheduler->committed(scheduler->committed_arg, loaded_run->id, status >= RUN_WAITING);
}

static void order_child(void *owner, const struct call *call, bool cancel)
{
    struct loaded_run *loaded_run = owner;

    children_order(loaded_run->scheduler->children, loaded_run->id, call, cancel);
}

static void start_run(struct scheduler *scheduler, struct lane *lane, const char *id)
{
    struct error err;
    struct loaded_run *loaded_run = loaded_run_find_or_read(scheduler, id, &err);

    if (!loaded_run) {
        log_error(id, "cannot start the run: %s", err.message);
        scheduler_retry_later(scheduler, lane, id, &err);
        return;
    }
    loaded_run_set_slot(loaded_run, true);
    if (loaded_run->driver)
        driver_pump(loaded_run->driver);
}

/* Parked runs keep their sandboxes only in the room that active runs leave. */
static void make_room(struct scheduler *scheduler)
{
    int excess = scheduler->loaded_run_count - scheduler->host.parts->max_active_runs;

    for (struct loaded_run *loaded_run = TAILQ_FIRST(&scheduler->loaded_runs), *next;
         loaded_run && excess > 0; loaded_run = next) {
        next = TAILQ_NEXT(loaded_run, link);
        if (loaded_run->has_slot)
            continue;
        excess--;
        if (loaded_run->driver && machine_evict(driver_machine(loaded_run->driver)))
            driver_pump(loaded_run->driver);
    }
}

/* Runs that cannot commit are left as a crash would leave them. */
static bool all_stopped(const struct scheduler *scheduler)
{
    const struct loaded_run *loaded_run;

    TAILQ_FOREACH (loaded_run, &scheduler->loaded_runs, link)
        if (!loaded_run->driver || !driver_stalled(loaded_run->driver))
            return false;
    return true;
}

static void on_dispatch(evutil_socket_t fd, short what, void *arg)
{
    struct scheduler *scheduler = arg;
    void (*stopped)(void *) = scheduler->stopped;
    char id[ID_SIZE];
    struct lane *lane;

    while (has_free_slot(scheduler) && (lane = queue_take(scheduler->queue, id)))
        start_run(scheduler, lane, id);
    make_room(scheduler);
    if (stopped && all_stopped(scheduler)) {
        scheduler->stopped = NULL;
        stopped(scheduler->stopped_arg);
    }
}

static int apply_time(struct machine *machine, const struct run_command *run_command,
                      struct error *err)
{
    machine_on_time(machine);
    return 0;
}

static void wake(void *arg, const char *id)
{
    struct run_command *run_command = xalloc(sizeof(*run_command));

    run_command->apply = apply_time;
    scheduler_submit(arg, id, run_command);
}

static void on_expiry_poll(evutil_socket_t fd, short what, void *arg)
{
    struct scheduler *scheduler = arg;
    struct error err;

    if (runs_due(store_loop_db(scheduler->host.parts->store), clock_unix_ms(), wake, scheduler,
                 &err) < 0)
        log_error(NULL, "cannot look for expired approvals: %s", err.message);
    if (++scheduler->polls % POLLS_PER_RETRY == 0 && scheduler->unread_count) {
        for (size_t i = 0; i < scheduler->unread_count; i++)
            queue_add(scheduler->queue, scheduler->unread[i].lane, scheduler->unread[i].id, false);
        free(scheduler->unread);
        scheduler->unread = NULL;
        scheduler->unread_count = 0;
        scheduler_dispatch_soon(scheduler);
    }
}

struct scheduler *scheduler_new(const struct runner_parts *parts, const struct projects *projects,
                                const struct seal_key *key,
                                void (*committed)(void *arg, const char *run, bool settled),
                                void *arg, struct error *err)
{
    struct scheduler *scheduler = xalloc(sizeof(*scheduler));
    struct db *db = store_loop_db(parts->store);
    struct timeval interval = clock_timeval(EXPIRY_POLL_MS);
    struct policy usual;

    policy_load((struct json){0}, &parts->ceiling, &usual);
    struct sandbox_spec spec = sandbox_spec_of(&usual);
    *scheduler = (struct scheduler){
        .host = {parts, key, previewer_new(parts->base, parts->sandboxes, &spec), on_changed,
                 on_committed, order_child, loaded_run_free},
        .committed = committed,
        .committed_arg = arg,
        .loaded_runs = TAILQ_HEAD_INITIALIZER(scheduler->loaded_runs),
        .queue = queue_new(projects),
        .children = children_new(parts->base, parts->store, scheduler),
        .dispatch = event_new(parts->base, -1, 0, on_dispatch, scheduler),
        .expiry = event_new(parts->base, -1, EV_PERSIST, on_expiry_poll, scheduler),
    };
    if (runs_with_status(db, "running", enqueue, scheduler->queue, err) < 0 ||
        runs_with_status(db, "queued", enqueue, scheduler->queue, err) < 0) {
        scheduler_free(scheduler);
        return NULL;
    }
    event_add(scheduler->expiry, &interval);
    scheduler_dispatch_soon(scheduler);
    return scheduler;
}

void scheduler_stop(struct scheduler *scheduler, void (*stopped)(void *arg), void *arg)
{
    scheduler->stopping = true;
    scheduler->stopped = stopped;
    scheduler->stopped_arg = arg;
    for (struct loaded_run *loaded_run = TAILQ_FIRST(&scheduler->loaded_runs), *next; loaded_run;
         loaded_run = next) {
        next = TAILQ_NEXT(loaded_run, link);
        if (loaded_run->driver)
            driver_pump(loaded_run->driver);
    }
    scheduler_dispatch_soon(scheduler);
}

int scheduler_drain(struct scheduler *scheduler)
{
    scheduler->draining = true;
    return scheduler->slots_taken;
}

int scheduler_lock_family(struct scheduler *scheduler, const char *family, struct error *err)
{
    if (map_get(&scheduler->families, family) || map_get(&scheduler->locked_families, family))
        return error_set(err, ERR_CONFLICT, "family_busy",
                         "a run of this family has not ended, or is in use; cancel it, or wait");
    map_put(&scheduler->locked_families, family, scheduler);
    return 0;
}

void scheduler_unlock_family(struct scheduler *scheduler, const char *family)
{
    map_remove(&scheduler->locked_families, family);
}

bool scheduler_is_making(const struct scheduler *scheduler, const char *horizon)
{
    const struct loaded_run *loaded_run;

    TAILQ_FOREACH (loaded_run, &scheduler->loaded_runs, link)
        if (loaded_run->origin && !loaded_run->committed && strcmp(loaded_run->id, horizon) < 0)
            return true;
    return false;
}

void scheduler_free(struct scheduler *scheduler)
{
    if (!scheduler)
        return;
    scheduler_stop(scheduler, NULL, NULL);
    store_drain(scheduler->host.parts->store);
    while (!TAILQ_EMPTY(&scheduler->loaded_runs))
        loaded_run_free(TAILQ_FIRST(&scheduler->loaded_runs));
    queue_free(scheduler->queue);
    free(scheduler->unread);
    map_free(&scheduler->locked_families);
    children_free(scheduler->children);
    previewer_free(scheduler->host.previewer);
    event_free(scheduler->dispatch);
    event_free(scheduler->expiry);
    free(scheduler);
}
