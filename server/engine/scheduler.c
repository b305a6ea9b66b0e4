#include "server/engine/scheduler.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/mem.h"
#include "server/engine/children.h"
#include "server/engine/damaged.h"
#include "server/engine/queue.h"
#include "storage/removal.h"
#include "storage/store.h"

#include <event2/event.h>
#include <stdio.h>
#include <string.h>

#define EXPIRY_POLL_MS 500
#define POLLS_PER_RETRY 4

/* While any member is in memory, this ledger is the truth, since it is ahead of the database. */
struct family {
    char id[ID_SIZE];
    struct ledger ledger;
    bool loaded;
    int members;
};

/* A run that is in memory, or being read. */
struct resident {
    TAILQ_ENTRY(resident) link;
    struct scheduler *scheduler;
    char id[ID_SIZE];
    struct family *family;
    struct driver *driver; /* NULL while it is being read. */
    STAILQ_HEAD(, errand) errands;
    struct lane *lane; /* Its project's. */
    bool has_slot, arriving, committed;

    /* The reading job's own, until it ends. */
    struct errand *origin;
    bool read_ledger;
    struct record *record, *tape;
    struct ledger ledger;
};

/* A run that could not be read, and will be queued again. */
struct unread {
    struct lane *lane;
    char id[ID_SIZE];
};

struct scheduler {
    struct driver_host host;
    void (*committed)(void *arg, const char *run, bool settled);
    void *committed_arg;
    struct map residents_by_id, families, locked_families;
    TAILQ_HEAD(, resident) residents;
    int resident_count, slots_taken;
    struct queue *queue; /* A run that needs no slot by its turn is passed over. */
    struct unread *unread;
    size_t unread_count;
    unsigned polls;
    struct children *children;
    struct event *dispatch, *expiry;
    bool stopping, draining;
    void (*stopped)(void *arg);
    void *stopped_arg;
};

static void errand_free(struct errand *errand)
{
    free(errand->claim.key);
    free(errand->author);
    free(errand->traceparent);
    buf_free(&errand->body);
    free(errand);
}

static void errand_fail(struct errand *errand, const struct error *err)
{
    if (errand->done)
        errand->done(errand->arg, NULL, err);
    errand_free(errand);
}

static void dispatch_soon(struct scheduler *scheduler)
{
    event_active(scheduler->dispatch, 0, 0);
}

static void enqueue(void *arg, const char *id, const char *project)
{
    struct queue *queue = arg;

    queue_add(queue, queue_lane(queue, project), id, false);
}

static void set_arriving(struct resident *resident, bool arriving)
{
    resident->lane->arriving += arriving - resident->arriving;
    resident->arriving = arriving;
}

static void retry_later(struct scheduler *scheduler, struct lane *lane, const char *id,
                        const struct error *err)
{
    if (err->kind != ERR_DISK_FULL && strcmp(err->code, "storage_error") != 0)
        return;
    struct unread *run = array_push(scheduler->unread, scheduler->unread_count);
    run->lane = lane;
    snprintf(run->id, sizeof(run->id), "%s", id);
}

static void set_slot(struct resident *resident, bool held)
{
    struct scheduler *scheduler = resident->scheduler;

    if (held)
        set_arriving(resident, false);
    resident->lane->active += held - resident->has_slot;
    scheduler->slots_taken += held - resident->has_slot;
    if (held != resident->has_slot)
        dispatch_soon(scheduler);
    resident->has_slot = held;
}

static bool has_free_slot(const struct scheduler *scheduler)
{
    return !scheduler->stopping && !scheduler->draining &&
           scheduler->slots_taken < scheduler->host.parts->max_active_runs;
}

static struct resident *resident_new(struct scheduler *scheduler, const char *id,
                                     const char *family_id, struct lane *lane)
{
    struct resident *resident = xalloc(sizeof(*resident));
    struct family *family = map_get(&scheduler->families, family_id);

    if (!family) {
        family = xalloc(sizeof(*family));
        snprintf(family->id, sizeof(family->id), "%s", family_id);
        map_put(&scheduler->families, family_id, family);
    }
    family->members++;
    resident->scheduler = scheduler;
    resident->family = family;
    resident->lane = lane;
    snprintf(resident->id, sizeof(resident->id), "%s", id);
    STAILQ_INIT(&resident->errands);
    map_put(&scheduler->residents_by_id, id, resident);
    TAILQ_INSERT_TAIL(&scheduler->residents, resident, link);
    scheduler->resident_count++;
    return resident;
}

static void resident_free(void *owner)
{
    struct resident *resident = owner;
    struct scheduler *scheduler = resident->scheduler;
    struct family *family = resident->family;

    set_slot(resident, false);
    set_arriving(resident, false);
    map_remove(&scheduler->residents_by_id, resident->id);
    TAILQ_REMOVE(&scheduler->residents, resident, link);
    scheduler->resident_count--;
    driver_free(resident->driver);
    if (--family->members == 0) {
        map_remove(&scheduler->families, family->id);
        ledger_free(&family->ledger);
        free(family);
    }
    free(resident);
    if (scheduler->stopping)
        dispatch_soon(scheduler);
}

static void on_changed(void *owner)
{
    struct resident *resident = owner;
    struct scheduler *scheduler = resident->scheduler;
    struct machine *machine = driver_machine(resident->driver);

    if (scheduler->stopping) {
        machine_suspend(machine);
    } else if (!driver_stalled(resident->driver) && !machine_active(machine)) {
        /* Starting at once saves a commit, and reading the run again. */
        if (driver_record(resident->driver)->status == RUN_QUEUED && has_free_slot(scheduler) &&
            lane_has_room(resident->lane) && !queue_ready(scheduler->queue))
            set_slot(resident, true);
        if (resident->has_slot)
            machine_start(machine);
    }
    set_slot(resident, machine_active(machine));
}

static void on_committed(void *owner, enum run_status status, const struct error *err)
{
    struct resident *resident = owner;
    struct scheduler *scheduler = resident->scheduler;
    const struct record *record = driver_record(resident->driver);
    char parent[ID_SIZE];

    if (scheduler->stopping)
        dispatch_soon(scheduler);
    if (err)
        return;
    resident->committed = true;
    set_arriving(resident, false);
    if (status >= RUN_WAITING)
        queue_remove(scheduler->queue, resident->id);
    if (status == RUN_QUEUED && !resident->has_slot) {
        /* Work that has begun goes before work that has not, so that little is ever half done. */
        queue_add(scheduler->queue, resident->lane, resident->id,
                  record->active_ms || json_present(record->parent));
        dispatch_soon(scheduler);
    }
    if (status > RUN_WAITING && *json_copy(json_get(record->parent, "run"), parent, sizeof(parent)))
        children_ended(scheduler->children, parent, record->id);
    if (status >= RUN_WAITING)
        log_info(resident->id, "%s", run_status_names[status]);
    scheduler->committed(scheduler->committed_arg, resident->id, status >= RUN_WAITING);
}

static void order_child(void *owner, const struct call *call, bool cancel)
{
    struct resident *resident = owner;

    children_order(resident->scheduler->children, resident->id, call, cancel);
}

static void run_errands(struct resident *resident)
{
    struct errand *errand;
    struct error err;

    while ((errand = STAILQ_FIRST(&resident->errands))) {
        STAILQ_REMOVE_HEAD(&resident->errands, link);
        if (errand->apply && errand->apply(driver_machine(resident->driver), errand, &err) < 0) {
            errand_fail(errand, &err);
            continue;
        }
        if (errand->done)
            driver_acknowledge(resident->driver, errand->done, errand->arg);
        errand_free(errand);
    }
    driver_pump(resident->driver);
}

static int make_record(struct db *db, struct resident *resident, struct error *err)
{
    const struct errand *errand = resident->origin;
    struct record *source = *errand->source ? record_load(db, errand->source, err) : NULL;

    if (*errand->source && !source)
        return -1;
    resident->record = errand->make(
        &(struct origin){resident->id, clock_unix_ms(), errand->author, json_of(&errand->body),
                         resident->lane->catalog, source, db, .traceparent = errand->traceparent},
        err);
    if (resident->record && json_present(resident->record->replay))
        resident->tape = source;
    else
        record_free(source);
    return resident->record ? 0 : -1;
}

static int read_record(struct db *db, struct resident *resident, struct error *err)
{
    char source[ID_SIZE];
    const struct record *record = resident->record = record_load(db, resident->id, err);

    if (!record)
        return -1;
    if (!json_present(record->replay) || record_ended(record))
        return 0;
    resident->tape =
        record_load(db, json_copy(json_get(record->replay, "of"), source, sizeof(source)), err);
    return resident->tape ? 0 : -1;
}

static int read_resident(struct db *db, void *arg, struct error *err)
{
    struct resident *resident = arg;

    if ((resident->origin ? make_record(db, resident, err) : read_record(db, resident, err)) < 0)
        return -1;
    return resident->read_ledger
               ? journal_read_ledger(db, resident->family->id, ledger_add, &resident->ledger, err)
               : 0;
}

static void give_up(struct resident *resident, const struct error *err)
{
    struct errand *errand;

    if (!resident->origin) {
        log_error(resident->id, "cannot read the run: %s", err->message);
        if (strcmp(err->code, "journal_damaged") == 0)
            damaged_run_fail(resident->scheduler->host.parts->store, resident->id, err);
        retry_later(resident->scheduler, resident->lane, resident->id, err);
    }
    while ((errand = STAILQ_FIRST(&resident->errands))) {
        STAILQ_REMOVE_HEAD(&resident->errands, link);
        errand_fail(errand, err);
    }
    record_free(resident->record);
    record_free(resident->tape);
    ledger_free(&resident->ledger);
    resident_free(resident);
}

static void on_read(void *arg, const struct error *err)
{
    struct resident *resident = arg;
    struct family *family = resident->family;

    if (err) {
        give_up(resident, err);
        return;
    }
    if (family->loaded)
        ledger_free(&resident->ledger);
    else
        family->ledger = resident->ledger;
    family->loaded = true;
    resident->driver = driver_new(&resident->scheduler->host, resident, resident->lane->catalog,
                                  resident->record, resident->tape, &family->ledger,
                                  resident->origin ? &resident->origin->claim : NULL);
    run_errands(resident);
}

static void start_reading(struct resident *resident)
{
    resident->read_ledger = !resident->family->loaded;
    store_read(resident->scheduler->host.parts->store, read_resident, on_read, resident);
}

static int find_run(struct scheduler *scheduler, const char *id, struct run_brief *run,
                    struct error *err)
{
    if (runs_brief(store_loop_db(scheduler->host.parts->store), id, run, err) < 0)
        return -1;
    if (map_get(&scheduler->locked_families, run->family))
        return error_set(err, ERR_CONFLICT, "family_busy", "the run's family is being deleted");
    return 0;
}

static struct resident *find_or_read(struct scheduler *scheduler, const char *id, struct error *err)
{
    struct resident *resident = map_get(&scheduler->residents_by_id, id);
    struct run_brief run;

    if (resident)
        return resident;
    if (find_run(scheduler, id, &run, err) < 0)
        return NULL;
    resident = resident_new(scheduler, id, run.family, queue_lane(scheduler->queue, run.project));
    start_reading(resident);
    return resident;
}

/* Answers and frees an errand that repeats an earlier one. Returns whether it did; or -1. */
static int answer_repeat(struct db *db, struct errand *errand, struct error *err)
{
    const struct claim *claim = &errand->claim;
    char run[ID_SIZE];
    int found =
        claim->key ? runs_find_key(db, claim->project, claim->key, claim->request, run, err) : 0;

    if (found > 0) {
        errand->done(errand->arg, run, NULL);
        errand_free(errand);
    }
    return found;
}

static int submit_new(struct scheduler *scheduler, const char *source, struct errand *errand,
                      struct error *err)
{
    struct run_brief parent = {0};
    char id[ID_SIZE];

    if (source && find_run(scheduler, source, &parent, err) < 0)
        return -1;
    if (!source && !errand->project)
        return error_set(err, ERR_INTERNAL, "internal_error",
                         "a new run needs its caller's project");
    struct lane *lane = queue_lane(scheduler->queue, source ? parent.project : errand->project);
    errand->claim.project = lane->project;
    int repeated = answer_repeat(store_loop_db(scheduler->host.parts->store), errand, err);
    if (repeated)
        return repeated < 0 ? -1 : 0;
    /* A sub-agent, whose id is given, is part of work that has been accepted. */
    if (!*errand->id && lane_admit(lane, err) < 0)
        return -1;
    memcpy(errand->source, parent.id, ID_SIZE);
    memcpy(id, errand->id, ID_SIZE);
    if (!*id)
        id_new("run", id);
    struct resident *resident = resident_new(scheduler, id, source ? parent.family : id, lane);
    set_arriving(resident, true);
    resident->origin = errand;
    STAILQ_INSERT_TAIL(&resident->errands, errand, link);
    if (source || json_present(json_get(json_of(&errand->body), "inputs")))
        start_reading(resident);
    else
        on_read(resident,
                make_record(store_loop_db(scheduler->host.parts->store), resident, err) < 0 ? err
                                                                                            : NULL);
    return 0;
}

/* A sub-agent's id comes from a journal, which may have been imported. */
static int check_same_project(const struct resident *resident, const char *parent,
                              struct error *err)
{
    struct db *db = store_loop_db(resident->scheduler->host.parts->store);

    return runs_check_project(db, resident->lane->project, parent, err);
}

static int submit(struct scheduler *scheduler, const char *run, struct errand *errand,
                  struct error *err)
{
    if (scheduler->stopping || (scheduler->draining && errand->make && !*errand->id))
        return error_set(err, ERR_UNAVAILABLE, "shutting_down", "the server is shutting down");
    if (errand->make && !*errand->id)
        return submit_new(scheduler, run, errand, err);
    struct resident *resident = find_or_read(scheduler, errand->make ? errand->id : run, err);
    if (!resident && errand->make && err->kind == ERR_NOT_FOUND)
        return submit_new(scheduler, run, errand, err);
    if (!resident || (errand->make && check_same_project(resident, run, err) < 0))
        return -1;
    STAILQ_INSERT_TAIL(&resident->errands, errand, link);
    if (resident->driver)
        run_errands(resident);
    return 0;
}

void scheduler_submit(struct scheduler *scheduler, const char *run, struct errand *errand)
{
    struct error err;

    if (submit(scheduler, run, errand, &err) < 0)
        errand_fail(errand, &err);
}

static void start_run(struct scheduler *scheduler, struct lane *lane, const char *id)
{
    struct error err;
    struct resident *resident = find_or_read(scheduler, id, &err);

    if (!resident) {
        log_error(id, "cannot start the run: %s", err.message);
        retry_later(scheduler, lane, id, &err);
        return;
    }
    set_slot(resident, true);
    if (resident->driver)
        driver_pump(resident->driver);
}

/* Parked runs keep their sandboxes only in the room that active runs leave. */
static void make_room(struct scheduler *scheduler)
{
    int excess = scheduler->resident_count - scheduler->host.parts->max_active_runs;

    for (struct resident *resident = TAILQ_FIRST(&scheduler->residents), *next;
         resident && excess > 0; resident = next) {
        next = TAILQ_NEXT(resident, link);
        if (resident->has_slot)
            continue;
        excess--;
        if (resident->driver && machine_evict(driver_machine(resident->driver)))
            driver_pump(resident->driver);
    }
}

/* Runs that cannot commit are left as a crash would leave them. */
static bool all_stopped(const struct scheduler *scheduler)
{
    const struct resident *resident;

    TAILQ_FOREACH (resident, &scheduler->residents, link)
        if (!resident->driver || !driver_stalled(resident->driver))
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

static int apply_time(struct machine *machine, const struct errand *errand, struct error *err)
{
    machine_on_time(machine);
    return 0;
}

static void wake(void *arg, const char *id)
{
    struct errand *errand = xalloc(sizeof(*errand));

    errand->apply = apply_time;
    scheduler_submit(arg, id, errand);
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
        dispatch_soon(scheduler);
    }
}

struct scheduler *scheduler_new(const struct engine_parts *parts, const struct projects *projects,
                                const struct seal_key *key,
                                void (*committed)(void *arg, const char *run, bool settled),
                                void *arg, struct error *err)
{
    struct scheduler *scheduler = xalloc(sizeof(*scheduler));
    struct db *db = store_loop_db(parts->store);
    struct timeval interval = clock_timeval(EXPIRY_POLL_MS);
    struct policy usual;

    policy_load((struct json){0}, &parts->ceiling, &usual);
    struct sandbox_spec spec = policy_sandbox(&usual);
    *scheduler = (struct scheduler){
        .host = {parts, key, scanner_new(parts->base, parts->sandboxes, &spec), on_changed,
                 on_committed, order_child, resident_free},
        .committed = committed,
        .committed_arg = arg,
        .residents = TAILQ_HEAD_INITIALIZER(scheduler->residents),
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
    dispatch_soon(scheduler);
    return scheduler;
}

void scheduler_stop(struct scheduler *scheduler, void (*stopped)(void *arg), void *arg)
{
    scheduler->stopping = true;
    scheduler->stopped = stopped;
    scheduler->stopped_arg = arg;
    for (struct resident *resident = TAILQ_FIRST(&scheduler->residents), *next; resident;
         resident = next) {
        next = TAILQ_NEXT(resident, link);
        if (resident->driver)
            driver_pump(resident->driver);
    }
    dispatch_soon(scheduler);
}

int scheduler_drain(struct scheduler *scheduler)
{
    scheduler->draining = true;
    return scheduler->slots_taken;
}

int scheduler_lock_family(struct scheduler *scheduler, const char *family, struct error *err)
{
    if (map_get(&scheduler->families, family) || map_get(&scheduler->locked_families, family) ||
        removal_has_unfinished(store_loop_db(scheduler->host.parts->store), family, err) != 0)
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
    const struct resident *resident;

    TAILQ_FOREACH (resident, &scheduler->residents, link)
        if (resident->origin && !resident->committed && strcmp(resident->id, horizon) < 0)
            return true;
    return false;
}

void scheduler_free(struct scheduler *scheduler)
{
    if (!scheduler)
        return;
    scheduler_stop(scheduler, NULL, NULL);
    store_drain(scheduler->host.parts->store);
    while (!TAILQ_EMPTY(&scheduler->residents))
        resident_free(TAILQ_FIRST(&scheduler->residents));
    queue_free(scheduler->queue);
    free(scheduler->unread);
    map_free(&scheduler->locked_families);
    children_free(scheduler->children);
    scanner_free(scheduler->host.scanner);
    event_free(scheduler->dispatch);
    event_free(scheduler->expiry);
    free(scheduler);
}
