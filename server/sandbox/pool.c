#include "base/io/timer.h"
#include "base/json/fields.h"
#include "base/log.h"
#include "base/mem.h"
#include "server/sandbox/internal.h"

#include <event2/event.h>
#include <sys/param.h>
#include <unistd.h>

#define DEFAULT_SPARES 2
#define MAX_SPARES 1024
#define MAX_RECENT 4
/* Starting is bound by the processors, so more at once would only make each start later. */
#define STARTS_PER_PROCESSOR 2
/* A start would compete with the run that took the spare, and many runs are over by then. */
#define REFILL_DELAY_MS 50
#define FIRST_BACKOFF_MS 100
#define MAX_BACKOFF_MS 30000

static const char *const backend_names[] = {"bubblewrap", "docker", "kubernetes", NULL};
static const struct backend *const backends[] = {&bubblewrap_backend, &docker_backend,
                                                 &kubernetes_backend};

static void enlist(struct sandbox_list *list, struct sandbox *sandbox)
{
    TAILQ_INSERT_TAIL(list, sandbox, link);
    sandbox->list = list;
    if (list == &sandbox->pool->spares)
        sandbox->pool->spare_count++;
}

void pool_unlist(struct sandbox *sandbox)
{
    if (!sandbox->list)
        return;
    TAILQ_REMOVE(sandbox->list, sandbox, link);
    if (sandbox->list == &sandbox->pool->spares)
        sandbox->pool->spare_count--;
    sandbox->list = NULL;
}

static void schedule(struct sandbox_pool *pool)
{
    event_active(pool->schedule, EV_TIMEOUT, 0);
}

static struct sandbox *unstarted_recent(const struct sandbox_pool *pool)
{
    struct sandbox *spare = TAILQ_FIRST(&pool->recent);

    while (spare && spare->state != SANDBOX_QUEUED)
        spare = TAILQ_NEXT(spare, link);
    return spare;
}

static bool wants_spare(const struct sandbox_pool *pool)
{
    bool can_wait = pool->spare_count > 0 && evtimer_pending(pool->refill, NULL);

    return pool->spare_count < pool->spares_wanted && !can_wait &&
           !evtimer_pending(pool->backoff, NULL);
}

/* Starts what there is room for: sandboxes that someone waits for, and then spares. */
static void on_schedule(evutil_socket_t fd, short what, void *arg)
{
    struct sandbox_pool *pool = arg;
    long most = pool->backend->starts_at_once ?: pool->processors * STARTS_PER_PROCESSOR;

    while (pool->starting < most) {
        struct sandbox *sandbox = TAILQ_FIRST(&pool->queued);
        if (sandbox) {
            pool_unlist(sandbox);
        } else if (wants_spare(pool)) {
            sandbox = sandbox_new(pool, &pool->usual);
            enlist(&pool->spares, sandbox);
        } else {
            sandbox = unstarted_recent(pool);
        }
        if (!sandbox)
            return;
        pool->starting++;
        sandbox_start(sandbox);
    }
}

void pool_start_ended(struct sandbox_pool *pool)
{
    pool->starting--;
    schedule(pool);
}

void pool_spare_closed(struct sandbox *sandbox, const struct error *why)
{
    struct sandbox_pool *pool = sandbox->pool;

    sandbox_release(sandbox);
    if (evtimer_pending(pool->backoff, NULL))
        return;
    log_warn(NULL, "a warm worker was lost: %s", why->message);
    pool->backoff_ms = MIN(MAX(2 * pool->backoff_ms, FIRST_BACKOFF_MS), MAX_BACKOFF_MS);
    timer_start(pool->backoff, pool->backoff_ms);
}

static bool same_spec(const struct sandbox_spec *a, const struct sandbox_spec *b)
{
    return a->memory_mb == b->memory_mb && a->max_processes == b->max_processes &&
           a->workspace_mb == b->workspace_mb && a->runtime == b->runtime;
}

/* Takes the spec's spare if it has been started, and sees that there is one for the next run. */
static struct sandbox *take_recent(struct sandbox_pool *pool, const struct sandbox_spec *spec)
{
    struct sandbox *spare = TAILQ_FIRST(&pool->recent);
    int others = 0;

    for (; spare && !same_spec(&spare->spec, spec); spare = TAILQ_NEXT(spare, link))
        others++;
    if (pool->spares_wanted == 0 ||
        (spare && spare->state != SANDBOX_STARTING && spare->state != SANDBOX_WARM))
        return NULL;
    if (spare)
        pool_unlist(spare);
    else if (others == MAX_RECENT)
        sandbox_release(TAILQ_FIRST(&pool->recent));
    enlist(&pool->recent, sandbox_new(pool, spec));
    return spare;
}

/* Takes a warm spare, or else the one that has been starting for longest. */
static struct sandbox *take_spare(struct sandbox_pool *pool, const struct sandbox_spec *spec)
{
    struct sandbox *best = NULL;

    if (!same_spec(spec, &pool->usual))
        return NULL;
    /* A pool that is not full is in demand, and is refilled at once. */
    if (pool->spare_count == pool->spares_wanted && pool->starting == 0)
        timer_start(pool->refill, REFILL_DELAY_MS);
    else
        evtimer_del(pool->refill);
    for (struct sandbox *spare = TAILQ_FIRST(&pool->spares); spare;
         spare = TAILQ_NEXT(spare, link)) {
        if (spare->state == SANDBOX_WARM) {
            pool->backoff_ms = 0;
            best = spare;
            break;
        }
        if (spare->state == SANDBOX_STARTING && !best)
            best = spare;
    }
    if (best)
        pool_unlist(best);
    return best;
}

struct sandbox *sandbox_acquire(struct sandbox_pool *pool, const struct sandbox_spec *spec,
                                const struct sandbox_handlers *handlers, void *arg)
{
    struct sandbox *sandbox = spec->runtime ? take_recent(pool, spec) : take_spare(pool, spec);

    if (!sandbox) {
        sandbox = sandbox_new(pool, spec);
        enlist(&pool->queued, sandbox);
    }
    sandbox_adopt(sandbox, handlers, arg);
    schedule(pool);
    return sandbox;
}

struct sandbox_pool *sandbox_pool_new(struct event_base *base, struct json config,
                                      const struct sandbox_spec *usual, const char *instance,
                                      struct error *err)
{
    int chosen = 0;
    int64_t spares = DEFAULT_SPARES;

    if (field_choice(config, "sandbox", "backend", backend_names, &chosen, err) < 0 ||
        field_int(config, "sandbox", "warm_workers", 0, MAX_SPARES, &spares, err) < 0)
        return NULL;
    void *state = backends[chosen]->open(base, config, instance, err);
    if (!state)
        return NULL;

    struct sandbox_pool *pool = xalloc(sizeof(*pool));
    long processors = sysconf(_SC_NPROCESSORS_ONLN);
    pool->base = base;
    pool->backend = backends[chosen];
    pool->backend_name = backend_names[chosen];
    pool->backend_state = state;
    pool->usual = *usual;
    pool->processors = MAX(processors, 1);
    pool->spares_wanted = spares;
    TAILQ_INIT(&pool->queued);
    TAILQ_INIT(&pool->spares);
    TAILQ_INIT(&pool->recent);
    pool->schedule = evtimer_new(base, on_schedule, pool);
    pool->refill = evtimer_new(base, on_schedule, pool);
    pool->backoff = evtimer_new(base, on_schedule, pool);
    return pool;
}

void sandbox_pool_free(struct sandbox_pool *pool)
{
    if (!pool)
        return;
    while (!TAILQ_EMPTY(&pool->spares))
        sandbox_release(TAILQ_FIRST(&pool->spares));
    while (!TAILQ_EMPTY(&pool->recent))
        sandbox_release(TAILQ_FIRST(&pool->recent));
    pool->backend->close(pool->backend_state);
    event_free(pool->schedule);
    event_free(pool->refill);
    event_free(pool->backoff);
    bundles_free(&pool->bundles);
    buf_free(&pool->info);
    free(pool);
}

struct check {
    struct buf *info;
    struct error why;
};

static void check_ready(void *arg, struct json info)
{
    struct check *check = arg;

    buf_add(check->info, info.text, info.len);
}

static void check_frame(void *arg, struct json header, const char *body, size_t body_len)
{
    struct check *check = arg;

    error_set(&check->why, ERR_UNAVAILABLE, "worker_protocol", "the worker spoke out of turn");
}

static void check_closed(void *arg, const struct error *why)
{
    struct check *check = arg;

    check->why = *why;
}

int sandbox_pool_check(struct sandbox_pool *pool, struct error *err)
{
    static const struct sandbox_handlers handlers = {check_ready, check_frame, check_closed};
    struct check check = {.info = &pool->info};
    int64_t spares_wanted = pool->spares_wanted;

    /* One failure is enough to report, so spares wait for the outcome. */
    pool->spares_wanted = 0;
    buf_truncate(&pool->info, 0);
    struct sandbox *sandbox = sandbox_acquire(pool, &pool->usual, &handlers, &check);
    while (pool->info.len == 0 && !check.why.code) {
        if (event_base_loop(pool->base, EVLOOP_ONCE) != 0)
            error_set(&check.why, ERR_INTERNAL, "system_error", "the event loop failed");
    }
    pool->spares_wanted = spares_wanted;
    if (check.why.code || spares_wanted == 0) {
        sandbox_release(sandbox);
    } else {
        /* It has run no code, so it is as good as any spare. */
        sandbox_adopt(sandbox, NULL, NULL);
        sandbox->state = SANDBOX_WARM;
        enlist(&pool->spares, sandbox);
        schedule(pool);
    }
    if (!check.why.code)
        return 0;
    *err = check.why;
    return -1;
}

bool sandbox_pool_healthy(const struct sandbox_pool *pool)
{
    const struct sandbox *spare;

    TAILQ_FOREACH (spare, &pool->spares, link)
        if (spare->state == SANDBOX_WARM)
            return true;
    return pool->backoff_ms <= FIRST_BACKOFF_MS;
}

struct json sandbox_pool_info(const struct sandbox_pool *pool)
{
    return json_of(&pool->info);
}
