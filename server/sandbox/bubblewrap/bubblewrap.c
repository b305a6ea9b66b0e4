/*
 * The bubblewrap back end. Making and removing cgroups, namespaces and processes can each wait on
 * the kernel for milliseconds, so one thread starts sandboxes and another clears them away. A
 * worker's jail belongs to the first, then to the loop, then to the second.
 */
#include "base/io/offload.h"
#include "base/json/write.h"
#include "base/mem.h"
#include "server/sandbox/backend.h"
#include "server/sandbox/bubblewrap/forking.h"
#include "server/sandbox/bubblewrap/guard.h"
#include "server/sandbox/bubblewrap/jail.h"
#include "server/sandbox/bubblewrap/memory_alarm.h"

#include <event2/bufferevent.h>
#include <event2/event.h>
#include <stdatomic.h>
#include <sys/socket.h>
#include <unistd.h>

struct bubblewrap {
    struct event_base *base;
    struct host host;
    struct guard guard;
    struct offload *launcher; /* Sandboxes die with its one thread. */
    struct offload *reaper;
    struct memory_alarm *alarm;
    uint64_t started;
};

struct worker {
    struct bubblewrap *backend;
    struct sandbox_spec spec;
    uint64_t number;
    const struct worker_handlers *handlers;
    void *arg;
    atomic_bool stopped;
    bool launched;
    struct worker *template; /* That it is forked from, or NULL. */
    int64_t children;        /* A stopped template's jail stays until these are gone. */
    int64_t unsent;          /* Their requests that the launcher has yet to send. */

    struct jail jail;
    struct event *answer; /* Of its template. */
    struct bufferevent *stream;
    struct memory_alarm *alarm;
};

static int reap(void *job, struct error *err)
{
    struct worker *worker = job;

    jail_destroy(&worker->jail);
    return 0;
}

static void destroy(struct worker *worker);

static void on_reaped(void *job, const struct error *err)
{
    struct worker *worker = job, *template = worker->template;

    memory_alarm_leave(worker->alarm);
    free(worker);
    if (template && --template->children == 0 && template->stopped)
        destroy(template);
}

static void destroy(struct worker *worker)
{
    jail_kill(&worker->jail);
    offload_run(worker->backend->reaper, NULL, reap, on_reaped, worker);
}

/* A stopped template answers the requests that were made of it, and then ends. */
static void dismiss(const struct worker *template)
{
    if (template->stopped && template->unsent == 0)
        shutdown(template->jail.stream, SHUT_WR);
}

static void discard(struct worker *worker)
{
    if (worker->answer)
        event_free(worker->answer);
    memory_alarm_unwatch(worker->alarm, &worker->jail);
    if (worker->stream) {
        bufferevent_disable(worker->stream, EV_READ | EV_WRITE);
        bufferevent_free(worker->stream);
    }
    if (worker->children > 0)
        dismiss(worker);
    else
        destroy(worker);
}

static double worker_cpu_seconds(void *handle)
{
    const struct worker *worker = handle;

    if (worker->backend->host.has_cgroups)
        return cgroup_cpu_seconds(&worker->jail.cgroup);
    return process_namespace_cpu_seconds(&worker->jail.init);
}

static void worker_describe_limits(void *handle, struct buf *out, const char *key)
{
    const struct worker *worker = handle;
    const struct host *host = &worker->backend->host;
    const char *processes = host->counts_by_userns ? "rlimit" : "none";
    const char *cpu = host->has_cgroups ? "cgroup" : "proc";

    json_open(out, key, '{');
    json_put_str(out, "memory_mb", host->has_cgroups ? "cgroup" : "rlimit");
    json_put_str(out, "max_processes", host->has_cgroups ? "cgroup" : processes);
    json_put_str(out, "workspace_mb", host->sizes_tmpfs ? "tmpfs" : "none");
    json_put_str(out, "step_cpu_seconds", worker_cpu_seconds(handle) < 0 ? "none" : cpu);
    json_close(out, '}');
}

static int launch(void *job, struct error *err)
{
    struct worker *worker = job;
    const struct bubblewrap *backend = worker->backend;

    if (worker->stopped)
        return 0;
    if (worker->template)
        return jail_fork(&worker->jail, &backend->host, &worker->spec, worker->number,
                         &worker->template->jail, err);
    return jail_create(&worker->jail, &backend->host, &worker->spec, worker->number,
                       backend->guard.process.pid, err);
}

static void attach(struct worker *worker)
{
    worker->stream = bufferevent_socket_new(worker->backend->base, worker->jail.stream, 0);
    worker->handlers->attached(worker->arg, worker->stream);
}

static void on_answer(evutil_socket_t fd, short what, void *arg)
{
    struct worker *worker = arg;
    struct error err;

    if (forking_take_answer(&worker->jail, &err) < 0)
        worker->handlers->ended(worker->arg, &err);
    else
        attach(worker);
}

static void on_launched(void *job, const struct error *err)
{
    struct worker *worker = job;
    struct event_base *base = worker->backend->base;

    worker->launched = true;
    if (worker->template) {
        worker->template->unsent--;
        dismiss(worker->template);
    }
    if (worker->stopped) {
        discard(worker);
        return;
    }
    if (err) {
        worker->handlers->ended(worker->arg, err);
        return;
    }
    memory_alarm_watch(worker->alarm, &worker->jail);
    if (!worker->template) {
        attach(worker);
        return;
    }
    worker->answer = event_new(base, worker->jail.stream, EV_READ, on_answer, worker);
    event_add(worker->answer, NULL);
}

static struct worker *start(struct bubblewrap *backend, enum jail_kind kind,
                            struct worker *template, const struct sandbox_spec *spec,
                            const struct worker_handlers *handlers, void *arg)
{
    struct worker *worker =
        xnew(struct worker, .backend = backend, .spec = *spec, .number = ++backend->started,
             .handlers = handlers, .arg = arg, .template = template);

    worker->jail = NO_JAIL;
    worker->jail.kind = kind;
    if (backend->host.has_cgroups && !backend->host.cgroups.unified && kind != JAIL_TEMPLATE)
        worker->alarm = memory_alarm_join(backend->base, &backend->alarm, &worker->jail);
    offload_run(backend->launcher, NULL, launch, on_launched, worker);
    return worker;
}

static void *worker_start(void *state, const struct sandbox_spec *spec,
                          const struct worker_handlers *handlers, void *arg)
{
    return start(state, JAIL_FRESH, NULL, spec, handlers, arg);
}

static void *template_start(void *state, const struct sandbox_spec *spec,
                            const struct worker_handlers *handlers, void *arg)
{
    return start(state, JAIL_TEMPLATE, NULL, spec, handlers, arg);
}

static void *worker_fork(void *handle, const struct sandbox_spec *spec,
                         const struct worker_handlers *handlers, void *arg)
{
    struct worker *template = handle;

    template->children++;
    template->unsent++;
    return start(template->backend, JAIL_FORKED, template, spec, handlers, arg);
}

/* Standard error is read only now. Its pipe bounds it until then. */
static void read_errors(const struct jail *jail, bool said_hello, struct error *why)
{
    char text[8 * KIB];
    ssize_t len = jail->errors < 0 ? 0 : read(jail->errors, text, sizeof(text));

    backend_explain_death(why, text, len > 0 ? (size_t)len : 0);
    const char *remedy = said_hello ? NULL : host_remedy(why->message);
    if (remedy)
        error_set(why, why->kind, why->code, "%s. %s", why->message, remedy);
}

static void worker_examine(void *handle, bool said_hello)
{
    struct worker *worker = handle;
    struct error why;

    if (worker->template && process_is_ending(&worker->template->jail.init))
        error_set(&why, ERR_UNAVAILABLE, "sandbox_lost", "the jail of its template was killed");
    else if (!worker->backend->host.has_cgroups || !cgroup_ran_out_of_memory(&worker->jail.cgroup))
        read_errors(&worker->jail, said_hello, &why);
    else if (!said_hello || cgroup_reached_memory_limit(&worker->jail.cgroup))
        backend_explain_memory(&why, &worker->spec);
    else
        error_set(&why, ERR_EXHAUSTED, "sandbox_lost", "the server ran out of memory");
    worker->handlers->ended(worker->arg, &why);
}

static void worker_stop(void *handle)
{
    struct worker *worker = handle;

    worker->stopped = true;
    if (worker->launched)
        discard(worker);
}

static void backend_close(void *state)
{
    struct bubblewrap *backend = state;

    /* The launcher's thread ends last, or the kernel would kill the monitors before they had
     * reaped their children. */
    if (backend->launcher)
        offload_drain(backend->launcher);
    offload_free(backend->reaper);
    offload_free(backend->launcher);
    guard_stop(&backend->guard);
    host_free(&backend->host);
    free(backend);
}

static void *backend_open(struct event_base *base, struct json config, const char *instance,
                          struct error *err)
{
    struct bubblewrap *backend = xnew(struct bubblewrap, .base = base);

    backend->guard = NO_GUARD;
    if (host_inspect(&backend->host, config, instance, err) == 0 &&
        guard_start(&backend->guard, err) == 0)
        backend->launcher = offload_new(base, 1, err);
    if (backend->launcher)
        backend->reaper = offload_new(base, 1, err);
    if (backend->reaper)
        return backend;
    backend_close(backend);
    return NULL;
}

const struct backend bubblewrap_backend = {
    .open = backend_open,
    .close = backend_close,
    .start = worker_start,
    .start_template = template_start,
    .fork = worker_fork,
    .describe_limits = worker_describe_limits,
    .cpu_seconds = worker_cpu_seconds,
    .examine = worker_examine,
    .stop = worker_stop,
};
