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

/* The watches of one run are a list whose first is in the runner's map. */
struct runner_watch {
    struct runner *runner;
    char *run;
    void (*changed)(void *arg, bool settled);
    void *arg;
    struct runner_watch *next, *previous;
};

struct runner {
    struct runner_parts parts;
    struct projects *projects;
    struct seal_key *key;
    struct scheduler *scheduler;
    struct retention *retention;
    bool leaving; /* It is draining or stopping. */
    struct map watches;
};

struct runner_watch *runner_watch(struct runner *runner, const char *run,
                                  void (*changed)(void *arg, bool settled), void *arg)
{
    struct runner_watch *watch = xalloc(sizeof(*watch));

    *watch =
        (struct runner_watch){runner, xstrdup(run), changed, arg, map_get(&runner->watches, run)};
    if (watch->next)
        watch->next->previous = watch;
    map_put(&runner->watches, run, watch);
    return watch;
}

void runner_unwatch(struct runner_watch *watch)
{
    if (!watch)
        return;
    if (watch->next)
        watch->next->previous = watch->previous;
    if (watch->previous)
        watch->previous->next = watch->next;
    else if (watch->next)
        map_put(&watch->runner->watches, watch->run, watch->next);
    else
        map_remove(&watch->runner->watches, watch->run);
    free(watch->run);
    free(watch);
}

static void tell_watches(void *arg, const char *run, bool settled)
{
    struct runner *runner = arg;

    for (struct runner_watch *watch = map_get(&runner->watches, run), *next; watch; watch = next) {
        next = watch->next;
        watch->changed(watch->arg, settled);
    }
}

static void on_tools_grown(void *arg)
{
    struct runner *runner = arg;
    const struct tools *tools = runner->parts.tools;

    projects_offer_tools(runner->projects,
                         &(struct toolset){tools_describe(tools), tools_servers(tools)});
}

struct runner *runner_new(const struct runner_parts *parts, struct error *err)
{
    struct runner *runner = xalloc(sizeof(*runner));

    runner->parts = *parts;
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
    runner->projects = projects_new(parts->projects, &whole, err);
    if (runner->projects)
        runner->key = signing_key_open(store_directory(parts->store), err);
    if (runner->key)
        runner->scheduler =
            scheduler_new(&runner->parts, runner->projects, runner->key, tell_watches, runner, err);
    if (runner->scheduler) {
        runner->retention = retention_new(&runner->parts, runner->scheduler);
        tools_watch(parts->tools, on_tools_grown, runner);
        return runner;
    }
    runner_free(runner);
    return NULL;
}

const struct projects *runner_projects(const struct runner *runner)
{
    return runner->projects;
}

const struct catalog *runner_catalog(const struct runner *runner, const char *project)
{
    return projects_catalog(runner->projects, project);
}

void runner_stop(struct runner *runner, void (*stopped)(void *arg), void *arg)
{
    runner->leaving = true;
    scheduler_stop(runner->scheduler, stopped, arg);
}

int runner_drain(struct runner *runner)
{
    runner->leaving = true;
    return scheduler_drain(runner->scheduler);
}

int runner_ready(const struct runner *runner, struct error *err)
{
    const char *cause = NULL;

    if (runner->leaving)
        return error_set(err, ERR_UNAVAILABLE, "shutting_down", "the server is shutting down");
    if (!runner->parts.max_active_runs)
        cause = "the server is paused";
    else if (!store_writable(runner->parts.store))
        cause = "the database cannot be written";
    else if (!sandbox_pool_healthy(runner->parts.sandboxes))
        cause = "sandboxes are failing to start";
    return cause ? error_set(err, ERR_UNAVAILABLE, "not_ready", "%s", cause) : 0;
}

struct retention *runner_retention(const struct runner *runner)
{
    return runner->retention;
}

void runner_free(struct runner *runner)
{
    if (!runner)
        return;
    tools_watch(runner->parts.tools, NULL, NULL);
    if (runner->scheduler)
        scheduler_stop(runner->scheduler, NULL, NULL);
    retention_free(runner->retention);
    scheduler_free(runner->scheduler);
    seal_key_free(runner->key);
    projects_free(runner->projects);
    map_free(&runner->watches);
    free(runner);
}

const struct seal_key *runner_key(const struct runner *runner)
{
    return runner->key;
}

static struct run_command *run_command_new(const struct run_request *request, runner_done *done,
                                           void *arg)
{
    struct run_command *run_command = xalloc(sizeof(*run_command));

    *run_command =
        (struct run_command){.author = xstrdup(request->author), .done = done, .arg = arg};
    json_minify(&run_command->body, request->body);
    return run_command;
}

/* A retried request is the same one even if its members come in another order. */
static void claim_key(struct run_command *run_command, const char *route,
                      const struct run_request *request)
{
    scoped_free char *prefix = xprintf("%s %s\n", route, request->run ? request->run : "");
    scoped_buf struct buf canonical = {0};
    struct error err;
    const struct buf *body =
        json_canonical(&canonical, request->body, &err) < 0 ? &run_command->body : &canonical;

    run_command->claim.key = xstrdup(request->idempotency_key);
    sha256_hex2(prefix, strlen(prefix), buf_str(body), body->len, run_command->claim.request);
}

static void make_run(struct runner *runner, const char *route, origin_function *make,
                     const struct run_request *request, runner_done *done, void *arg)
{
    struct run_command *run_command = run_command_new(request, done, arg);

    run_command->make = make;
    run_command->project = request->project;
    if (traceparent_valid(request->traceparent))
        run_command->traceparent = xstrdup(request->traceparent);
    if (request->idempotency_key)
        claim_key(run_command, route, request);
    scheduler_submit(runner->scheduler, request->run, run_command);
}

void runner_create(struct runner *runner, const struct run_request *request, runner_done *done,
                   void *arg)
{
    make_run(runner, "create", origin_create, request, done, arg);
}

void runner_replay(struct runner *runner, const struct run_request *request, runner_done *done,
                   void *arg)
{
    make_run(runner, "replay", origin_replay, request, done, arg);
}

void runner_fork(struct runner *runner, const struct run_request *request, runner_done *done,
                 void *arg)
{
    make_run(runner, "fork", origin_fork, request, done, arg);
}

void runner_follow_up(struct runner *runner, const struct run_request *request, runner_done *done,
                      void *arg)
{
    make_run(runner, "follow_up", origin_follow_up, request, done, arg);
}

static int apply_decision(struct machine *machine, const struct run_command *run_command,
                          struct error *err)
{
    return machine_decide(machine, json_of(&run_command->body), run_command->author,
                          run_command->may_review, err);
}

void runner_decide(struct runner *runner, const struct run_request *request, runner_done *done,
                   void *arg)
{
    struct run_command *run_command = run_command_new(request, done, arg);

    run_command->apply = apply_decision;
    run_command->may_review = request->may_review;
    scheduler_submit(runner->scheduler, request->run, run_command);
}

static int apply_cancel(struct machine *machine, const struct run_command *run_command,
                        struct error *err)
{
    machine_cancel(machine, run_command->author);
    return 0;
}

void runner_cancel(struct runner *runner, const struct run_request *request, runner_done *done,
                   void *arg)
{
    struct run_command *run_command = run_command_new(request, done, arg);

    run_command->apply = apply_cancel;
    scheduler_submit(runner->scheduler, request->run, run_command);
}
