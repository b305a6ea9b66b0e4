#include "server/runner/runner.h"

#include "base/json/write.h"
#include "base/mem.h"
#include "server/archive/retention.h"
#include "server/egress/egress.h"
#include "server/model/model.h"
#include "server/notify/spans.h"
#include "server/notify/webhooks.h"
#include "server/runner/scheduler.h"
#include "server/tools/tools.h"
#include "storage/signing_key.h"
#include "storage/store.h"

#include <string.h>

/* The watches of one run are a list whose first is in the engine's map. */
struct engine_watch {
    struct engine *engine;
    char *run;
    void (*changed)(void *arg, bool settled);
    void *arg;
    struct engine_watch *next, *previous;
};

struct engine {
    struct engine_parts parts;
    struct projects *projects;
    struct seal_key *key;
    struct scheduler *scheduler;
    struct retention *retention;
    bool leaving; /* It is draining or stopping. */
    struct map watches;
};

struct engine_watch *engine_watch(struct engine *engine, const char *run,
                                  void (*changed)(void *arg, bool settled), void *arg)
{
    struct engine_watch *watch = xalloc(sizeof(*watch));

    *watch =
        (struct engine_watch){engine, xstrdup(run), changed, arg, map_get(&engine->watches, run)};
    if (watch->next)
        watch->next->previous = watch;
    map_put(&engine->watches, run, watch);
    return watch;
}

void engine_unwatch(struct engine_watch *watch)
{
    if (!watch)
        return;
    if (watch->next)
        watch->next->previous = watch->previous;
    if (watch->previous)
        watch->previous->next = watch->next;
    else if (watch->next)
        map_put(&watch->engine->watches, watch->run, watch->next);
    else
        map_remove(&watch->engine->watches, watch->run);
    free(watch->run);
    free(watch);
}

static void tell_watches(void *arg, const char *run, bool settled)
{
    struct engine *engine = arg;

    for (struct engine_watch *watch = map_get(&engine->watches, run), *next; watch; watch = next) {
        next = watch->next;
        watch->changed(watch->arg, settled);
    }
}

static void on_tools_grown(void *arg)
{
    struct engine *engine = arg;
    const struct tools *tools = engine->parts.tools;

    projects_offer_tools(engine->projects,
                         &(struct toolset){tools_describe(tools), tools_servers(tools)});
}

struct engine *engine_new(const struct engine_parts *parts, struct error *err)
{
    struct engine *engine = xalloc(sizeof(*engine));

    engine->parts = *parts;
    const struct catalog whole = {
        .ceiling = parts->ceiling,
        .models = models_describe(parts->models),
        .first_tools = &(struct toolset){tools_describe(parts->tools), tools_servers(parts->tools)},
        .secrets = egress_secrets(parts->egress),
        .sandbox = sandbox_pool_info(parts->sandboxes),
        .runtimes = parts->runtimes,
        .corpora = parts->corpora,
        .webhooks = webhooks_list(parts->webhooks),
    };
    engine->projects = projects_new(parts->projects, &whole, err);
    if (engine->projects)
        engine->key = signing_key_open(store_directory(parts->store), err);
    if (engine->key)
        engine->scheduler =
            scheduler_new(&engine->parts, engine->projects, engine->key, tell_watches, engine, err);
    if (engine->scheduler) {
        engine->retention = retention_new(&engine->parts, engine->scheduler);
        tools_watch(parts->tools, on_tools_grown, engine);
        return engine;
    }
    engine_free(engine);
    return NULL;
}

const struct projects *engine_projects(const struct engine *engine)
{
    return engine->projects;
}

const struct catalog *engine_catalog(const struct engine *engine, const char *project)
{
    return projects_catalog(engine->projects, project);
}

void engine_stop(struct engine *engine, void (*stopped)(void *arg), void *arg)
{
    engine->leaving = true;
    scheduler_stop(engine->scheduler, stopped, arg);
}

int engine_drain(struct engine *engine)
{
    engine->leaving = true;
    return scheduler_drain(engine->scheduler);
}

int engine_ready(const struct engine *engine, struct error *err)
{
    const char *cause = NULL;

    if (engine->leaving)
        return error_set(err, ERR_UNAVAILABLE, "shutting_down", "the server is shutting down");
    if (!engine->parts.max_active_runs)
        cause = "the server is paused";
    else if (!store_writable(engine->parts.store))
        cause = "the database cannot be written";
    else if (!sandbox_pool_healthy(engine->parts.sandboxes))
        cause = "sandboxes are failing to start";
    return cause ? error_set(err, ERR_UNAVAILABLE, "not_ready", "%s", cause) : 0;
}

struct retention *engine_retention(const struct engine *engine)
{
    return engine->retention;
}

void engine_free(struct engine *engine)
{
    if (!engine)
        return;
    tools_watch(engine->parts.tools, NULL, NULL);
    if (engine->scheduler)
        scheduler_stop(engine->scheduler, NULL, NULL);
    retention_free(engine->retention);
    scheduler_free(engine->scheduler);
    seal_key_free(engine->key);
    projects_free(engine->projects);
    map_free(&engine->watches);
    free(engine);
}

const struct seal_key *engine_key(const struct engine *engine)
{
    return engine->key;
}

static struct errand *errand_new(const struct engine_request *request, engine_done *done, void *arg)
{
    struct errand *errand = xalloc(sizeof(*errand));

    *errand = (struct errand){.author = xstrdup(request->author), .done = done, .arg = arg};
    json_minify(&errand->body, request->body);
    return errand;
}

/* A retried request is the same one even if its members come in another order. */
static void claim_key(struct errand *errand, const char *route,
                      const struct engine_request *request)
{
    scoped_free char *prefix = xprintf("%s %s\n", route, request->run ? request->run : "");
    scoped_buf struct buf canonical = {0};
    struct error err;
    const struct buf *body =
        json_canonical(&canonical, request->body, &err) < 0 ? &errand->body : &canonical;

    errand->claim.key = xstrdup(request->idempotency_key);
    sha256_hex2(prefix, strlen(prefix), buf_str(body), body->len, errand->claim.request);
}

static void make_run(struct engine *engine, const char *route, origin_function *make,
                     const struct engine_request *request, engine_done *done, void *arg)
{
    struct errand *errand = errand_new(request, done, arg);

    errand->make = make;
    errand->project = request->project;
    if (traceparent_valid(request->traceparent))
        errand->traceparent = xstrdup(request->traceparent);
    if (request->idempotency_key)
        claim_key(errand, route, request);
    scheduler_submit(engine->scheduler, request->run, errand);
}

void engine_create(struct engine *engine, const struct engine_request *request, engine_done *done,
                   void *arg)
{
    make_run(engine, "create", origin_create, request, done, arg);
}

void engine_replay(struct engine *engine, const struct engine_request *request, engine_done *done,
                   void *arg)
{
    make_run(engine, "replay", origin_replay, request, done, arg);
}

void engine_fork(struct engine *engine, const struct engine_request *request, engine_done *done,
                 void *arg)
{
    make_run(engine, "fork", origin_fork, request, done, arg);
}

void engine_follow_up(struct engine *engine, const struct engine_request *request,
                      engine_done *done, void *arg)
{
    make_run(engine, "follow_up", origin_follow_up, request, done, arg);
}

static int apply_decision(struct machine *machine, const struct errand *errand, struct error *err)
{
    return machine_decide(machine, json_of(&errand->body), errand->author, err);
}

void engine_decide(struct engine *engine, const struct engine_request *request, engine_done *done,
                   void *arg)
{
    struct errand *errand = errand_new(request, done, arg);

    errand->apply = apply_decision;
    scheduler_submit(engine->scheduler, request->run, errand);
}

static int apply_cancel(struct machine *machine, const struct errand *errand, struct error *err)
{
    machine_cancel(machine, errand->author);
    return 0;
}

void engine_cancel(struct engine *engine, const struct engine_request *request, engine_done *done,
                   void *arg)
{
    struct errand *errand = errand_new(request, done, arg);

    errand->apply = apply_cancel;
    scheduler_submit(engine->scheduler, request->run, errand);
}
