#include "server/sandbox/kubernetes/channel.h"

#include "base/embedded.h"
#include "base/json/write.h"
#include "base/mem.h"
#include "server/sandbox/frame.h"
#include "server/sandbox/kubernetes/keystream.h"
#include "server/sandbox/layout.h"

#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <event2/event.h>
#include <stdio.h>
#include <sys/param.h>

/* The warden reports at least this often, since a node that dies closes no connection. */
#define REPORT_SECONDS 2
#define OVERDUE_MS 3500
#define LOST_SECONDS 15
/* Beyond this, bytes stay with whoever wrote them. */
#define BUFFERED (256 * KIB)
#define MAX_ERRORS (8 * KIB)

struct link {
    struct event_base *base;
    const struct sandbox_spec *spec;
    const struct buf *filter;
    struct link_report *report;
    const struct link_handlers *handlers;
    void *arg;

    struct attach *attach;
    struct keystream keystream;
    struct evbuffer *frames;
    struct bufferevent *ours, *theirs; /* A pair; NULL until it has opened. */
    bool skipping;
    /* The handlers run from here, as the stream cannot be freed from inside. */
    struct event *tell_opened, *tell_closed;
};

static void close_link(struct link *link, const struct api_reply *why)
{
    if (link->report->closed)
        return;
    link->report->closed = true;
    link->report->closure = *why;
    link->report->closure.body = (struct json){0};
    event_active(link->tell_closed, EV_TIMEOUT, 0);
}

static void keep_errors(struct link *link, const char *bytes, size_t len)
{
    struct buf *errors = &link->report->errors;

    buf_add(errors, bytes, MIN(len, MAX_ERRORS - errors->len));
}

static void take_frame(struct link *link, const struct frame *frame)
{
    struct link_report *report = link->report;
    struct json type = json_get(frame->header, "type");

    if (json_is(type, "output")) {
        if (!link->skipping)
            bufferevent_write(link->ours, frame->body, frame->body_len);
    } else if (json_is(type, "usage")) {
        cpu_meter_add(&report->cpu, json_double(json_get(frame->header, "cpu_seconds"), 0));
    } else if (json_is(type, "errors")) {
        keep_errors(link, frame->body, frame->body_len);
    } else if (json_is(type, "confined")) {
        report->limits_memory = json_true(json_get(frame->header, "memory"));
        report->limits_processes = json_true(json_get(frame->header, "processes"));
        report->limits_workspace = json_true(json_get(frame->header, "workspace"));
        report->counts_cpu = json_true(json_get(frame->header, "cpu"));
    } else if (json_is(type, "ended")) {
        report->worker_ended = true;
        report->out_of_memory = json_true(json_get(frame->header, "out_of_memory"));
        close_link(link, &(struct api_reply){.trouble = "the worker ended"});
    }
}

static void pace_reading(struct link *link)
{
    size_t unread = evbuffer_get_length(bufferevent_get_output(link->ours));

    if (!link->report->closed)
        attach_pause(link->attach, !link->skipping && unread >= BUFFERED);
}

static void on_received(void *arg, bool is_error_stream, const char *bytes, size_t len)
{
    struct link *link = arg;
    struct frame frame;
    struct error err;
    int found = 0;

    if (is_error_stream) {
        keep_errors(link, bytes, len);
        return;
    }
    if (link->report->closed)
        return;
    scoped_free char *plain = xmemdup(bytes, len);
    keystream_apply(&link->keystream, plain, len);
    evbuffer_add(link->frames, plain, len);
    while (!link->report->closed && (found = frame_peek(link->frames, &frame, &err)) > 0) {
        take_frame(link, &frame);
        evbuffer_drain(link->frames, frame.size);
    }
    if (found < 0)
        close_link(link, &(struct api_reply){.trouble = "the stream from the pod was garbled"});
    pace_reading(link);
}

static void send_from(struct link *link, struct evbuffer *bytes)
{
    size_t len = evbuffer_get_length(bytes);

    attach_send(link->attach, evbuffer_pullup(bytes, -1), len);
    evbuffer_drain(bytes, len);
}

static void on_drained(void *arg)
{
    struct link *link = arg;

    /* Left enabled at its watermark, it would call back without a pause. */
    if (link->report->closed || attach_is_full(link->attach)) {
        bufferevent_disable(link->ours, EV_READ);
        return;
    }
    send_from(link, bufferevent_get_input(link->ours));
    bufferevent_enable(link->ours, EV_READ);
}

static void on_written_to(struct bufferevent *ours, void *arg)
{
    on_drained(arg);
}

static void on_read_from(struct bufferevent *ours, void *arg)
{
    pace_reading(arg);
}

static void put_variable(void *out, const char *name, const char *value)
{
    json_put_str(out, name, value);
}

static void put_orders(struct buf *out, const struct link *link)
{
    const struct sandbox_spec *spec = link->spec;

    json_open(out, NULL, '{');
    json_put_str(out, "type", "orders");
    json_put_str(out, "key", link->keystream.key);
    json_put_int(out, "block", KEYSTREAM_BLOCK);
    json_put_int(out, "report_seconds", REPORT_SECONDS);
    json_put_int(out, "memory_mb", spec->memory_mb);
    json_put_int(out, "workspace_mb", spec->workspace_mb);
    json_put_int(out, "max_processes", spec->max_processes);
    json_open(out, "writable", '[');
    for (const char *const *path = layout_writable; *path; path++)
        json_put_str(out, NULL, *path);
    json_close(out, ']');
    json_open(out, "rlimits", '{');
    json_put_int(out, "RLIMIT_DATA", layout_data_mb(spec, true) * (int64_t)MIB);
    json_put_int(out, "RLIMIT_STACK", LAYOUT_STACK_MB * (int64_t)MIB);
    json_put_int(out, "RLIMIT_NOFILE", LAYOUT_OPEN_FILES);
    json_put_int(out, "RLIMIT_CORE", 0);
    json_close(out, '}');
    json_open(out, "environment", '{');
    json_put_str(out, "PWD", LAYOUT_WORKSPACE);
    layout_environment(spec, put_variable, out);
    json_close(out, '}');
    json_put_str(out, "boot", embedded_text(WORKER_BOOT));
    json_close(out, '}');
}

static void on_opened(void *arg)
{
    struct link *link = arg;
    scoped_buf struct buf orders = {0};
    struct evbuffer *frame = evbuffer_new();
    struct bufferevent *pair[2];
    struct error err;

    put_orders(&orders, link);
    if (frame_write(frame, json_of(&orders), link->filter->data, link->filter->len, &err) < 0 ||
        bufferevent_pair_new(link->base, 0, pair) < 0)
        abort(); /* Out of memory: the orders are far below a frame's limits. */
    send_from(link, frame);
    evbuffer_free(frame);
    link->ours = pair[0];
    link->theirs = pair[1];
    bufferevent_setcb(link->ours, on_written_to, on_read_from, NULL, link);
    bufferevent_setwatermark(link->ours, EV_READ, 0, BUFFERED);
    bufferevent_enable(link->ours, EV_READ | EV_WRITE);
    event_active(link->tell_opened, EV_TIMEOUT, 0);
}

static void on_closed(void *arg, const struct api_reply *why)
{
    close_link(arg, why);
}

static void on_tell_opened(evutil_socket_t fd, short what, void *arg)
{
    struct link *link = arg;

    link->handlers->opened(link->arg, link->theirs);
}

static void on_tell_closed(evutil_socket_t fd, short what, void *arg)
{
    struct link *link = arg;

    attach_free(link->attach);
    link->attach = NULL;
    if (link->ours)
        bufferevent_flush(link->ours, EV_WRITE, BEV_FINISHED);
    link->handlers->closed(link->arg);
}

struct link *link_new(struct api *api, struct ssl_ctx_st *trust, const char *pod,
                      const struct sandbox_spec *spec, const struct buf *filter,
                      struct link_report *report, const struct link_handlers *handlers, void *arg)
{
    static const struct attach_handlers ours = {on_opened, on_received, on_drained, on_closed};
    struct link *link = xalloc(sizeof(*link));

    *link = (struct link){
        api->base,
        spec,
        filter,
        report,
        handlers,
        arg,
        .frames = evbuffer_new(),
        .tell_opened = evtimer_new(api->base, on_tell_opened, link),
        .tell_closed = evtimer_new(api->base, on_tell_closed, link),
    };
    report->closed = false;
    random_hex(link->keystream.key);
    link->attach = attach_new(api, trust, pod, LOST_SECONDS, &ours, link);
    return link;
}

void link_free(struct link *link)
{
    if (!link)
        return;
    attach_free(link->attach);
    if (link->ours) {
        bufferevent_free(link->ours);
        bufferevent_free(link->theirs);
    }
    evbuffer_free(link->frames);
    event_free(link->tell_opened);
    event_free(link->tell_closed);
    free(link);
}

void link_skip_output(struct link *link)
{
    link->skipping = true;
    pace_reading(link);
}

bool link_is_silent(const struct link *link)
{
    return link->attach && attach_silent_ms(link->attach) > OVERDUE_MS;
}
