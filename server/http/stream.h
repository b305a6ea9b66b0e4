/* A reply of server-sent events, with heartbeats. A reader that falls behind is dropped. */
#pragma once

#include "server/http/request.h"

struct event_base;
struct stream;

/* Neither runs inside a call to a function below. */
struct stream_handlers {
    /* All that was sent has left. May be NULL. */
    void (*drained)(void *arg);
    /* The client has left or was dropped, or the server is stopping. The stream and its request
     * are freed when this returns, and may not be used. */
    void (*closed)(void *arg);
};

/* Takes the request, and answers 200. Returns NULL if no event can follow: the client has gone or
 * asked with HEAD, or the server is stopping. `handlers` must outlive the stream. */
struct stream *stream_start(struct event_base *base, struct request *request,
                            const struct stream_handlers *handlers, void *arg);
/* The same for a reply of another type, which has no heartbeats. Only stream_send_part() suits it.
 */
struct stream *stream_start_as(const char *type, struct event_base *base, struct request *request,
                               const struct stream_handlers *handlers, void *arg);
/* `id` may be 0 and `type` NULL, for none. Events with an id are the sender's to pace, by waiting
 * for `drained`. Of the others, 1 MiB may wait for the reader. */
void stream_send(struct stream *stream, int64_t id, const char *type, const char *data, size_t len);
/* Sends part of an event that the caller has framed, and paces. Nothing else may be sent while
 * there is `more` of it. */
void stream_send_part(struct stream *stream, const struct buf *part, bool more);
const struct request *stream_request(const struct stream *stream);
/* Whether `drained` is still to come. */
bool stream_busy(const struct stream *stream);
/* Each frees the stream and its request, and no handler follows. The first sends what is left; the
 * second shows the client a failure. */
void stream_end(struct stream *stream);
void stream_cut(struct stream *stream);
