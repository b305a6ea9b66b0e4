#include "base/io/timer.h"
#include "base/json/write.h"
#include "base/log.h"
#include "base/mem.h"
#include "server/sandbox/frame.h"
#include "server/sandbox/internal.h"
#include "server/sandbox/runtime.h"

#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <event2/event.h>
#include <math.h>
#include <string.h>

#define START_SECONDS 60
/* No worker needs so much to start, on any back end. */
#define AMPLE_MEMORY_MB 128
#define FRAMES_PER_TURN 32
#define MAX_UNREAD (4 * (size_t)FRAME_MAX_HEADER)
#define CPU_CHECK_MIN_SECONDS 0.02
#define CPU_CHECK_MAX_SECONDS 3600.0
#define CPU_UNCOUNTED_SHARE 0.01

static void set_state(struct sandbox *sandbox, enum sandbox_state state)
{
    if (!sandbox->is_template) {
        sandbox->pool->starting += (state == SANDBOX_STARTING);
        if (sandbox->state == SANDBOX_STARTING) {
            sandbox->pool->starting--;
            pool_schedule(sandbox->pool);
        }
    }
    sandbox->state = state;
}

static void stop(struct sandbox *sandbox)
{
    set_state(sandbox, SANDBOX_CLOSED);
    event_del(sandbox->turn);
    event_del(sandbox->timer);
    if (sandbox->stream)
        bufferevent_setcb(sandbox->stream, NULL, NULL, NULL, NULL);
    if (sandbox->worker)
        sandbox->pool->backend->stop(sandbox->worker);
    sandbox->stream = NULL;
    sandbox->worker = NULL;
}

static bool said_hello(const struct sandbox *sandbox)
{
    return sandbox->info.len > 0;
}

static bool is_loss(const struct error *why)
{
    return strcmp(why->code, "sandbox_lost") == 0;
}

/* What a start that failed with `why` was short of, or NULL. bwrap, Docker and a starting Python
 * tell only in words. Those can be trusted, since no agent's code has run. */
static const char *shortage(const struct sandbox *sandbox, const struct error *why)
{
    /* With less, it may have been the sandbox's own limit, which waiting would not raise. */
    bool ample = sandbox->spec.memory_mb >= AMPLE_MEMORY_MB || why->kind == ERR_EXHAUSTED;

    if (strcasestr(why->message, "too many open files"))
        return "file descriptors";
    if (strcasestr(why->message, "resource temporarily unavailable"))
        return "processes";
    if (strstr(why->message, "namespace") &&
        (strstr(why->message, "ENOSPC") || strstr(why->message, "No space left")))
        return "namespaces";
    if (ample && (strcasestr(why->message, "cannot allocate memory") ||
                  strcmp(why->code, "memory_limit") == 0))
        return "memory";
    return NULL;
}

static void explain_failed_start(const struct sandbox *sandbox, struct error *why)
{
    /* Until one sandbox has started, the cause is more likely a setting. */
    const char *lacking = sandbox->pool->info.len ? shortage(sandbox, why) : NULL;

    if (lacking || why->kind == ERR_EXHAUSTED)
        error_set(why, ERR_EXHAUSTED, "resources_exhausted",
                  "cannot start a sandbox, for lack of %s: %s", lacking ?: "resources",
                  why->message);
    else
        error_set(why, ERR_UNAVAILABLE, "sandbox_unavailable", "cannot start a sandbox: %s",
                  why->message);
}

/* Forking and preloading only save time, so a start that failed with either is made without. */
static void start_plainly(struct sandbox *sandbox, const struct error *why)
{
    struct sandbox_pool *pool = sandbox->pool;

    if (sandbox->template_number) {
        templates_fork_ended(sandbox, why);
    } else if (!is_loss(why)) {
        log_warn(NULL, "the modules %.*s cannot be preloaded: %s", (int)sandbox->spec.preload.len,
                 sandbox->spec.preload.text, why->message);
        bundles_pause_preloading(&pool->bundles, &sandbox->spec, pool->warm_ms);
    }
    stop(sandbox);
    sandbox->why = (struct error){0};
    sandbox->template_number = 0;
    sandbox->preloads = sandbox->is_preloading = sandbox->input_ended = false;
    sandbox_start(sandbox, NULL);
}

/* Closes with `sandbox->why`. The sandbox may have been freed when this returns. */
static void close_now(struct sandbox *sandbox)
{
    struct error why = sandbox->why;

    if (!said_hello(sandbox) && (sandbox->template_number || sandbox->is_preloading)) {
        start_plainly(sandbox, &why);
        return;
    }
    if (!said_hello(sandbox) && !is_loss(&why))
        explain_failed_start(sandbox, &why);
    stop(sandbox);
    if (sandbox->handlers)
        sandbox->handlers->closed(sandbox->arg, &why);
    else
        pool_spare_closed(sandbox, &why);
}

static void on_ended(void *arg, const struct error *why)
{
    struct sandbox *sandbox = arg;
    struct error *ours = &sandbox->why;

    if (!ours->code || strcmp(why->code, "memory_limit") == 0 || is_loss(why) ||
        why->kind == ERR_EXHAUSTED)
        *ours = *why;
    else if (why->message[0])
        error_set(ours, ours->kind, ours->code, "%s: %s", ours->message, why->message);
    close_now(sandbox);
}

/* Asks the back end for the cause, and then closes. The sandbox may have been freed on return. */
static void examine(struct sandbox *sandbox, const char *what)
{
    error_set(&sandbox->why, ERR_INTERNAL, "worker_died", "%s", what);
    set_state(sandbox, SANDBOX_ENDING);
    event_del(sandbox->turn);
    event_del(sandbox->timer);
    bufferevent_setcb(sandbox->stream, NULL, NULL, NULL, NULL);
    bufferevent_disable(sandbox->stream, EV_READ | EV_WRITE);
    sandbox->pool->backend->examine(sandbox->worker, said_hello(sandbox));
}

static void take_died(struct sandbox *sandbox, struct json header)
{
    char message[256];

    json_copy(json_get(header, "message"), message, sizeof(message));
    examine(sandbox, message[0] ? message : "the worker died");
}

/* A back end may not have the choice of interpreter: a container's is its image's. */
static int check_python(struct sandbox *sandbox, struct json hello)
{
    const struct runtime *runtime = sandbox->spec.runtime;
    char python[32];

    json_copy(json_get(hello, "python"), python, sizeof(python));
    if (!runtime || runtime_suits(runtime, python))
        return 0;
    return error_set(&sandbox->why, ERR_UNAVAILABLE, "sandbox_unavailable",
                     "the runtime was built for Python %s, but the sandbox has Python %s; set the "
                     "runtime's \"python\" to match, and build it again",
                     runtime->python, python);
}

static void take_hello(struct sandbox *sandbox, struct json header)
{
    char python[32];

    json_open(&sandbox->info, NULL, '{');
    json_put_str(&sandbox->info, "backend", sandbox->pool->backend_name);
    json_put_str(&sandbox->info, "python",
                 json_copy(json_get(header, "python"), python, sizeof(python)));
    json_put_bool(&sandbox->info, "forked", sandbox->template_number != 0);
    sandbox->pool->backend->describe_limits(sandbox->worker, &sandbox->info, "limits");
    json_close(&sandbox->info, '}');
    event_del(sandbox->timer);
    set_state(sandbox, SANDBOX_WARM);
    if (sandbox->template_number)
        templates_fork_ended(sandbox, NULL);
}

static bool take_boot_frame(struct sandbox *sandbox, const struct frame *frame)
{
    struct bundles *bundles = &sandbox->pool->bundles;
    struct boot_order order = {.runtime = sandbox->spec.runtime,
                               .is_template = sandbox->is_template};

    if (sandbox->template_number)
        return false;
    if (sandbox->preloads && json_at(sandbox->spec.preload, 0).text &&
        bundles_may_preload(bundles, &sandbox->spec)) {
        order.preload = sandbox->spec.preload;
        sandbox->is_preloading = true;
    }
    return bundles_take_frame(bundles, &order, frame, bufferevent_get_output(sandbox->stream));
}

/* Tells the owner of a frame, or with NULL that the worker is ready. Returns false if the owner
 * released the sandbox, which has then been freed. */
static bool tell_owner(struct sandbox *sandbox, const struct frame *frame)
{
    sandbox->in_callback = true;
    if (frame)
        sandbox->handlers->frame(sandbox->arg, frame->header, frame->body, frame->body_len);
    else
        sandbox->handlers->ready(sandbox->arg, json_of(&sandbox->info));
    sandbox->in_callback = false;
    if (!sandbox->released)
        return true;
    sandbox_release(sandbox);
    return false;
}

/* Returns false if the sandbox has ended, and so may have been freed. */
static bool take_frame(struct sandbox *sandbox, const struct frame *frame)
{
    struct json type = json_get(frame->header, "type");

    if (json_is(type, "died")) {
        take_died(sandbox, frame->header);
        return false;
    }
    if (sandbox->state == SANDBOX_ACTIVE)
        return tell_owner(sandbox, frame);
    if (sandbox->state == SANDBOX_STARTING && take_boot_frame(sandbox, frame))
        return true;
    if (sandbox->state != SANDBOX_STARTING || !json_is(type, "hello")) {
        error_set(&sandbox->why, ERR_INVALID, "worker_protocol",
                  "the worker sent a frame out of turn");
    } else if (check_python(sandbox, frame->header) == 0) {
        take_hello(sandbox, frame->header);
        return true;
    }
    close_now(sandbox);
    return false;
}

/* Does a bounded share of the work that is due. While whole frames are left over, nothing more is
 * read, so a worker that floods is slowed to the pace at which the loop serves everyone. */
static void advance(struct sandbox *sandbox)
{
    struct evbuffer *input = bufferevent_get_input(sandbox->stream);
    struct frame frame;

    for (int taken = 0; taken < FRAMES_PER_TURN && !sandbox->paused; taken++) {
        if (sandbox->state == SANDBOX_WARM && sandbox->handlers) {
            set_state(sandbox, SANDBOX_ACTIVE);
            if (!tell_owner(sandbox, NULL))
                return;
        }
        int found = frame_peek(input, &frame, &sandbox->why);
        if (found <= 0 && sandbox->why.code)
            close_now(sandbox);
        else if (found == 0 && sandbox->input_ended)
            examine(sandbox, "the worker ended unexpectedly");
        else if (found == 0)
            bufferevent_enable(sandbox->stream, EV_READ);
        if (found <= 0 || !take_frame(sandbox, &frame))
            return;
        evbuffer_drain(input, frame.size);
    }
    bufferevent_disable(sandbox->stream, EV_READ);
    if (!sandbox->paused)
        timer_start(sandbox->turn, 0);
}

static void on_turn(evutil_socket_t fd, short what, void *arg)
{
    advance(arg);
}

static void on_readable(struct bufferevent *stream, void *arg)
{
    advance(arg);
}

static void on_stream_event(struct bufferevent *stream, short what, void *arg)
{
    struct sandbox *sandbox = arg;

    /* After a failed write, the worker's last frames are still to be read. */
    if (what & BEV_EVENT_WRITING)
        return;
    sandbox->input_ended = true;
    advance(sandbox);
}

static void on_attached(void *arg, struct bufferevent *stream)
{
    struct sandbox *sandbox = arg;

    sandbox->stream = stream;
    timer_start(sandbox->timer, (int64_t)START_SECONDS * 1000);
    bufferevent_setcb(stream, on_readable, NULL, on_stream_event, sandbox);
    bufferevent_set_max_single_write(stream, 256 * KIB);
    bufferevent_enable(stream, EV_READ | EV_WRITE);
}

static void on_delayed(void *arg, const char *cause)
{
    struct sandbox *sandbox = arg;

    if (sandbox->handlers && sandbox->handlers->delayed)
        sandbox->handlers->delayed(sandbox->arg, cause);
}

/* Sleeps for as long as the sandbox would need to use `seconds` with every processor busy. */
static void watch_cpu(struct sandbox *sandbox, double seconds)
{
    double soonest = seconds / (double)sandbox->pool->processors;

    timer_start(sandbox->timer, (int64_t)(1000 * fmin(fmax(soonest, CPU_CHECK_MIN_SECONDS),
                                                      CPU_CHECK_MAX_SECONDS)));
}

static double cpu_left(struct sandbox *sandbox)
{
    double used = sandbox->pool->backend->cpu_seconds(sandbox->worker);

    if (sandbox->cpu_granted > 0)
        sandbox->cpu_allowed = fmax(used, 0) + sandbox->cpu_granted;
    sandbox->cpu_granted = 0;
    return sandbox->cpu_allowed - used;
}

static void on_timer(evutil_socket_t fd, short what, void *arg)
{
    struct sandbox *sandbox = arg;

    if (sandbox->state == SANDBOX_STARTING) {
        error_set(&sandbox->why, ERR_UNAVAILABLE, "sandbox_unavailable",
                  "the worker was not ready after %d seconds; the machine may be overloaded",
                  START_SECONDS);
    } else if (!sandbox->why.code) {
        double left = cpu_left(sandbox);
        if (left > 0) {
            watch_cpu(sandbox, left);
            return;
        }
        error_set(&sandbox->why, ERR_TOO_LARGE, "step_cpu_limit",
                  "the step used up its processor time (step_cpu_seconds)");
    }
    if (sandbox->state == SANDBOX_ACTIVE)
        advance(sandbox);
    else
        close_now(sandbox);
}

struct sandbox *sandbox_new(struct sandbox_pool *pool, const struct sandbox_spec *spec)
{
    struct sandbox *sandbox = xnew(struct sandbox, .pool = pool, .spec = *spec);

    sandbox->turn = evtimer_new(pool->base, on_turn, sandbox);
    sandbox->timer = evtimer_new(pool->base, on_timer, sandbox);
    return sandbox;
}

void sandbox_start(struct sandbox *sandbox, const struct sandbox *template)
{
    static const struct worker_handlers handlers = {on_attached, on_ended, on_delayed};
    const struct backend *backend = sandbox->pool->backend;
    void *state = sandbox->pool->backend_state;

    set_state(sandbox, SANDBOX_STARTING);
    if (!backend->keeps_deadline)
        timer_start(sandbox->timer, (int64_t)START_SECONDS * 1000);
    if (template)
        sandbox->worker = backend->fork(template->worker, &sandbox->spec, &handlers, sandbox);
    else if (sandbox->is_template)
        sandbox->worker = backend->start_template(state, &sandbox->spec, &handlers, sandbox);
    else
        sandbox->worker = backend->start(state, &sandbox->spec, &handlers, sandbox);
}

void sandbox_adopt(struct sandbox *sandbox, const struct sandbox_handlers *handlers, void *arg)
{
    sandbox->handlers = handlers;
    sandbox->arg = arg;
    if (sandbox->state == SANDBOX_WARM)
        timer_start(sandbox->turn, 0);
}

static bool is_usable(const struct sandbox *sandbox)
{
    return sandbox->state == SANDBOX_ACTIVE && !sandbox->why.code;
}

void sandbox_send(struct sandbox *sandbox, struct json header, const char *body, size_t body_len)
{
    if (!is_usable(sandbox))
        return;

    struct evbuffer *output = bufferevent_get_output(sandbox->stream);
    if (evbuffer_get_length(output) > MAX_UNREAD)
        error_set(&sandbox->why, ERR_TOO_LARGE, "worker_protocol",
                  "the worker left more than %zu MiB unread", MAX_UNREAD / MIB);
    else
        frame_write(output, header, body, body_len, &sandbox->why);
    if (sandbox->why.code)
        timer_start(sandbox->turn, 0);
}

void sandbox_pause(struct sandbox *sandbox, bool paused)
{
    sandbox->paused = paused;
    if (!paused && sandbox->stream && sandbox->state <= SANDBOX_ACTIVE)
        timer_start(sandbox->turn, 0);
}

void sandbox_limit_cpu(struct sandbox *sandbox, double seconds)
{
    if (!is_usable(sandbox))
        return;

    const struct backend *backend = sandbox->pool->backend;
    if (backend->begin_allowance)
        backend->begin_allowance(sandbox->worker);
    /* Most steps are over before the count begins, which spares them a look at the kernel's. */
    double uncounted = seconds * CPU_UNCOUNTED_SHARE / (double)sandbox->pool->processors;
    sandbox->cpu_granted = seconds;
    timer_start(sandbox->timer, (int64_t)(1000 * fmin(uncounted, CPU_CHECK_MIN_SECONDS)));
}

bool sandbox_is_missing(const struct sandbox *sandbox)
{
    const struct backend *backend = sandbox->pool->backend;

    return sandbox->stream && backend->is_missing && backend->is_missing(sandbox->worker);
}

void sandbox_release(struct sandbox *sandbox)
{
    if (!sandbox)
        return;
    /* The frame that the callback is looking at lives in the stream. */
    if (sandbox->in_callback) {
        sandbox->released = true;
        return;
    }
    pool_unlist(sandbox);
    stop(sandbox);
    event_free(sandbox->turn);
    event_free(sandbox->timer);
    buf_free(&sandbox->info);
    free(sandbox);
}
