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
#define DEFAULT_EXTRA_SPARES 8
#define DEFAULT_EXTRA_FORKED_SPARES 32
#define DEFAULT_WARM_SECONDS 600
#define MAX_WARM_SECONDS 86400
/* Preloaded modules count against a sandbox's limit, whether or not its code imports them. */
#define PRELOAD_MEMORY_MB 256
/* Starting is bound by the processors, so more at once would only make each start later. */
#define STARTS_PER_PROCESSOR 2
#define FIRST_BACKOFF_MS 100
#define MAX_BACKOFF_MS 30000

static const char *const backend_names[] = {"bubblewrap", "docker", "kubernetes", NULL};
static const struct backend *const backends[] = {&bubblewrap_backend, &docker_backend,
                                                 &kubernetes_backend};

void pool_enlist(struct sandbox_list *list, struct sandbox *sandbox)
{
    TAILQ_INSERT_TAIL(list, sandbox, link);
    sandbox->list = list;
}

void pool_unlist(struct sandbox *sandbox)
{
    if (!sandbox->list)
        return;
    TAILQ_REMOVE(sandbox->list, sandbox, link);
    sandbox->list = NULL;
    if (sandbox->warm_pool)
        warm_pool_forget(sandbox);
}

void pool_schedule(struct sandbox_pool *pool)
{
    event_active(pool->schedule, EV_TIMEOUT, 0);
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
            if (templates_prepare(pool, &sandbox->spec, sandbox->may_start_template)) {
                pool_enlist(&pool->awaiting, sandbox);
                continue;
            }
        } else if (!(sandbox = warm_pools_next_spare(pool))) {
            return;
        }
        templates_start_sandbox(sandbox);
    }
}

void pool_template_changed(struct sandbox_pool *pool)
{
    /* They have waited longest, so they go first. */
    for (struct sandbox *sandbox; (sandbox = TAILQ_LAST(&pool->awaiting, sandbox_list));) {
        pool_unlist(sandbox);
        TAILQ_INSERT_HEAD(&pool->queued, sandbox, link);
        sandbox->list = &pool->queued;
    }
    pool_schedule(pool);
}

void pool_spare_closed(struct sandbox *sandbox, const struct error *why)
{
    struct sandbox_pool *pool = sandbox->pool;
    bool is_replaced = warm_pools_lose(sandbox);

    if (evtimer_pending(pool->backoff, NULL))
        return;
    log_warn(NULL, "a warm worker was lost: %s", why->message);
    if (!is_replaced)
        return;
    pool->backoff_ms = MIN(MAX(2 * pool->backoff_ms, FIRST_BACKOFF_MS), MAX_BACKOFF_MS);
    timer_start(pool->backoff, pool->backoff_ms);
}

static struct sandbox *enqueue(struct sandbox_pool *pool, const struct sandbox_spec *spec,
                               bool may_start_template)
{
    struct sandbox *sandbox = sandbox_new(pool, spec);

    sandbox->may_start_template = may_start_template;
    pool_enlist(&pool->queued, sandbox);
    return sandbox;
}

struct sandbox *sandbox_acquire(struct sandbox_pool *pool, const struct sandbox_spec *spec,
                                const struct sandbox_handlers *handlers, void *arg)
{
    struct sandbox_spec granted = *spec;
    bool is_repeated;

    if (!pool->backend->fork)
        granted.project[0] = '\0';
    if (spec->memory_mb < PRELOAD_MEMORY_MB)
        granted.preload = (struct json){0};
    struct sandbox *sandbox = warm_pools_take(pool, &granted, &is_repeated);
    if (!sandbox)
        sandbox = enqueue(pool, &granted, is_repeated);
    sandbox_adopt(sandbox, handlers, arg);
    pool_schedule(pool);
    return sandbox;
}

struct sandbox_pool *sandbox_pool_new(struct event_base *base, struct json config,
                                      const struct sandbox_spec *usual, const char *instance,
                                      struct error *err)
{
    int chosen = 0;
    int64_t spares = DEFAULT_SPARES, warm_seconds = DEFAULT_WARM_SECONDS;

    if (field_choice(config, "sandbox", "backend", backend_names, &chosen, err) < 0)
        return NULL;
    int64_t extra = backends[chosen]->fork ? DEFAULT_EXTRA_FORKED_SPARES : DEFAULT_EXTRA_SPARES;
    if (field_int(config, "sandbox", "warm_workers", 0, MAX_SPARES, &spares, err) < 0 ||
        field_int(config, "sandbox", "extra_warm_workers", 0, MAX_SPARES, &extra, err) < 0 ||
        field_int(config, "sandbox", "warm_seconds", 1, MAX_WARM_SECONDS, &warm_seconds, err) < 0)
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
    pool->warm_ms = warm_seconds * 1000;
    pool->warm.usual_spares = spares;
    pool->warm.extra_spares = extra;
    TAILQ_INIT(&pool->queued);
    TAILQ_INIT(&pool->awaiting);
    TAILQ_INIT(&pool->templates.all);
    pool->schedule = evtimer_new(base, on_schedule, pool);
    pool->backoff = evtimer_new(base, on_schedule, pool);
    warm_pools_init(pool, usual);
    return pool;
}

void sandbox_pool_free(struct sandbox_pool *pool)
{
    if (!pool)
        return;
    warm_pools_free(pool);
    templates_free(pool);
    pool->backend->close(pool->backend_state);
    event_free(pool->schedule);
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

/* Returns a sandbox that has said hello, has no owner and is on no list. */
static struct sandbox *start_and_wait(struct sandbox_pool *pool, const struct sandbox_spec *spec,
                                      struct buf *info, struct error *err)
{
    static const struct sandbox_handlers handlers = {check_ready, check_frame, check_closed};
    struct check check = {.info = info};
    struct sandbox *sandbox = enqueue(pool, spec, true);

    sandbox_adopt(sandbox, &handlers, &check);
    pool_schedule(pool);
    while (info->len == 0 && !check.why.code) {
        if (event_base_loop(pool->base, EVLOOP_ONCE) != 0)
            error_set(&check.why, ERR_INTERNAL, "system_error", "the event loop failed");
    }
    if (!check.why.code) {
        sandbox_adopt(sandbox, NULL, NULL);
        return sandbox;
    }
    sandbox_release(sandbox);
    *err = check.why;
    return NULL;
}

int sandbox_pool_check(struct sandbox_pool *pool, struct error *err)
{
    struct sandbox *sandbox = start_and_wait(pool, &pool->usual, &pool->info, err);

    if (!sandbox)
        return -1;
    if (pool->warm.usual_spares == 0) {
        sandbox_release(sandbox);
        return 0;
    }
    /* It has run no code, so it is as good as any spare. */
    sandbox->state = SANDBOX_WARM;
    warm_pools_open(pool, sandbox);
    pool_schedule(pool);
    return 0;
}

int sandbox_pool_check_forking(struct sandbox_pool *pool, const struct sandbox_spec *spec,
                               struct error *err)
{
    scoped_buf struct buf info = {0};

    if (!pool->backend->fork)
        return error_set(err, ERR_INVALID, "not_forked", "only bubblewrap's can be forked");
    if (pool->warm.usual_spares == 0)
        return error_set(err, ERR_INVALID, "not_forked", "warm_workers is 0");
    struct sandbox *sandbox = start_and_wait(pool, spec, &info, err);
    if (!sandbox)
        return -1;
    sandbox_release(sandbox);
    if (json_true(json_get(json_of(&info), "forked")))
        return 0;
    return error_set(err, ERR_UNAVAILABLE, "not_forked", "%s", pool->templates.failure.message);
}

bool sandbox_pool_healthy(const struct sandbox_pool *pool)
{
    return warm_pools_have_usual(pool) || pool->backoff_ms <= FIRST_BACKOFF_MS;
}

struct json sandbox_pool_info(const struct sandbox_pool *pool)
{
    return json_of(&pool->info);
}
