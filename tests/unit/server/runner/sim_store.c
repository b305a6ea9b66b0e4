#include "tests/unit/server/runner/sim.h"

#include "base/mem.h"
#include "storage/db.h"
#include "storage/schema.h"
#include "tests/unit/check.h"

uint32_t sim_chance(struct sim *sim, uint32_t bound)
{
    return draw(&sim->seed, bound);
}

void *sim_add(struct sim *sim, struct sim_list *list, size_t size)
{
    struct sim_item *item = xalloc(size);

    CHECK(!sim->in_callback);
    if (list->count++ == 0)
        TAILQ_INIT(&list->items);
    item->sim = sim;
    item->list = list;
    TAILQ_INSERT_TAIL(&list->items, item, link);
    return item;
}

void sim_remove(void *item)
{
    struct sim_item *head = item;

    CHECK(!head->sim->in_callback);
    TAILQ_REMOVE(&head->list->items, head, link);
    head->list->count--;
    free(item);
}

void *sim_pick(struct sim *sim, struct sim_list *list)
{
    if (!list->count)
        return NULL;
    struct sim_item *item = TAILQ_FIRST(&list->items);
    for (uint32_t skip = sim_chance(sim, list->count); skip; skip--)
        item = TAILQ_NEXT(item, link);
    return item;
}

/* It runs at one moment and completes at a later one, so what it saw may be stale by then. */
struct job {
    struct sim_item item;
    store_job *query;
    offload_job *compute;
    store_done *done;
    void *arg;
    bool write, ran;
    struct error error;
};

static struct job *add_job(struct sim *sim, store_job *query, store_done *done, void *arg)
{
    struct job *job = sim_add(sim, &sim->jobs, sizeof(*job));

    job->query = query;
    job->done = done;
    job->arg = arg;
    return job;
}

static void add_read(void *sim, const char *project, store_job *query, store_done *done, void *arg)
{
    add_job(sim, query, done, arg);
}

static void add_write(void *sim, store_job *query, store_done *done, void *arg)
{
    add_job(sim, query, done, arg)->write = true;
}

static void add_compute(void *sim, const char *project, offload_job *compute, offload_done *done,
                        void *arg)
{
    add_job(sim, NULL, done, arg)->compute = compute;
    ((struct sim *)sim)->counts->off_loop++;
}

static void run_job(struct sim *sim, struct job *job)
{
    bool fails = sim->dead || (sim->unlucky && sim_chance(sim, 60) == 0);
    struct error err;

    job->ran = true;
    if (job->compute) {
        CHECK(job->compute(job->arg, &err) == 0);
        return;
    }
    CHECK(db_run(sim->db, &err, "SAVEPOINT job", "") == 0);
    if ((job->write || !fails) && job->query(sim->db, job->arg, &err) < 0) {
        CHECK(!error_is_ours(&err));
        job->error = err;
    } else if (job->write && sim->disk_full) {
        error_set(&job->error, ERR_DISK_FULL, "disk_full", "the disk is full");
    } else if (fails) {
        error_set(&job->error, ERR_INTERNAL, "storage_error", "the database failed");
    }
    if (job->error.code && error_is_ours(&job->error) && !sim->dead)
        ++*(job->write ? &sim->counts->failed_commits : &sim->counts->failed_reads);
    CHECK(!job->error.code || db_run(sim->db, &err, "ROLLBACK TO job", "") == 0);
    CHECK(db_run(sim->db, &err, "RELEASE job", "") == 0);
}

bool sim_advance_job(struct sim *sim)
{
    struct job *job = sim_pick(sim, &sim->jobs);

    if (!job)
        return false;
    /* Writes keep their order. */
    for (struct sim_item *item = TAILQ_FIRST(&sim->jobs.items); job->write && item != &job->item;
         item = TAILQ_NEXT(item, link)) {
        if (((struct job *)item)->write) {
            job = (struct job *)item;
            break;
        }
    }
    if (!job->ran) {
        run_job(sim, job);
        return true;
    }
    sim->in_callback = true;
    job->done(job->arg, job->error.code ? &job->error : NULL);
    sim->in_callback = false;
    sim_remove(job);
    return true;
}

static void drain(void *sim)
{
    while (sim_advance_job(sim))
        continue;
}

static int64_t room(void *sim)
{
    return ((struct sim *)sim)->disk_full ? -1 : INT64_MAX;
}

static int64_t now(void *sim)
{
    return ((struct sim *)sim)->now;
}

struct timer {
    struct sim_item item;
    void (*fire)(void *arg);
    void *arg;
    int64_t due;
};

static void *timer_new(void *arg, void (*fire)(void *fire_arg), void *fire_arg)
{
    struct sim *sim = arg;
    struct timer *timer = sim_add(sim, &sim->timers, sizeof(*timer));

    timer->fire = fire;
    timer->arg = fire_arg;
    timer->due = INT64_MAX;
    return timer;
}

static void timer_set(void *arg, int64_t delay_ms)
{
    struct timer *timer = arg;

    timer->due = delay_ms < 0 ? INT64_MAX : timer->item.sim->now + delay_ms;
}

static struct timer *first_timer(const struct sim *sim)
{
    struct timer *first = (struct timer *)TAILQ_FIRST(&sim->timers.items);
    struct sim_item *item;

    TAILQ_FOREACH (item, &sim->timers.items, link)
        if (((struct timer *)item)->due < first->due)
            first = (struct timer *)item;
    return first;
}

bool sim_fire_timer(struct sim *sim)
{
    struct timer *timer = first_timer(sim);

    if (timer->due > sim->now)
        return false;
    timer->due = INT64_MAX;
    timer->fire(timer->arg);
    return true;
}

void sim_wait(struct sim *sim)
{
    sim->now = first_timer(sim)->due;
    CHECK(sim->now < INT64_MAX);
}

void sim_open(struct sim *sim)
{
    static const struct runner_store store = {add_read,    add_read, add_write, add_write,
                                              add_compute, drain,    room};
    static const struct runner_clock clock = {now, now, timer_new, timer_set, sim_remove};
    struct error err;

    sim->db = db_open(":memory:", true, &err);
    CHECK(sim->db && schema_migrate(sim->db, &err) == 0);
    sim->environment = (struct environment){&store, &clock, .arg = sim};
    sim_open_services(sim);
}

void sim_close(struct sim *sim)
{
    db_close(sim->db);
}
