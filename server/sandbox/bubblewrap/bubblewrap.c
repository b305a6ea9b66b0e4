/*
 * The bubblewrap back end. Making and removing cgroups, namespaces and processes can each wait on
 * the kernel for milliseconds, so one thread starts sandboxes and another clears them away. A
 * worker's jail belongs to the first, then to the loop, then to the second.
 */
#include "base/clock.h"
#include "base/io/offload.h"
#include "base/json/write.h"
#include "base/mem.h"
#include "server/sandbox/backend.h"
#include "server/sandbox/bubblewrap/guard.h"
#include "server/sandbox/bubblewrap/jail.h"

#include <event2/bufferevent.h>
#include <event2/event.h>
#include <stdatomic.h>
#include <sys/eventfd.h>
#include <unistd.h>

/* How long after the memory alarm the kernel is given to choose and count its victim. */
#define ALARM_RECHECK_MS 100
#define ALARM_RECHECKS 10

struct bubblewrap {
    struct event_base *base;
    struct host host;
    struct guard guard;
    struct offload *launcher; /* Sandboxes die with its one thread. */
    struct offload *reaper;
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

    struct jail jail;
    struct bufferevent *stream;
    struct event *alarm;
    int rechecks_left;
};

static int reap(void *job, struct error *err)
{
    struct worker *worker = job;

    jail_destroy(&worker->jail);
    return 0;
}

static void on_reaped(void *job, const struct error *err)
{
    free(job);
}

static void discard(struct worker *worker)
{
    jail_kill(&worker->jail);
    if (worker->alarm)
        event_free(worker->alarm);
    if (worker->stream) {
        bufferevent_disable(worker->stream, EV_READ | EV_WRITE);
        bufferevent_free(worker->stream);
    }
    offload_run(worker->backend->reaper, NULL, reap, on_reaped, worker);
}

/* Ends the whole sandbox when one of its processes is killed for memory, as version 2 of cgroups
 * does by itself. A pool that lost one process would otherwise wait for it for ever. */
static void on_memory_alarm(evutil_socket_t fd, short what, void *arg)
{
    struct worker *worker = arg;
    struct timeval delay = clock_timeval(ALARM_RECHECK_MS);
    eventfd_t count;

    if (eventfd_read(fd, &count) == 0)
        worker->rechecks_left = ALARM_RECHECKS;
    if (cgroup_ran_out_of_memory(&worker->jail.cgroup))
        jail_kill(&worker->jail);
    else
        event_add(worker->alarm, worker->rechecks_left-- > 0 ? &delay : NULL);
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
    return jail_create(&worker->jail, &backend->host, &worker->spec, worker->number,
                       backend->guard.process.pid, err);
}

static void on_launched(void *job, const struct error *err)
{
    struct worker *worker = job;
    struct event_base *base = worker->backend->base;

    worker->launched = true;
    if (worker->stopped) {
        discard(worker);
        return;
    }
    if (err) {
        worker->handlers->ended(worker->arg, err);
        return;
    }
    if (worker->jail.memory_alarm >= 0) {
        worker->alarm =
            event_new(base, worker->jail.memory_alarm, EV_READ, on_memory_alarm, worker);
        event_add(worker->alarm, NULL);
    }
    worker->stream = bufferevent_socket_new(base, worker->jail.stream, 0);
    worker->handlers->attached(worker->arg, worker->stream);
}

static void *worker_start(void *state, const struct sandbox_spec *spec,
                          const struct worker_handlers *handlers, void *arg)
{
    struct bubblewrap *backend = state;
    struct worker *worker = xnew(struct worker, .backend = backend, .spec = *spec,
                                 .number = ++backend->started, .handlers = handlers, .arg = arg);

    worker->jail = NO_JAIL;
    offload_run(backend->launcher, NULL, launch, on_launched, worker);
    return worker;
}

/* Standard error is read only now. Its pipe bounds it until then. */
static void read_errors(const struct jail *jail, bool said_hello, struct error *why)
{
    char text[8 * KIB];
    ssize_t len = read(jail->errors, text, sizeof(text));

    backend_explain_death(why, text, len > 0 ? (size_t)len : 0);
    const char *remedy = said_hello ? NULL : host_remedy(why->message);
    if (remedy)
        error_set(why, why->kind, why->code, "%s. %s", why->message, remedy);
}

static void worker_examine(void *handle, bool said_hello)
{
    struct worker *worker = handle;
    struct error why;

    if (!worker->backend->host.has_cgroups || !cgroup_ran_out_of_memory(&worker->jail.cgroup))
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
    .describe_limits = worker_describe_limits,
    .cpu_seconds = worker_cpu_seconds,
    .examine = worker_examine,
    .stop = worker_stop,
};
