#include "server/http/stream.h"

#include "base/io/timer.h"
#include "server/http/connection/connection.h"

#include <event2/event.h>
#include <inttypes.h>

/* Well under the minute after which common proxies give up on a silent reply. */
#define HEARTBEAT_MS 15000
#define MAX_UNPACED MIB

struct stream {
    struct request *request;
    const struct stream_handlers *handlers;
    void *arg;
    struct event *flush, *heartbeat;
    struct buf waiting;
    size_t unpaced; /* Of `waiting`, the bytes of events without an id. */
    bool sending, in_event, has_heartbeats;
};

static void stream_free(struct stream *stream)
{
    request_free(stream->request);
    event_free(stream->flush);
    event_free(stream->heartbeat);
    buf_free(&stream->waiting);
    free(stream);
}

void stream_cut(struct stream *stream)
{
    if (stream->request->connection)
        connection_stream_cut(stream->request->connection);
    stream_free(stream);
}

static void drop(void *arg)
{
    struct stream *stream = arg;

    stream->handlers->closed(stream->arg);
    stream_cut(stream);
}

static void on_sent(void *arg)
{
    struct stream *stream = arg;

    stream->sending = false;
    event_active(stream->flush, 0, 0);
}

static void on_flush(evutil_socket_t fd, short what, void *arg)
{
    struct stream *stream = arg;

    if (stream->sending) {
        if (stream->unpaced > MAX_UNPACED)
            drop(stream);
    } else if (stream->waiting.len) {
        stream->sending = true;
        stream->unpaced = 0;
        request_stream_write(stream->request, &stream->waiting, on_sent, stream);
        timer_start(stream->heartbeat, HEARTBEAT_MS);
    } else if (stream->handlers->drained) {
        stream->handlers->drained(stream->arg);
    }
}

static void on_heartbeat(evutil_socket_t fd, short what, void *arg)
{
    struct stream *stream = arg;

    if (stream->in_event || !stream->has_heartbeats)
        return;
    /* No blank line follows, since some readers would take that for an empty event. */
    buf_puts(&stream->waiting, ": alive\n");
    event_active(stream->flush, 0, 0);
}

struct stream *stream_start_as(const char *type, struct event_base *base, struct request *request,
                               const struct stream_handlers *handlers, void *arg)
{
    struct stream *stream = xalloc(sizeof(*stream));
    struct error err;

    if (!request_hold(request, drop, stream)) {
        free(stream);
        error_set(&err, ERR_UNAVAILABLE, "shutting_down", "the server is shutting down");
        request_fail(request, &err);
        return NULL;
    }
    *stream = (struct stream){request, handlers, arg, event_new(base, -1, 0, on_flush, stream),
                              evtimer_new(base, on_heartbeat, stream)};
    request_set_header(request, "Content-Type", type);
    request_set_header(request, "Cache-Control", "no-store");
    request_set_header(request, "X-Content-Type-Options", "nosniff");
    request_set_header(request, "X-Accel-Buffering", "no");
    if (!connection_stream_start(request->connection, 200, -1)) {
        stream_end(stream);
        return NULL;
    }
    return stream;
}

struct stream *stream_start(struct event_base *base, struct request *request,
                            const struct stream_handlers *handlers, void *arg)
{
    struct stream *stream =
        stream_start_as("text/event-stream; charset=utf-8", base, request, handlers, arg);

    if (stream) {
        stream->has_heartbeats = true;
        on_heartbeat(-1, 0, stream);
    }
    return stream;
}

void stream_send(struct stream *stream, int64_t id, const char *type, const char *data, size_t len)
{
    struct buf *out = &stream->waiting;
    size_t before = out->len, line = 0;

    if (id)
        buf_printf(out, "id: %" PRId64 "\n", id);
    if (type)
        buf_printf(out, "event: %s\n", type);
    for (size_t at = 0; at <= len; at++) {
        if (at < len && data[at] != '\n' && data[at] != '\r')
            continue;
        buf_puts(out, "data: ");
        buf_add(out, data + line, at - line);
        buf_putc(out, '\n');
        line = at + 1;
    }
    buf_putc(out, '\n');
    if (!id)
        stream->unpaced += out->len - before;
    event_active(stream->flush, 0, 0);
}

void stream_send_part(struct stream *stream, const struct buf *part, bool more)
{
    buf_add(&stream->waiting, part->data, part->len);
    stream->in_event = more;
    event_active(stream->flush, 0, 0);
}

const struct request *stream_request(const struct stream *stream)
{
    return stream->request;
}

bool stream_busy(const struct stream *stream)
{
    return stream->sending || stream->waiting.len;
}

void stream_end(struct stream *stream)
{
    if (stream->waiting.len)
        request_stream_write(stream->request, &stream->waiting, NULL, NULL);
    connection_stream_end(stream->request->connection);
    stream_free(stream);
}
