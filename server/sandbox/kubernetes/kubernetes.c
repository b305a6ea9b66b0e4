/*
 * The Kubernetes back end: a pod's life. It is created, watched until it runs, attached, and
 * deleted. If its stream ends first, it is watched again, to tell the code's fault from the
 * cluster's.
 */
#include "base/clock.h"
#include "base/id.h"
#include "base/json/write.h"
#include "base/log.h"
#include "base/mem.h"
#include "server/sandbox/kubernetes/channel.h"
#include "server/sandbox/kubernetes/pod_cleaner.h"
#include "server/sandbox/kubernetes/pod_watch.h"
#include "server/sandbox/seccomp_filter.h"

#include <event2/event.h>
#include <inttypes.h>
#include <openssl/ssl.h>
#include <string.h>

#define STARTS_AT_ONCE 64
#define TICK_SECONDS 1
/* A kubelet tells of a container's end a second or two after it. */
#define EXAMINATION_SECONDS 10

struct kubernetes {
    struct kube_cluster cluster;
    struct kube_api api;
    struct pod_cleaner *cleaner;
    SSL_CTX *trust;
    struct buf filter;
};

enum stage {
    STAGE_CREATING,
    STAGE_PENDING,
    STAGE_ATTACHING,
    STAGE_ATTACHED,
    STAGE_EXAMINED,
};

struct worker {
    struct kubernetes *backend;
    struct sandbox_spec spec;
    char name[ID_SIZE];
    const struct worker_handlers *handlers;
    void *arg;

    enum stage stage;
    int64_t deadline; /* Of the start. */
    /* While it starts, each second: tries again what failed. Then the end of an examination. */
    struct event *timer;
    char delay[sizeof((struct pod_state){0}.cause)]; /* What holds up the start, or "". */
    struct kube_call *creation;
    struct pod_watch *watch;
    struct channel *channel;
    struct channel_report report;
};

/* The worker may have been freed when this, or anything that may call it, returns. */
static void end_with(struct worker *worker, const char *code, const char *cause)
{
    struct error why;

    error_set(&why, ERR_UNAVAILABLE, code, "%s (pod %s/%s)", cause,
              worker->backend->cluster.namespace, worker->name);
    worker->handlers->ended(worker->arg, &why);
}

static void end_for_shortage(struct worker *worker, const char *cause)
{
    struct error why;

    error_set(&why, ERR_EXHAUSTED, "resources_exhausted", "%s", cause);
    worker->handlers->ended(worker->arg, &why);
}

static void end_for_memory(struct worker *worker)
{
    struct error why;

    backend_explain_memory(&why, &worker->spec);
    worker->handlers->ended(worker->arg, &why);
}

static void end_as_dead(struct worker *worker, const char *cause)
{
    const struct buf *errors = &worker->report.errors;
    struct error why;

    backend_explain_death(&why, errors->len ? errors->data : cause, errors->len ?: strlen(cause));
    worker->handlers->ended(worker->arg, &why);
}

static void set_delay(struct worker *worker, const char *cause)
{
    if (*cause && strcmp(cause, worker->delay) != 0)
        log_warn(NULL, "the pod %s is held up: %s", worker->name, cause);
    snprintf(worker->delay, sizeof(worker->delay), "%s", cause);
}

/* The next tick tries again, if there is hope. */
static void take_refusal(struct worker *worker, const struct kube_reply *reply, bool may_pass)
{
    if (reply->exhausted)
        end_for_shortage(worker, reply->trouble);
    else if (may_pass)
        set_delay(worker, reply->trouble);
    else
        end_with(worker, "sandbox_unavailable", reply->trouble);
}

static void stop_watching(struct worker *worker)
{
    pod_watch_free(worker->watch);
    worker->watch = NULL;
}

/* A pod that is taken away has its processes killed in any order, so even the init process's word
 * that the worker ended is checked against the pod's state. */
static void on_last_state(void *arg, const struct pod_state *state)
{
    struct worker *worker = arg;

    if (state->phase == POD_OUT_OF_MEMORY)
        end_for_memory(worker);
    else if (state->phase == POD_LOST)
        end_with(worker, "sandbox_lost", state->cause);
    else if (worker->report.worker_ended)
        end_as_dead(worker, "");
    else if (state->phase == POD_FAILED)
        end_as_dead(worker, state->cause);
}

static void examine_closed(struct worker *worker)
{
    if (worker->report.out_of_memory)
        end_for_memory(worker);
    else if (!worker->watch)
        worker->watch = pod_watch_new(&worker->backend->api, worker->name, on_last_state, worker);
}

static void give_up_examining(struct worker *worker)
{
    /* With the channel still open, it was the worker that said that it had died. */
    if (!worker->report.closed || worker->report.worker_ended)
        end_as_dead(worker, "");
    else
        end_with(worker, "sandbox_lost", worker->report.closure.trouble);
}

static void worker_examine(void *handle, bool said_hello)
{
    struct worker *worker = handle;

    worker->stage = STAGE_EXAMINED;
    evtimer_add(worker->timer, &(struct timeval){.tv_sec = EXAMINATION_SECONDS});
    channel_skip_output(worker->channel);
    if (worker->report.closed)
        examine_closed(worker);
}

static void on_channel_opened(void *arg, struct bufferevent *stream)
{
    struct worker *worker = arg;

    worker->stage = STAGE_ATTACHED;
    evtimer_del(worker->timer);
    worker->handlers->attached(worker->arg, stream);
}

static void on_channel_closed(void *arg)
{
    struct worker *worker = arg;
    const struct kube_reply *why = &worker->report.closure;

    if (why->status == 0 && !worker->report.worker_ended)
        kube_note_outage(&worker->backend->api);
    if (worker->stage == STAGE_EXAMINED) {
        examine_closed(worker);
    } else if (worker->stage == STAGE_ATTACHING) {
        channel_free(worker->channel);
        worker->channel = NULL;
        /* If it is the pod that has changed, its state will say so. */
        worker->stage = STAGE_PENDING;
        bool denied = why->status == 401 || why->status == 403;
        take_refusal(worker, why, !denied || kube_may_pass(&worker->backend->api, why));
    }
}

static void on_state(void *arg, const struct pod_state *state)
{
    static const struct channel_handlers handlers = {on_channel_opened, on_channel_closed};
    struct worker *worker = arg;
    struct kubernetes *backend = worker->backend;

    if (state->phase == POD_PENDING) {
        set_delay(worker, state->cause);
    } else if (state->phase == POD_RUNNING) {
        stop_watching(worker);
        worker->stage = STAGE_ATTACHING;
        worker->channel = channel_new(&backend->api, backend->trust, worker->name, &worker->spec,
                                      &backend->filter, &worker->report, &handlers, worker);
    } else if (state->phase == POD_OUT_OF_MEMORY) {
        end_for_memory(worker);
    } else if (state->phase == POD_NO_RESOURCES) {
        end_for_shortage(worker, state->cause);
    } else {
        end_with(worker, state->phase == POD_LOST ? "sandbox_lost" : "sandbox_unavailable",
                 state->cause);
    }
}

static void proceed(struct worker *worker);

static void on_created(void *arg, const struct kube_reply *reply)
{
    struct worker *worker = arg;

    worker->creation = NULL;
    /* If it exists, an earlier request got through after all. */
    if (*reply->trouble && !tree_is(TREE_GET(reply->body, "reason"), "AlreadyExists")) {
        take_refusal(worker, reply, kube_may_pass(&worker->backend->api, reply));
        return;
    }
    worker->stage = STAGE_PENDING;
    proceed(worker);
}

/* Begins what the stage calls for, unless it is under way. */
static void proceed(struct worker *worker)
{
    struct kubernetes *backend = worker->backend;

    if (worker->stage == STAGE_CREATING && !worker->creation) {
        cJSON *pod = pod_manifest(&backend->cluster, worker->name, &worker->spec);
        worker->creation = kube_call(&backend->api, "POST", "", pod, on_created, worker);
    } else if (worker->stage == STAGE_PENDING && !worker->watch) {
        worker->watch = pod_watch_new(&backend->api, worker->name, on_state, worker);
    }
}

static void on_timer(evutil_socket_t fd, short what, void *arg)
{
    struct worker *worker = arg;

    if (worker->stage == STAGE_EXAMINED) {
        give_up_examining(worker);
    } else if (clock_monotonic_ms() >= worker->deadline) {
        scoped_free char *cause =
            xprintf("after %" PRId64 " seconds (sandbox.start_seconds), %s",
                    worker->backend->cluster.start_seconds,
                    *worker->delay ? worker->delay : "the pod is still starting; see its events");
        end_with(worker, "sandbox_unavailable", cause);
    } else {
        evtimer_add(worker->timer, &(struct timeval){.tv_sec = TICK_SECONDS});
        proceed(worker);
        if (*worker->delay)
            worker->handlers->delayed(worker->arg, worker->delay);
    }
}

static void *worker_start(void *state, const struct sandbox_spec *spec,
                          const struct worker_handlers *handlers, void *arg)
{
    struct kubernetes *backend = state;
    struct worker *worker = xalloc(sizeof(*worker));

    *worker = (struct worker){
        .backend = backend,
        .spec = *spec,
        .handlers = handlers,
        .arg = arg,
        .deadline = clock_monotonic_ms() + backend->cluster.start_seconds * 1000,
        .timer = evtimer_new(backend->api.base, on_timer, worker),
    };
    id_new("reprise", worker->name);
    worker->name[strlen("reprise")] = '-';
    pod_cleaner_keep(backend->cleaner, worker->name);
    evtimer_add(worker->timer, &(struct timeval){.tv_sec = TICK_SECONDS});
    proceed(worker);
    return worker;
}

static void worker_stop(void *handle)
{
    struct worker *worker = handle;

    kube_cancel(worker->creation);
    pod_watch_free(worker->watch);
    channel_free(worker->channel);
    pod_cleaner_remove(worker->backend->cleaner, worker->name);
    event_free(worker->timer);
    buf_free(&worker->report.errors);
    free(worker);
}

static void worker_describe_limits(void *handle, struct buf *out, const char *key)
{
    const struct channel_report *report = &((struct worker *)handle)->report;

    json_open(out, key, '{');
    json_put_str(out, "memory_mb", report->limits_memory ? "cgroup" : "none");
    json_put_str(out, "max_processes", report->limits_processes ? "rlimit" : "none");
    json_put_str(out, "workspace_mb", report->limits_workspace ? "tmpfs" : "none");
    json_put_str(out, "step_cpu_seconds", report->counts_cpu ? "sampled" : "none");
    json_close(out, '}');
}

static void worker_begin_allowance(void *handle)
{
    struct worker *worker = handle;

    worker->report.cpu.sample_is_current = false;
}

static double worker_cpu_seconds(void *handle)
{
    const struct worker *worker = handle;

    return worker->report.counts_cpu ? worker->report.cpu.charged : -1;
}

static bool worker_is_missing(void *handle)
{
    const struct worker *worker = handle;

    return channel_is_silent(worker->channel) ||
           (worker->report.closed && !worker->report.worker_ended);
}

static void backend_free(struct kubernetes *backend)
{
    SSL_CTX_free(backend->trust);
    buf_free(&backend->filter);
    kube_cluster_free(&backend->cluster);
    free(backend);
}

static void backend_close(void *state)
{
    struct kubernetes *backend = state;
    struct error err;

    pod_cleaner_free(backend->cleaner);
    kube_close(&backend->api);
    if (pod_cleaner_clear(&backend->cluster, &err) < 0)
        log_warn(NULL, "%s", err.message);
    backend_free(backend);
}

static void *backend_open(struct event_base *base, struct json config, const char *instance,
                          struct error *err)
{
    struct kubernetes *backend = xalloc(sizeof(*backend));
    struct kube_cluster *cluster = &backend->cluster;

    if (kube_cluster_read(cluster, config, instance, err) < 0 ||
        !(backend->trust = attach_trust(cluster, err)) ||
        filter_compile(true, &backend->filter, err) < 0 || pod_cleaner_clear(cluster, err) < 0) {
        backend_free(backend);
        return NULL;
    }
    log_info(NULL, "workers are pods in %s with the label " INSTANCE_LABEL "=%s",
             cluster->namespace, cluster->instance);
    kube_open(&backend->api, base, cluster);
    backend->cleaner = pod_cleaner_new(&backend->api);
    return backend;
}

const struct backend kubernetes_backend = {
    .open = backend_open,
    .close = backend_close,
    .start = worker_start,
    .describe_limits = worker_describe_limits,
    .begin_allowance = worker_begin_allowance,
    .cpu_seconds = worker_cpu_seconds,
    .examine = worker_examine,
    .stop = worker_stop,
    .starts_at_once = STARTS_AT_ONCE,
    .keeps_deadline = true,
    .is_missing = worker_is_missing,
};
