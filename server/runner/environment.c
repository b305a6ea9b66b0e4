#include "server/runner/environment.h"

#include "base/clock.h"
#include "base/mem.h"
#include "server/runner/credentials/call.h"
#include "server/runner/headroom.h"
#include "server/sandbox/runtime.h"
#include "storage/space/reserve.h"

#include <event2/event.h>
#include <string.h>

/* With room for fewer runs than this, none is spent on extra warm workers. */
#define SCANT_ROOM 8

struct real {
    struct environment environment;
    struct services services;
    struct previewer *previewer;
    struct headroom *headroom;
};

static const struct services *services_of(void *arg)
{
    return &((struct real *)arg)->services;
}

static void read_job(void *arg, const char *project, store_job *job, store_done *done,
                     void *job_arg)
{
    store_read(services_of(arg)->store, project, job, done, job_arg);
}

static void lookup_job(void *arg, const char *project, store_job *job, store_done *done,
                       void *job_arg)
{
    store_lookup(services_of(arg)->store, project, job, done, job_arg);
}

static void write_job(void *arg, store_job *job, store_done *done, void *job_arg)
{
    store_write(services_of(arg)->store, job, done, job_arg);
}

static void write_urgent_job(void *arg, store_job *job, store_done *done, void *job_arg)
{
    store_write_urgent(services_of(arg)->store, job, done, job_arg);
}

static int64_t measure_room(void *arg)
{
    return reserve_room(store_reserve(services_of(arg)->store));
}

static void compute_job(void *arg, const char *project, offload_job *job, offload_done *done,
                        void *job_arg)
{
    offload_run(services_of(arg)->pool, project, job, done, job_arg);
}

static void drain_jobs(void *arg)
{
    offload_drain(services_of(arg)->pool);
    store_drain(services_of(arg)->store);
}

static int64_t unix_ms(void *arg)
{
    return clock_unix_ms();
}

static int64_t monotonic_ms(void *arg)
{
    return clock_monotonic_ms();
}

struct timer {
    struct event *event;
    void (*fire)(void *arg);
    void *arg;
};

static void on_timer(evutil_socket_t fd, short what, void *arg)
{
    const struct timer *timer = arg;

    timer->fire(timer->arg);
}

static void *timer_new(void *arg, void (*fire)(void *fire_arg), void *fire_arg)
{
    struct timer *timer = xalloc(sizeof(*timer));

    *timer = (struct timer){evtimer_new(services_of(arg)->base, on_timer, timer), fire, fire_arg};
    return timer;
}

static void timer_set(void *timer, int64_t delay_ms)
{
    struct event *event = ((struct timer *)timer)->event;
    struct timeval delay = clock_timeval(delay_ms);

    if (delay_ms < 0)
        evtimer_del(event);
    else if (delay_ms == 0)
        event_active(event, EV_TIMEOUT, 0);
    else
        evtimer_add(event, &delay);
}

static void timer_free(void *timer)
{
    event_free(((struct timer *)timer)->event);
    free(timer);
}

static void *start_model(void *arg, const char *project, const char *name, struct json request,
                         model_done *done, void (*text)(void *arg, const char *text, size_t len),
                         void *done_arg)
{
    struct model_call *call =
        model_start(services_of(arg)->models, project, name, request, done, done_arg);

    if (text)
        model_watch_text(call, text);
    return call;
}

static struct model_spending spent_on_model(const void *request)
{
    return model_spent(request);
}

static void cancel_model(void *request)
{
    model_cancel(request);
}

static void *start_call(void *arg, const char *project, const struct call *call,
                        const struct credentials *credentials, tool_done *done, void *done_arg)
{
    return outgoing_call_start(services_of(arg), project, call, credentials, done, done_arg);
}

static void cancel_call(const struct call *call, void *request)
{
    outgoing_call_cancel(request);
}

static void *start_sandbox(void *arg, const struct catalog *catalog, const struct record *record,
                           const struct policy *policy, const struct run_sandbox_handlers *handlers,
                           void *handlers_arg, struct error *err)
{
    const struct services *services = services_of(arg);
    struct json pin = json_get(record->created, "runtime");
    scoped_free char *name = json_strdup(json_get(pin, "name"));
    struct sandbox_spec spec = sandbox_spec_of(policy);

    if (!catalog_has_runtime(catalog, name ? name : "default")) {
        error_set(err, ERR_UNAVAILABLE, "runtime_missing",
                  "The run needs the runtime \"%.100s\", which its project is not granted", name);
        return NULL;
    }
    if (runtimes_pinned(services->runtimes, pin, &spec.runtime, err) < 0)
        return NULL;
    if (!policy->fresh_interpreter) {
        memcpy(spec.project, catalog->project, sizeof(spec.project));
        if (spec.runtime)
            spec.preload = runtimes_preload(services->runtimes, name ? name : "default");
    }
    return run_sandbox_new(services->sandboxes, &spec, services->blobs, catalog->project, record,
                           handlers, handlers_arg);
}

static void send_frame(void *sandbox, struct json header, double cpu_seconds)
{
    run_sandbox_send(sandbox, header, cpu_seconds);
}

static void pause_sandbox(void *sandbox, bool paused)
{
    run_sandbox_pause(sandbox, paused);
}

static bool sandbox_missing(void *sandbox)
{
    return run_sandbox_is_missing(sandbox);
}

static void move_sandbox(void *sandbox, const struct record *record, void *handlers_arg)
{
    run_sandbox_move(sandbox, record, handlers_arg);
}

static void stop_sandbox(void *sandbox)
{
    run_sandbox_free(sandbox);
}

static void *start_preview(void *arg, const char *project, struct json request, preview_done *done,
                           preview_delayed *delayed, void *done_arg)
{
    return previewer_submit(((struct real *)arg)->previewer, project, request, done, delayed,
                            done_arg);
}

static void cancel_preview(void *preview)
{
    preview_cancel(preview);
}

static int measure_headroom(void *arg, int running, const char **cause)
{
    struct real *real = arg;
    int room = headroom_measure(real->headroom, running, cause);

    if (room < SCANT_ROOM)
        sandbox_pool_shrink(real->services.sandboxes);
    return room;
}

struct environment *environment_new(const struct services *services)
{
    static const struct runner_store store = {
        read_job, lookup_job, write_job, write_urgent_job, compute_job, drain_jobs, measure_room};
    static const struct runner_clock clock = {unix_ms, monotonic_ms, timer_new, timer_set,
                                              timer_free};
    static const struct runner_model model = {start_model, cancel_model, spent_on_model};
    static const struct runner_tools tools = {start_call, cancel_call};
    static const struct runner_sandbox sandbox = {start_sandbox,   send_frame,       pause_sandbox,
                                                  sandbox_missing, stop_sandbox,     start_preview,
                                                  cancel_preview,  measure_headroom, move_sandbox};
    struct json backend = json_get(sandbox_pool_info(services->sandboxes), "backend");
    struct real *real = xalloc(sizeof(*real));

    *real = (struct real){
        .environment = {&store, &clock, &model, &tools, &sandbox, real},
        .services = *services,
        .previewer = previewer_new(services->base, services->sandboxes, &services->usual),
        .headroom = headroom_new(json_is(backend, "bubblewrap")),
    };
    return &real->environment;
}

void environment_renew(struct environment *environment, const struct services *services)
{
    struct services *own = &((struct real *)environment->arg)->services;

    own->models = services->models;
    own->tools = services->tools;
    own->egress = services->egress;
    own->oauth = services->oauth;
    own->former_secrets = services->former_secrets;
}

void environment_free(struct environment *environment)
{
    if (!environment)
        return;
    struct real *real = environment->arg;
    previewer_free(real->previewer);
    headroom_free(real->headroom);
    free(real);
}
