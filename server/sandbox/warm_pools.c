/*
 * Sandboxes that are started before anyone asks. There is a warm pool for each spec in recent use,
 * and one that lasts for the usual spec, whose spares belong to no project. A pool grows by one
 * whenever a run finds it empty, and gives up spares that lie unused.
 */
#include "base/io/timer.h"
#include "base/mem.h"
#include "server/sandbox/internal.h"

#include <string.h>
#include <sys/param.h>

#define MAX_POOLS 32
/* What a pool besides the usual one keeps at least. */
#define FEWEST_SPARES 2
#define TRIMS_PER_LIFETIME 10
/* A start would compete with the runs that took the spares, and many runs are over by then. */
#define REFILL_DELAY_MS 50

struct warm_pool {
    TAILQ_ENTRY(warm_pool) link;
    struct sandbox_spec spec;
    struct sandbox_list spares; /* Starting or warm, oldest first. */
    int64_t count;
    int64_t wanted;
    int64_t unused; /* The lowest count since the last trim. */
    int64_t used_at_ms;
    struct event *refill; /* While this is pending, the pool is kept only half full. */
};

static bool same_sandbox(const struct sandbox_spec *a, const struct sandbox_spec *b)
{
    return a->memory_mb == b->memory_mb && a->max_processes == b->max_processes &&
           a->workspace_mb == b->workspace_mb && a->runtime == b->runtime;
}

static struct warm_pool *find(const struct warm_pools *pools, const struct sandbox_spec *spec)
{
    struct warm_pool *warm;

    TAILQ_FOREACH (warm, &pools->all, link)
        if (same_sandbox(&warm->spec, spec) && templates_would_share(&warm->spec, spec))
            return warm;
    return NULL;
}

static void on_refill(evutil_socket_t fd, short what, void *pool)
{
    pool_schedule(pool);
}

static struct warm_pool *add(struct sandbox_pool *pool, const struct sandbox_spec *spec)
{
    struct warm_pool *warm = xnew(struct warm_pool, .spec = *spec);

    TAILQ_INIT(&warm->spares);
    warm->refill = evtimer_new(pool->base, on_refill, pool);
    TAILQ_INSERT_TAIL(&pool->warm.all, warm, link);
    pool->warm.count++;
    return warm;
}

static void set_wanted(struct warm_pools *pools, struct warm_pool *warm, int64_t wanted)
{
    pools->wanted += wanted - warm->wanted;
    warm->wanted = wanted;
    while (warm->count > wanted)
        sandbox_release(TAILQ_FIRST(&warm->spares));
}

static void drop(struct warm_pools *pools, struct warm_pool *warm)
{
    set_wanted(pools, warm, 0);
    TAILQ_REMOVE(&pools->all, warm, link);
    pools->count--;
    event_free(warm->refill);
    free(warm);
}

static int64_t fewest(const struct warm_pools *pools, const struct warm_pool *warm)
{
    return warm == pools->usual ? pools->usual_spares : MIN(pools->usual_spares, FEWEST_SPARES);
}

/* Makes room for one more spare, if need be at the cost of a pool that has at least two more. */
static void grow(struct warm_pools *pools, struct warm_pool *warm)
{
    struct warm_pool *largest = NULL, *other;

    if (pools->wanted >= pools->usual_spares + pools->extra_spares) {
        TAILQ_FOREACH (other, &pools->all, link)
            if (other->wanted > (largest ? largest->wanted : warm->wanted + 1) &&
                (other != pools->usual || other->wanted > pools->usual_spares))
                largest = other;
        if (!largest)
            return;
        set_wanted(pools, largest, largest->wanted - 1);
    }
    set_wanted(pools, warm, warm->wanted + 1);
}

static void watch_for_idleness(struct sandbox_pool *pool)
{
    const struct warm_pools *pools = &pool->warm;

    if ((pools->count > 1 || pools->wanted > pools->usual_spares) &&
        !evtimer_pending(pools->trim, NULL))
        timer_start(pools->trim, pool->warm_ms / TRIMS_PER_LIFETIME);
}

static void on_trim(evutil_socket_t fd, short what, void *arg)
{
    struct sandbox_pool *pool = arg;
    struct warm_pools *pools = &pool->warm;

    for (struct warm_pool *warm = TAILQ_FIRST(&pools->all), *next; warm; warm = next) {
        int64_t surplus = MIN(warm->unused, warm->wanted - fewest(pools, warm));
        next = TAILQ_NEXT(warm, link);
        if (surplus > 0)
            set_wanted(pools, warm, warm->wanted - (surplus + 3) / 4);
        warm->unused = warm->count;
        if (warm != pools->usual && clock_monotonic_ms() - warm->used_at_ms >= pool->warm_ms)
            drop(pools, warm);
    }
    watch_for_idleness(pool);
}

void sandbox_pool_shrink(struct sandbox_pool *pool)
{
    struct warm_pool *warm;

    TAILQ_FOREACH (warm, &pool->warm.all, link)
        set_wanted(&pool->warm, warm, MIN(warm->wanted, fewest(&pool->warm, warm)));
}

void warm_pools_init(struct sandbox_pool *pool, const struct sandbox_spec *usual)
{
    TAILQ_INIT(&pool->warm.all);
    pool->warm.trim = evtimer_new(pool->base, on_trim, pool);
    pool->warm.usual = add(pool, usual);
}

void warm_pools_open(struct sandbox_pool *pool, struct sandbox *first)
{
    struct warm_pools *pools = &pool->warm;

    set_wanted(pools, pools->usual, pools->usual_spares);
    warm_pool_add(pools->usual, first);
}

void warm_pools_free(struct sandbox_pool *pool)
{
    for (struct warm_pool *warm = TAILQ_FIRST(&pool->warm.all), *next; warm; warm = next) {
        next = TAILQ_NEXT(warm, link);
        drop(&pool->warm, warm);
    }
    event_free(pool->warm.trim);
}

void warm_pool_add(struct warm_pool *warm, struct sandbox *spare)
{
    pool_enlist(&warm->spares, spare);
    spare->warm_pool = warm;
    warm->count++;
}

void warm_pool_forget(struct sandbox *spare)
{
    struct warm_pool *warm = spare->warm_pool;

    spare->warm_pool = NULL;
    warm->count--;
    warm->unused = MIN(warm->unused, warm->count);
}

/* A warm spare, or else the one that has been starting for longest. */
static struct sandbox *best_spare(const struct warm_pool *warm)
{
    struct sandbox *best = NULL, *spare;

    TAILQ_FOREACH (spare, &warm->spares, link) {
        if (spare->state == SANDBOX_WARM)
            return spare;
        if (spare->state == SANDBOX_STARTING && !best)
            best = spare;
    }
    return best;
}

/* Notes the demand, and returns the spec's pool. */
static struct warm_pool *use(struct sandbox_pool *pool, const struct sandbox_spec *spec,
                             bool *is_repeated)
{
    struct warm_pools *pools = &pool->warm;
    struct warm_pool *warm = find(pools, spec), *oldest = TAILQ_FIRST(&pools->all);

    *is_repeated = warm != NULL;
    if (!warm && pools->count == MAX_POOLS)
        drop(pools, oldest == pools->usual ? TAILQ_NEXT(oldest, link) : oldest);
    if (!warm)
        warm = add(pool, spec);
    TAILQ_REMOVE(&pools->all, warm, link);
    TAILQ_INSERT_TAIL(&pools->all, warm, link);
    warm->used_at_ms = clock_monotonic_ms();
    return warm;
}

struct sandbox *warm_pools_take(struct sandbox_pool *pool, const struct sandbox_spec *spec,
                                bool *is_repeated)
{
    struct warm_pools *pools = &pool->warm;

    *is_repeated = false;
    if (pools->usual->wanted == 0)
        return NULL;
    struct warm_pool *own = use(pool, spec, is_repeated);
    struct sandbox *spare = best_spare(own);
    /* A fresh interpreter suits any project, but costs more to replace than a forked one. */
    if (!spare && same_sandbox(spec, &pools->usual->spec) && !templates_can_fork(pool, spec))
        spare = !*is_repeated || warm_pools_have_usual(pool) ? best_spare(pools->usual) : NULL;
    bool is_warm = spare && spare->state == SANDBOX_WARM;

    /* One run is no demand, unless its start is a slow one. */
    if (own->wanted < fewest(pools, own) && (*is_repeated || spec->runtime)) {
        for (int64_t lacking = fewest(pools, own) - own->wanted; lacking > 0; lacking--)
            grow(pools, own);
    } else if (*is_repeated && !spare) {
        grow(pools, own);
    }
    if (is_warm && spare->warm_pool == pools->usual)
        pool->backoff_ms = 0;
    if (is_warm && !evtimer_pending(spare->warm_pool->refill, NULL))
        timer_start(spare->warm_pool->refill, REFILL_DELAY_MS);
    if (spare)
        pool_unlist(spare);
    watch_for_idleness(pool);
    return spare;
}

struct sandbox *warm_pools_next_spare(struct sandbox_pool *pool)
{
    struct warm_pool *warm, *emptiest = NULL;

    TAILQ_FOREACH (warm, &pool->warm.all, link) {
        bool can_wait = 2 * warm->count >= warm->wanted && evtimer_pending(warm->refill, NULL);
        if (warm->count < warm->wanted && !can_wait &&
            (!emptiest || warm->count < emptiest->count) &&
            !(warm == pool->warm.usual && evtimer_pending(pool->backoff, NULL)) &&
            !templates_prepare(pool, &warm->spec, true))
            emptiest = warm;
    }
    if (!emptiest)
        return NULL;
    struct sandbox *spare = sandbox_new(pool, &emptiest->spec);
    spare->preloads = true;
    warm_pool_add(emptiest, spare);
    return spare;
}

bool warm_pools_lose(struct sandbox *spare)
{
    struct warm_pools *pools = &spare->pool->warm;
    struct warm_pool *warm = spare->warm_pool;

    sandbox_release(spare);
    /* Only the next run brings it back, so a spec that cannot start is not tried for ever. */
    if (warm != pools->usual)
        set_wanted(pools, warm, warm->wanted - 1);
    return warm == pools->usual;
}

bool warm_pools_have_usual(const struct sandbox_pool *pool)
{
    const struct sandbox *spare = best_spare(pool->warm.usual);

    return spare && spare->state == SANDBOX_WARM;
}
