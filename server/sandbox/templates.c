/*
 * Templates: workers that have loaded everything, run no agent code, and are forked to make
 * sandboxes. Those of one template share an address layout, so each template serves one project
 * and runtime, and not for long.
 */
#include "base/io/timer.h"
#include "base/log.h"
#include "base/mem.h"
#include "server/sandbox/internal.h"

#include <string.h>

#define MAX_TEMPLATES 32
/* Its successor is started after so many forks, or at its first use in the second half of its
 * life. It goes when that is ready, or when its life is over. */
#define FORKS_UNTIL_REPLACED 1000

struct template
{
    TAILQ_ENTRY(template) link;
    struct sandbox_pool *pool;
    struct sandbox_spec spec;
    uint64_t number;
    /* NULL if it has failed. It then stays listed, so that no other is tried in its lifetime. */
    struct sandbox *sandbox;
    struct event *expiry;
    int64_t started_at_ms;
    int64_t forks;
    bool is_ready;
    bool has_worked; /* One of its sandboxes has said hello. */
};

bool templates_would_share(const struct sandbox_spec *a, const struct sandbox_spec *b)
{
    return strcmp(a->project, b->project) == 0 && a->runtime == b->runtime &&
           a->preload.text == b->preload.text;
}

static struct template *newest(const struct sandbox_pool *pool, const struct sandbox_spec *spec,
                               bool must_be_ready)
{
    struct template *template;

    TAILQ_FOREACH (template, &pool->templates.all, link)
        if (templates_would_share(&template->spec, spec) && (template->is_ready || !must_be_ready))
            return template;
    return NULL;
}

static void drop(struct template *template)
{
    struct sandbox_pool *pool = template->pool;

    TAILQ_REMOVE(&pool->templates.all, template, link);
    pool->templates.count--;
    sandbox_release(template->sandbox);
    event_free(template->expiry);
    free(template);
    pool_template_changed(pool);
}

static void fail(struct template *template, const struct error *why)
{
    struct sandbox_pool *pool = template->pool;

    if (template->has_worked) {
        log_warn(NULL, "a template was lost: %s", why->message);
        drop(template);
        return;
    }
    log_warn(NULL, "sandboxes start a fresh interpreter, because none can be forked: %s",
             why->message);
    pool->templates.failure = *why;
    sandbox_release(template->sandbox);
    template->sandbox = NULL;
    template->is_ready = false;
    pool_template_changed(pool);
}

static void on_ready(void *arg, struct json info)
{
    struct template *template = arg;
    struct template *predecessor = newest(template->pool, &template->spec, true);

    template->is_ready = true;
    if (predecessor)
        drop(predecessor);
    pool_template_changed(template->pool);
}

static void on_frame(void *arg, struct json header, const char *body, size_t body_len)
{
    struct error why;

    error_set(&why, ERR_INVALID, "worker_protocol", "the template sent a frame out of turn");
    fail(arg, &why);
}

static void on_closed(void *arg, const struct error *why)
{
    fail(arg, why);
}

static void on_expiry(evutil_socket_t fd, short what, void *arg)
{
    struct template *template = arg;

    /* Runs wait for one that is starting, and would then wait for the next. */
    if (template->sandbox && !template->is_ready)
        timer_start(template->expiry, template->pool->warm_ms);
    else
        drop(template);
}

static struct template *start(struct sandbox_pool *pool, const struct sandbox_spec *spec)
{
    static const struct sandbox_handlers handlers = {on_ready, on_frame, on_closed};
    struct template *template =
        xnew(struct template, .pool = pool, .spec = *spec, .number = ++pool->templates.started,
             .sandbox = sandbox_new(pool, spec), .started_at_ms = clock_monotonic_ms());

    TAILQ_INSERT_HEAD(&pool->templates.all, template, link);
    pool->templates.count++;
    template->expiry = evtimer_new(pool->base, on_expiry, template);
    timer_start(template->expiry, pool->warm_ms);
    template->sandbox->is_template = template->sandbox->preloads = true;
    sandbox_adopt(template->sandbox, &handlers, template);
    sandbox_start(template->sandbox, NULL);
    return template;
}

static bool is_worn(const struct template *template)
{
    return template->is_ready &&
           (template->forks >= FORKS_UNTIL_REPLACED ||
            clock_monotonic_ms() - template->started_at_ms >= template->pool->warm_ms / 2);
}

bool templates_prepare(struct sandbox_pool *pool, const struct sandbox_spec *spec, bool may_start)
{
    const struct template *template = newest(pool, spec, false);

    if (*spec->project && (template ? is_worn(template) : may_start) &&
        pool->templates.count < MAX_TEMPLATES)
        template = start(pool, spec);
    return template && template->sandbox && !templates_can_fork(pool, spec);
}

bool templates_can_fork(const struct sandbox_pool *pool, const struct sandbox_spec *spec)
{
    return newest(pool, spec, true) != NULL;
}

void templates_start_sandbox(struct sandbox *sandbox)
{
    struct template *template = newest(sandbox->pool, &sandbox->spec, true);

    /* One that has ended and is being examined has no stream to take the request. */
    if (!template || template->sandbox->state != SANDBOX_ACTIVE) {
        sandbox_start(sandbox, NULL);
        return;
    }
    template->forks++;
    sandbox->template_number = template->number;
    sandbox_start(sandbox, template->sandbox);
}

void templates_fork_ended(const struct sandbox *sandbox, const struct error *why)
{
    struct template *template;

    TAILQ_FOREACH (template, &sandbox->pool->templates.all, link) {
        if (template->number != sandbox->template_number || !template->sandbox)
            continue;
        if (!why)
            template->has_worked = true;
        else if (why->kind != ERR_EXHAUSTED) /* Fresh interpreters would deepen a shortage. */
            fail(template, why);
        return;
    }
}

void templates_free(struct sandbox_pool *pool)
{
    for (struct template *it = TAILQ_FIRST(&pool->templates.all), *next; it; it = next) {
        next = TAILQ_NEXT(it, link);
        drop(it);
    }
}
