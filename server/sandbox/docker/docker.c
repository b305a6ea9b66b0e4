/*
 * The Docker back end. Requests that the engine may take long over are made on threads; a
 * container's streams, events and statistics are read on the loop.
 */
#include "base/id.h"
#include "base/io/http_client.h"
#include "base/io/offload.h"
#include "base/json/write.h"
#include "base/mem.h"
#include "server/sandbox/backend.h"
#include "server/sandbox/docker/api.h"
#include "server/sandbox/docker/container.h"
#include "server/sandbox/docker/demux.h"
#include "server/sandbox/docker/image.h"

#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <event2/event.h>
#include <stdatomic.h>

#define THREADS 8
#define EXAMINATION_SECONDS 10
/* What waits to be written beyond this stays in the stream, where its owner can see how much. */
#define WRITE_AHEAD (256 * KIB)

struct docker {
    struct event_base *base;
    struct http_client *http;
    struct daemon daemon;
    /* Apart, so that a build holds up no launch, and a launch no kill. */
    struct offload *builder;
    struct offload *launchers;
    struct offload *reapers;
};

struct worker {
    struct docker *backend;
    struct sandbox_spec spec;
    char name[ID_SIZE];
    const struct worker_handlers *handlers;
    void *arg;
    atomic_bool stopped;
    bool busy; /* A job has it. There is one at a time. */
    bool may_exist;
    bool image_checked;

    int fd;
    struct bufferevent *connection;
    struct bufferevent *stream; /* The connection, demultiplexed. */
    struct demux demux;

    struct docker_stream events;
    struct event *examination; /* Pending while it is being examined. */
    bool killed;
    bool gone;            /* No more will be learnt of it. */
    struct error failure; /* Why it was killed or never started, if it has a code. */

    struct docker_stream statistics;
    bool sampling;
    struct cpu_meter cpu;
};

static int reap(void *job, struct error *err)
{
    struct worker *worker = job;

    close_indirect(&worker->fd);
    if (worker->may_exist)
        daemon_remove(&worker->backend->daemon, worker->name);
    return 0;
}

static void on_reaped(void *job, const struct error *err)
{
    free(job);
}

static void run_job(struct worker *worker, struct offload *pool, offload_job *job,
                    offload_done *done)
{
    worker->busy = true;
    offload_run(pool, NULL, job, done, worker);
}

/* Takes the worker back from a job. Returns false if it was stopped meanwhile. */
static bool resume(struct worker *worker)
{
    worker->busy = false;
    if (worker->stopped)
        run_job(worker, worker->backend->reapers, reap, on_reaped);
    return !worker->stopped;
}

static int kill_container(void *job, struct error *err)
{
    struct worker *worker = job;

    daemon_kill(&worker->backend->daemon, worker->name);
    return 0;
}

static void on_killed(void *job, const struct error *err)
{
    resume(job);
}

/* The stream then ends, after what the worker had written. */
static void kill_worker(struct worker *worker)
{
    if (worker->killed || !worker->stream)
        return;
    worker->killed = true;
    run_job(worker, worker->backend->reapers, kill_container, on_killed);
}

static void on_examined(evutil_socket_t fd, short what, void *arg)
{
    struct worker *worker = arg;
    struct error why = worker->failure;

    if (!why.code)
        backend_explain_death(&why, buf_str(&worker->demux.errors), worker->demux.errors.len);
    worker->handlers->ended(worker->arg, &why);
}

static void on_events_ended(void *arg, const struct error *err)
{
    struct worker *worker = arg;

    /* No code may run where a lack of memory would go unseen. */
    if (err) {
        worker->failure = *err;
        kill_worker(worker);
    }
    worker->gone = true;
    if (evtimer_pending(worker->examination, NULL))
        event_active(worker->examination, EV_TIMEOUT, 0);
}

static void on_event(void *arg, const cJSON *event)
{
    struct worker *worker = arg;

    /* The kernel may kill just one process, and a pool that lost it would wait for ever. */
    if (tree_is(TREE_GET(event, "Action"), "oom")) {
        backend_explain_memory(&worker->failure, &worker->spec);
        kill_worker(worker);
    } else if (tree_is(TREE_GET(event, "Action"), "destroy")) {
        on_events_ended(worker, NULL);
    }
}

/* The engine may tell of a lack of memory after the stream has ended, but not after removal. */
static void worker_examine(void *handle, bool said_hello)
{
    struct worker *worker = handle;
    bool known = worker->gone || worker->failure.code;

    kill_worker(worker);
    evtimer_add(worker->examination, &(struct timeval){.tv_sec = known ? 0 : EXAMINATION_SECONDS});
}

/* The engine samples about once a second. */
static void on_statistics(void *arg, const cJSON *sample)
{
    struct worker *worker = arg;
    double used = cJSON_GetNumberValue(TREE_GET(sample, "cpu_stats", "cpu_usage", "total_usage"));

    if (used > 0)
        cpu_meter_add(&worker->cpu, used / 1e9);
}

/* If the container is still there, its processor time can no longer be limited. */
static void on_statistics_ended(void *arg, const struct error *err)
{
    struct worker *worker = arg;

    if (err && err->kind == ERR_EXHAUSTED)
        error_set(&worker->failure, ERR_UNAVAILABLE, "sandbox_lost", "%s", err->message);
    kill_worker(worker);
}

/* Sampling costs the engine work, so it starts only when there is code to run. */
static void worker_begin_allowance(void *handle)
{
    struct worker *worker = handle;
    const struct docker *backend = worker->backend;

    worker->cpu.sample_is_current = false;
    if (worker->sampling || !backend->daemon.counts_cpu)
        return;
    scoped_free char *path = xprintf("/containers/%s/stats", worker->name);
    worker->sampling = true;
    docker_stream_open(&worker->statistics, backend->http, path);
}

static double worker_cpu_seconds(void *handle)
{
    const struct worker *worker = handle;

    return worker->backend->daemon.counts_cpu ? worker->cpu.charged : -1;
}

static void worker_describe_limits(void *handle, struct buf *out, const char *key)
{
    const struct daemon *daemon = &((struct worker *)handle)->backend->daemon;

    json_open(out, key, '{');
    json_put_str(out, "memory_mb", daemon->limits_memory ? "cgroup" : "rlimit");
    json_put_str(out, "max_processes",
                 daemon->limits_processes && !daemon->is_gvisor ? "cgroup" : "none");
    json_put_str(out, "workspace_mb", "tmpfs");
    json_put_str(out, "step_cpu_seconds", daemon->counts_cpu ? "sampled" : "none");
    json_close(out, '}');
}

static enum bufferevent_filter_result demultiplex(struct evbuffer *input, struct evbuffer *output,
                                                  ev_ssize_t limit,
                                                  enum bufferevent_flush_mode mode, void *arg)
{
    struct worker *worker = arg;
    size_t before = evbuffer_get_length(output);

    if (!demux_feed(&worker->demux, input, output)) {
        error_set(&worker->failure, ERR_INTERNAL, "worker_died", "Docker garbled its stream");
        evbuffer_drain(input, evbuffer_get_length(input));
        kill_worker(worker);
    }
    return evbuffer_get_length(output) > before ? BEV_OK : BEV_NEED_MORE;
}

static void attach(struct worker *worker)
{
    worker->connection = bufferevent_socket_new(worker->backend->base, worker->fd, 0);
    bufferevent_setwatermark(worker->connection, EV_WRITE, WRITE_AHEAD / 2, WRITE_AHEAD);
    bufferevent_set_max_single_write(worker->connection, WRITE_AHEAD);
    worker->stream = bufferevent_filter_new(worker->connection, demultiplex, NULL, 0, NULL, worker);
    worker->handlers->attached(worker->arg, worker->stream);
}

static int launch(void *job, struct error *err)
{
    struct worker *worker = job;

    if (worker->stopped)
        return 0;
    worker->fd = container_launch(&worker->backend->daemon, worker->name, &worker->spec,
                                  &worker->may_exist, err);
    return worker->fd < 0 ? -1 : 0;
}

static int build(void *job, struct error *err)
{
    struct worker *worker = job;

    return worker->stopped ? 0 : image_ensure(&worker->backend->daemon, worker->spec.runtime, err);
}

static void on_built(void *job, const struct error *err);

static void on_launched(void *job, const struct error *err)
{
    struct worker *worker = job;

    if (!resume(worker))
        return;
    if (worker->failure.code)
        err = &worker->failure;
    if (!err)
        attach(worker);
    else if (err->kind == ERR_NOT_FOUND && !worker->image_checked)
        run_job(worker, worker->backend->builder, build, on_built);
    else
        worker->handlers->ended(worker->arg, err);
}

static void on_built(void *job, const struct error *err)
{
    struct worker *worker = job;

    worker->image_checked = true;
    if (!resume(worker))
        return;
    if (err)
        worker->handlers->ended(worker->arg, err);
    else
        run_job(worker, worker->backend->launchers, launch, on_launched);
}

static void *worker_start(void *state, const struct sandbox_spec *spec,
                          const struct worker_handlers *handlers, void *arg)
{
    struct docker *backend = state;
    const struct docker_engine *engine = &backend->daemon.engine;
    struct worker *worker = xnew(struct worker, .backend = backend, .spec = *spec,
                                 .handlers = handlers, .arg = arg, .fd = -1);

    worker->examination = evtimer_new(backend->base, on_examined, worker);
    id_new("reprise", worker->name);
    worker->events = (struct docker_stream){engine, on_event, on_events_ended, worker};
    worker->statistics = (struct docker_stream){engine, on_statistics, on_statistics_ended, worker};

    scoped_free char *path =
        docker_query("/events?filters=", TREE_OBJECT({"container", TREE_STRINGS(worker->name)}));
    docker_stream_open(&worker->events, backend->http, path);
    run_job(worker, backend->launchers, launch, on_launched);
    return worker;
}

static void worker_stop(void *handle)
{
    struct worker *worker = handle;

    if (worker->stream) {
        bufferevent_free(worker->stream);
        bufferevent_disable(worker->connection, EV_READ | EV_WRITE);
        bufferevent_free(worker->connection);
    }
    docker_stream_close(&worker->events);
    docker_stream_close(&worker->statistics);
    event_free(worker->examination);
    buf_free(&worker->demux.errors);
    worker->stopped = true;
    if (!worker->busy)
        resume(worker);
}

static void backend_close(void *state)
{
    struct docker *backend = state;
    /* The reapers are last, as the others hand their workers on to them. */
    struct offload *pools[] = {backend->builder, backend->launchers, backend->reapers};

    for (size_t i = 0; i < countof(pools) && pools[i]; i++)
        offload_free(pools[i]);
    http_client_free(backend->http);
    daemon_free(&backend->daemon);
    free(backend);
}

static void *backend_open(struct event_base *base, struct json config, const char *instance,
                          struct error *err)
{
    struct docker *backend = xnew(struct docker, .base = base, .http = http_client_new(base));

    if (daemon_inspect(&backend->daemon, config, instance, err) == 0 &&
        image_ensure(&backend->daemon, NULL, err) == 0)
        backend->builder = offload_new(base, 1, err);
    if (backend->builder)
        backend->launchers = offload_new(base, THREADS, err);
    if (backend->launchers)
        backend->reapers = offload_new(base, THREADS, err);
    if (backend->reapers)
        return backend;
    backend_close(backend);
    return NULL;
}

const struct backend docker_backend = {
    .open = backend_open,
    .close = backend_close,
    .start = worker_start,
    .describe_limits = worker_describe_limits,
    .begin_allowance = worker_begin_allowance,
    .cpu_seconds = worker_cpu_seconds,
    .examine = worker_examine,
    .stop = worker_stop,
};
