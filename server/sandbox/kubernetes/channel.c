#include "server/sandbox/kubernetes/channel.h"

#include "base/embedded.h"
#include "base/mem.h"
#include "server/sandbox/frame.h"
#include "server/sandbox/kubernetes/keystream.h"
#include "server/sandbox/layout.h"

#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <event2/event.h>
#include <sys/param.h>

/* The init process reports at least this often, since a node that dies closes no connection. */
#define REPORT_SECONDS 2
#define OVERDUE_MS 3500
#define LOST_SECONDS 15
/* Beyond this, bytes stay with whoever wrote them. */
#define BUFFERED (256 * KIB)
#define MAX_ERRORS (8 * KIB)

struct channel {
    struct event_base *base;
    const struct sandbox_spec *spec;
    const struct buf *filter;
    struct channel_report *report;
    const struct channel_handlers *handlers;
    void *arg;

    struct attach *attach;
    struct keystream keystream;
    struct evbuffer *frames;
    struct bufferevent *ours, *theirs; /* A pair; NULL until it has opened. */
    bool skipping;
    /* The handlers run from here, as the stream cannot be freed from inside. */
    struct event *tell_opened, *tell_closed;
};

static void close_channel(struct channel *channel, const struct kube_reply *why)
{
    if (channel->report->closed)
        return;
    channel->report->closed = true;
    channel->report->closure = *why;
    channel->report->closure.body = NULL;
    event_active(channel->tell_closed, EV_TIMEOUT, 0);
}

static void keep_errors(struct channel *channel, const char *bytes, size_t len)
{
    struct buf *errors = &channel->report->errors;

    buf_add(errors, bytes, MIN(len, MAX_ERRORS - errors->len));
}

static void take_frame(struct channel *channel, const struct frame *frame)
{
    struct channel_report *report = channel->report;
    struct json type = json_get(frame->header, "type");

    if (json_is(type, "output")) {
        if (!channel->skipping)
            bufferevent_write(channel->ours, frame->body, frame->body_len);
    } else if (json_is(type, "usage")) {
        cpu_meter_add(&report->cpu, json_double(json_get(frame->header, "cpu_seconds"), 0));
    } else if (json_is(type, "errors")) {
        keep_errors(channel, frame->body, frame->body_len);
    } else if (json_is(type, "confined")) {
        report->limits_memory = json_true(json_get(frame->header, "memory"));
        report->limits_processes = json_true(json_get(frame->header, "processes"));
        report->limits_workspace = json_true(json_get(frame->header, "workspace"));
        report->counts_cpu = json_true(json_get(frame->header, "cpu"));
    } else if (json_is(type, "ended")) {
        report->worker_ended = true;
        report->out_of_memory = json_true(json_get(frame->header, "out_of_memory"));
        close_channel(channel, &(struct kube_reply){.trouble = "the worker ended"});
    }
}

static void pace_reading(struct channel *channel)
{
    size_t unread = evbuffer_get_length(bufferevent_get_output(channel->ours));

    if (!channel->report->closed)
        attach_pause(channel->attach, !channel->skipping && unread >= BUFFERED);
}

static void on_received(void *arg, bool is_error_stream, const char *bytes, size_t len)
{
    struct channel *channel = arg;
    struct frame frame;
    struct error err;
    int found = 0;

    if (is_error_stream) {
        keep_errors(channel, bytes, len);
        return;
    }
    if (channel->report->closed)
        return;
    scoped_free char *plain = xmemdup(bytes, len);
    keystream_apply(&channel->keystream, plain, len);
    evbuffer_add(channel->frames, plain, len);
    while (!channel->report->closed && (found = frame_peek(channel->frames, &frame, &err)) > 0) {
        take_frame(channel, &frame);
        evbuffer_drain(channel->frames, frame.size);
    }
    if (found < 0)
        close_channel(channel,
                      &(struct kube_reply){.trouble = "the stream from the pod was garbled"});
    pace_reading(channel);
}

static void send_from(struct channel *channel, struct evbuffer *bytes)
{
    size_t len = evbuffer_get_length(bytes);

    attach_send(channel->attach, evbuffer_pullup(bytes, -1), len);
    evbuffer_drain(bytes, len);
}

static void on_drained(void *arg)
{
    struct channel *channel = arg;

    /* Left enabled at its watermark, it would call back without a pause. */
    if (channel->report->closed || attach_is_full(channel->attach)) {
        bufferevent_disable(channel->ours, EV_READ);
        return;
    }
    send_from(channel, bufferevent_get_input(channel->ours));
    bufferevent_enable(channel->ours, EV_READ);
}

static void on_written_to(struct bufferevent *ours, void *arg)
{
    on_drained(arg);
}

static void on_read_from(struct bufferevent *ours, void *arg)
{
    pace_reading(arg);
}

static void add_variable(void *variables, const char *name, const char *value)
{
    cJSON_AddStringToObject(variables, name, value);
}

static cJSON *orders_for(const struct sandbox_spec *spec, const char *key)
{
    cJSON *variables = TREE_OBJECT({"PWD", tree_string(LAYOUT_WORKSPACE)});
    cJSON *rlimits =
        TREE_OBJECT({"RLIMIT_DATA", tree_int(layout_data_mb(spec, true) * (int64_t)MIB)},
                    {"RLIMIT_STACK", tree_int(LAYOUT_STACK_MB * (int64_t)MIB)},
                    {"RLIMIT_NOFILE", tree_int(LAYOUT_OPEN_FILES)}, {"RLIMIT_CORE", tree_int(0)});

    layout_environment(spec, add_variable, variables);
    return TREE_OBJECT(
        {"type", tree_string("orders")}, {"key", tree_string(key)},
        {"block", tree_int(KEYSTREAM_BLOCK)}, {"report_seconds", tree_int(REPORT_SECONDS)},
        {"memory_mb", tree_int(spec->memory_mb)}, {"workspace_mb", tree_int(spec->workspace_mb)},
        {"max_processes", tree_int(spec->max_processes)},
        {"writable", tree_strings(layout_writable)}, {"rlimits", rlimits},
        {"environment", variables}, {"boot", tree_string(embedded_text(WORKER_BOOT))});
}

static void on_opened(void *arg)
{
    struct channel *channel = arg;
    scoped_buf struct buf orders = {0};
    struct evbuffer *frame = evbuffer_new();
    struct bufferevent *pair[2];
    struct error err;

    tree_put(&orders, NULL, orders_for(channel->spec, channel->keystream.key));
    if (frame_write(frame, json_of(&orders), channel->filter->data, channel->filter->len, &err) <
            0 ||
        bufferevent_pair_new(channel->base, 0, pair) < 0)
        abort(); /* Out of memory: the orders are far below a frame's limits. */
    send_from(channel, frame);
    evbuffer_free(frame);
    channel->ours = pair[0];
    channel->theirs = pair[1];
    bufferevent_setcb(channel->ours, on_written_to, on_read_from, NULL, channel);
    bufferevent_setwatermark(channel->ours, EV_READ, 0, BUFFERED);
    bufferevent_enable(channel->ours, EV_READ | EV_WRITE);
    event_active(channel->tell_opened, EV_TIMEOUT, 0);
}

static void on_closed(void *arg, const struct kube_reply *why)
{
    close_channel(arg, why);
}

static void on_tell_opened(evutil_socket_t fd, short what, void *arg)
{
    struct channel *channel = arg;

    channel->handlers->opened(channel->arg, channel->theirs);
}

static void on_tell_closed(evutil_socket_t fd, short what, void *arg)
{
    struct channel *channel = arg;

    attach_free(channel->attach);
    channel->attach = NULL;
    if (channel->ours)
        bufferevent_flush(channel->ours, EV_WRITE, BEV_FINISHED);
    channel->handlers->closed(channel->arg);
}

struct channel *channel_new(struct kube_api *api, struct ssl_ctx_st *trust, const char *pod,
                            const struct sandbox_spec *spec, const struct buf *filter,
                            struct channel_report *report, const struct channel_handlers *handlers,
                            void *arg)
{
    static const struct attach_handlers ours = {on_opened, on_received, on_drained, on_closed};
    struct channel *channel = xalloc(sizeof(*channel));

    *channel = (struct channel){
        api->base,
        spec,
        filter,
        report,
        handlers,
        arg,
        .frames = evbuffer_new(),
        .tell_opened = evtimer_new(api->base, on_tell_opened, channel),
        .tell_closed = evtimer_new(api->base, on_tell_closed, channel),
    };
    report->closed = false;
    random_hex(channel->keystream.key);
    channel->attach = attach_new(api, trust, pod, LOST_SECONDS, &ours, channel);
    return channel;
}

void channel_free(struct channel *channel)
{
    if (!channel)
        return;
    attach_free(channel->attach);
    if (channel->ours) {
        bufferevent_free(channel->ours);
        bufferevent_free(channel->theirs);
    }
    evbuffer_free(channel->frames);
    event_free(channel->tell_opened);
    event_free(channel->tell_closed);
    free(channel);
}

void channel_skip_output(struct channel *channel)
{
    channel->skipping = true;
    pace_reading(channel);
}

bool channel_is_silent(const struct channel *channel)
{
    return channel->attach && attach_silent_ms(channel->attach) > OVERDUE_MS;
}
