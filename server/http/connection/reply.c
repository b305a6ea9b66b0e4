#include "server/http/connection/internal.h"

#include "base/io/timer.h"
#include "server/http/problem.h"
#include "server/http/spool.h"
#include "server/http/tls.h"

#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <event2/event.h>
#include <event2/http.h>
#include <inttypes.h>
#include <string.h>

void connection_confirm(struct connection *connection, delivery_done *done, void *arg)
{
    connection->delivered = done;
    connection->delivered_arg = arg;
}

static void on_reply_sent(struct evhttp_request *raw, void *arg)
{
    struct connection *connection = arg;
    delivery_done *delivered = connection->delivered;
    struct evkeyvalq *headers = evhttp_request_get_output_headers(raw);

    connection->delivered = NULL;
    connection->skips_farewell = delivered && (evhttp_find_header(headers, "Content-Length") ||
                                               evhttp_find_header(headers, "Transfer-Encoding"));
    if (delivered)
        delivery_await(&connection->set->deliveries, bufferevent_get_base(connection->stream),
                       bufferevent_getfd(connection->stream), delivered, connection->delivered_arg);
    connection->set->busy--;
    arrival_await(connection);
    connection->set->changed(connection->set->arg);
}

static bool must_close(struct connection *connection)
{
    struct evkeyvalq *headers = evhttp_request_get_input_headers(connection->raw);
    const char *length = evhttp_find_header(headers, "Content-Length");
    bool has_body =
        (length && strcmp(length, "0") != 0) || evhttp_find_header(headers, "Transfer-Encoding");
    /* evhttp would take the body of these for the next request. */
    bool body_skipped =
        evhttp_request_get_command(connection->raw) & (EVHTTP_REQ_HEAD | EVHTTP_REQ_TRACE);

    return connection->set->releasing || connection_unread(connection) > MAX_HEAD ||
           (has_body && body_skipped);
}

/* With a `status` of 0, ends a streamed reply. The connection may be gone when this returns. */
static void end_reply(struct connection *connection, int status)
{
    struct bufferevent *stream = connection->stream;
    bool is_tls = connection_is_tls(connection);

    connection_stop_watching(connection);
    connection->phase = PHASE_REPLYING;
    evhttp_request_set_on_complete_cb(connection->raw, on_reply_sent, connection);
    bufferevent_incref(stream);
    if (status)
        evhttp_send_reply(connection->raw, status, status_phrase(status), NULL);
    else
        evhttp_send_reply_end(connection->raw);
    if (is_tls)
        tls_end_reply(stream);
    bufferevent_decref(stream);
}

void connection_reply(struct connection *connection, int status, struct buf *body)
{
    struct evhttp_request *raw = connection->raw;
    struct evkeyvalq *headers = evhttp_request_get_output_headers(raw);
    scoped_free char *length = xprintf("%zu", body->len);

    evhttp_add_header(headers, "Content-Length", length);
    if (must_close(connection))
        evhttp_add_header(headers, "Connection", "close");
    if (body->len && evhttp_request_get_command(raw) != EVHTTP_REQ_HEAD)
        spool_add(evhttp_request_get_output_buffer(raw), body,
                  connection->set->options->spool_directory);
    buf_free(body);
    /* The time that the handler took is not the reader's delay. */
    event_base_update_cache_time(bufferevent_get_base(connection->stream));
    end_reply(connection, status);
}

bool connection_stream_start(struct connection *connection, int status, int64_t size)
{
    struct evhttp_request *raw = connection->raw;
    struct evkeyvalq *headers = evhttp_request_get_output_headers(raw);
    scoped_free char *length = xprintf("%" PRId64, size);

    if (size >= 0)
        evhttp_add_header(headers, "Content-Length", length);
    /* HTTP/1.0 has no chunks, so only the close can end such a body. */
    if (size < 0)
        evhttp_remove_header(evhttp_request_get_input_headers(raw), "Connection");
    if (size < 0 || must_close(connection))
        evhttp_add_header(headers, "Connection", "close");
    evhttp_send_reply_start(raw, status, status_phrase(status));
    return evhttp_request_get_command(raw) != EVHTTP_REQ_HEAD;
}

static void on_piece_sent(struct evhttp_connection *http, void *arg)
{
    struct connection *connection = arg;
    void (*sent)(void *arg) = connection->sent;

    connection->sent = NULL;
    if (sent)
        sent(connection->sent_arg);
}

void connection_stream_write(struct connection *connection, struct buf *piece,
                             void (*sent)(void *arg), void *arg)
{
    struct evbuffer *bytes = evhttp_request_get_output_buffer(connection->raw);

    connection->sent = sent;
    connection->sent_arg = arg;
    spool_add(bytes, piece, connection->set->options->spool_directory);
    evhttp_send_reply_chunk_with_cb(connection->raw, bytes, on_piece_sent, connection);
}

void connection_stream_end(struct connection *connection)
{
    end_reply(connection, 0);
}

/* On a later turn of the loop, since the caller may be inside one of evhttp's calls. */
void connection_stream_cut(struct connection *connection)
{
    connection_stop_watching(connection);
    connection->link = NULL;
    timer_start(connection->deadline, 0);
}
