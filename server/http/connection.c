#include "server/http/connection.h"

#include "base/clock.h"
#include "base/io/timer.h"
#include "server/http/cluster/access.h"
#include "server/http/problem.h"
#include "server/http/spool.h"
#include "server/http/tls.h"
#include "server/policy/callback_token.h"

#include <errno.h>
#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <event2/event.h>
#include <event2/http.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>
#include <sys/param.h>
#include <sys/socket.h>

/* Each time that this much arrives, a request gets another millisecond: 16 kB a second. */
#define BYTES_PER_MS 16
#define ADDRESS_SIZE 24
#define DOUBT_POLL_MS 25

enum phase {
    PHASE_IDLE,
    PHASE_HEAD,
    PHASE_BODY,
    PHASE_HANDLING,
    PHASE_REPLYING,
    PHASE_REFUSED, /* Taken from evhttp. Input is discarded, so that the client gets to read. */
};

struct connection {
    LIST_ENTRY(connection) entry;
    struct connections *set;
    struct bufferevent *stream;
    struct evhttp_connection *http; /* NULL until adopted. */
    struct event *review;           /* Does what cannot be done from inside evhttp's calls. */
    struct event *deadline;
    enum phase phase;

    /* The request that is being read. */
    int64_t started_ms;
    size_t received;
    size_t held; /* Its share of the set's `arriving`. */
    struct buf line;
    bool has_key, is_callback;
    struct caller caller; /* If it has. */
    /* Headers with keys that another server may just have made, each ended by a NUL; and the read
     * of cluster/access.h that will tell, once they are all there. */
    struct buf doubted;
    int64_t deciding_read;

    /* The request that is being handled. */
    struct evhttp_request *raw;
    struct connection **link;
    struct event *hangup;
    void (*release)(void *arg);
    void *release_arg;
    bool is_watched;         /* And not held. */
    void (*sent)(void *arg); /* For a piece of a streamed reply. */
    void *sent_arg;
    delivery_done *delivered;
    void *delivered_arg;
    bool skips_farewell; /* TLS's. Left unread, it would have a reset overtake the reply's ACK. */
};

static const char *address_of(const struct evhttp_connection *http, char out[ADDRESS_SIZE])
{
    snprintf(out, ADDRESS_SIZE, "%p", (const void *)http);
    return out;
}

static size_t unread(struct connection *connection)
{
    return evbuffer_get_length(bufferevent_get_input(connection->stream));
}

bool connection_is_tls(const struct connection *connection)
{
    return connection->set->options->tls;
}

struct offload *connection_pool(const struct connection *connection)
{
    return connection->set->options->pool;
}

static void set_held(struct connection *connection, size_t held)
{
    connection->set->arriving += held - connection->held;
    connection->held = held;
}

static size_t body_limit(const struct connection *connection)
{
    if (connection->is_callback)
        return MAX_CALLBACK_BODY;
    return connection->has_key || connection->deciding_read ? MAX_BODY : MAX_ANONYMOUS_BODY;
}

static void set_has_key(struct connection *connection, bool has_key)
{
    connection->has_key = has_key;
    evhttp_connection_set_max_body_size(connection->http, (ev_ssize_t)body_limit(connection));
}

/* NULL if the line is another header's. */
static const char *header_value(const char *line, const char *name)
{
    size_t len = strlen(name);

    if (strncasecmp(line, name, len) != 0 || line[len] != ':')
        return NULL;
    return line + len + 1 + strspn(line + len + 1, " \t");
}

static bool identifies(const struct auth *auth, const char *line, struct caller *caller)
{
    const char *key = header_value(line, "Authorization"), *cookie = header_value(line, "Cookie");
    const char *token = header_value(line, TOKEN_HEADER), *bare = header_value(line, KEY_HEADER);
    struct error ignored;
    char run[ID_SIZE];

    return (key && auth_identify(auth, key, caller, &ignored) == 0) ||
           (cookie && auth_identify_cookie(auth, cookie, caller, &ignored) == 0) ||
           (bare && auth_identify_key(auth, bare, caller, &ignored) == 0) ||
           (token && auth_identify_token(auth, token, caller, run, &ignored) == 0);
}

static bool offers_key(const char *line)
{
    return header_value(line, "Authorization") || header_value(line, "Cookie") ||
           header_value(line, TOKEN_HEADER) || header_value(line, KEY_HEADER);
}

/* Until it is known whether the key is good, the body may be as large as if it were. */
static void start_doubting(struct connection *connection)
{
    if (connection->has_key || !connection->doubted.len)
        return;
    connection->deciding_read = access_ask(connection->set->options->auth->access);
    set_has_key(connection, false);
    timer_start(connection->review, DOUBT_POLL_MS);
}

static void settle_doubt(struct connection *connection)
{
    const struct auth *auth = connection->set->options->auth;
    const struct buf *lines = &connection->doubted;
    bool has_key = false;

    if (!access_has(auth->access, connection->deciding_read)) {
        timer_start(connection->review, DOUBT_POLL_MS);
        return;
    }
    for (size_t at = 0; at < lines->len && !has_key; at += strlen(lines->data + at) + 1)
        has_key = identifies(auth, lines->data + at, &connection->caller);
    connection->deciding_read = 0;
    set_has_key(connection, has_key);
    /* evhttp looks at its limit when it reads. */
    bufferevent_trigger(connection->stream, EV_READ,
                        BEV_TRIG_IGNORE_WATERMARKS | BEV_TRIG_DEFER_CALLBACKS);
}

/* evhttp reads a body before it shows any header, so the key is picked out of the passing bytes.
 * This only raises the body limit: the router decides who the caller is. */
static void scan_line(struct connection *connection)
{
    static const char callback[] = "POST " CALLBACK_PATH;
    struct buf *line = &connection->line;

    while (line->len && strchr("\r \t", line->data[line->len - 1]))
        buf_truncate(line, line->len - 1);
    if (!line->len) {
        connection->phase = PHASE_BODY;
        start_doubting(connection);
    } else if (strncmp(line->data, callback, strlen(callback)) == 0) {
        connection->is_callback = true;
        set_has_key(connection, false);
    } else if (identifies(connection->set->options->auth, line->data, &connection->caller)) {
        set_has_key(connection, true);
    } else if (connection->set->options->auth->access && offers_key(line->data)) {
        buf_add(&connection->doubted, line->data, strlen(line->data) + 1);
    }
    buf_free(line);
}

/* Takes note of the input from `offset` on, before evhttp consumes it. */
static void scan_input(struct connection *connection, size_t offset)
{
    struct evbuffer *input = bufferevent_get_input(connection->stream);
    struct evbuffer_ptr at;
    char bytes[1024];

    if (connection->phase == PHASE_IDLE) {
        connection->phase = PHASE_HEAD;
        connection->started_ms = clock_monotonic_ms();
        timer_start(connection->deadline, connection->set->options->stall_ms);
    }
    connection->received += unread(connection) - offset;
    set_held(connection, connection->received);
    while (connection->phase == PHASE_HEAD && offset < unread(connection)) {
        evbuffer_ptr_set(input, &at, offset, EVBUFFER_PTR_SET);
        ev_ssize_t got = evbuffer_copyout_from(input, &at, bytes, sizeof(bytes));
        if (got <= 0)
            break;
        const char *newline = memchr(bytes, '\n', (size_t)got);
        size_t len = newline ? (size_t)(newline - bytes) : (size_t)got;
        buf_add(&connection->line, bytes, len);
        offset += len + (newline != NULL);
        if (newline)
            scan_line(connection);
    }
}

/* evhttp puts no limit on the line that gives a chunk's size. */
static bool is_flooded(struct connection *connection)
{
    return unread(connection) > body_limit(connection) + MAX_HEAD;
}

/* Small requests are always let in, and one large one of each project, so that nobody can be shut
 * out. */
static bool lacks_room(const struct connection *connection)
{
    const size_t small = MAX_HEAD + MAX_ANONYMOUS_BODY;
    const struct connection *other;

    if (connection->set->arriving <= MAX_ARRIVING || connection->received <= small)
        return false;
    LIST_FOREACH (other, &connection->set->all, entry)
        if (other != connection && other->held > small &&
            strcmp(other->caller.project, connection->caller.project) == 0)
            return true;
    return !connection->has_key;
}

static void on_input(struct evbuffer *input, const struct evbuffer_cb_info *info, void *arg)
{
    struct connection *connection = arg;

    if (!info->n_added || connection->phase > PHASE_BODY)
        return;
    scan_input(connection, unread(connection) - info->n_added);
    if (is_flooded(connection) || lacks_room(connection))
        event_active(connection->review, EV_TIMEOUT, 0);
}

/* Output while a request is being read is evhttp's own: "100 Continue", or an error page. */
static void on_output(struct evbuffer *output, const struct evbuffer_cb_info *info, void *arg)
{
    struct connection *connection = arg;

    if (info->n_added && connection->phase <= PHASE_BODY)
        event_active(connection->review, EV_TIMEOUT, 0);
}

static void await_request(struct connection *connection)
{
    connection->phase = PHASE_IDLE;
    connection->received = 0;
    buf_free(&connection->line);
    buf_free(&connection->doubted);
    connection->deciding_read = 0;
    connection->is_callback = false;
    set_has_key(connection, false);
    timer_start(connection->deadline, connection->set->options->idle_ms);
    if (unread(connection))
        scan_input(connection, 0);
}

static void discard_input(struct bufferevent *stream, void *arg)
{
    evbuffer_drain(bufferevent_get_input(stream), unread(arg));
}

static void on_refusal_sent(struct bufferevent *stream, void *arg)
{
    if (connection_is_tls(arg))
        tls_finish(stream);
    shutdown(bufferevent_getfd(stream), SHUT_WR);
    bufferevent_enable(stream, EV_READ);
}

static void on_refusal_event(struct bufferevent *stream, short what, void *arg)
{
    struct connection *connection = arg;
    bool unsent = evbuffer_get_length(bufferevent_get_output(stream)) > 0;

    if (!(unsent && (what & BEV_EVENT_EOF)))
        evhttp_connection_free(connection->http);
}

/* Answers in place of whatever evhttp was about to send, and then closes. */
static void refuse(struct connection *connection, int status, const struct error *why)
{
    struct evbuffer *output = bufferevent_get_output(connection->stream);
    scoped_buf struct buf body = {0};
    char id[REQUEST_ID_SIZE];

    connection->phase = PHASE_REFUSED;
    /* Chunks that evhttp has taken stay with it until the connection closes. */
    set_held(connection, connection->held - MIN(connection->held, unread(connection)));
    request_id_choose(NULL, id);
    request_log(
        &(struct request_summary){id, .status = status, .started_ms = connection->started_ms});
    problem_write(&body, status, why, id);
    evbuffer_unfreeze(output, 1);
    evbuffer_drain(output, evbuffer_get_length(output));
    /* As it was: only a plain socket's stream keeps it frozen. */
    if (!connection_is_tls(connection))
        evbuffer_freeze(output, 1);
    evbuffer_add_printf(output,
                        "HTTP/1.1 %d %s\r\nContent-Type: " PROBLEM_TYPE "\r\n"
                        "Content-Length: %zu\r\nX-Request-Id: %s\r\n%sConnection: close\r\n\r\n%s",
                        status, status_phrase(status), body.len, id,
                        status == 401 ? "WWW-Authenticate: Bearer\r\n" : "", body.data);
    discard_input(connection->stream, connection);
    bufferevent_setcb(connection->stream, discard_input, on_refusal_sent, on_refusal_event,
                      connection);
    bufferevent_enable(connection->stream, EV_READ | EV_WRITE);
    timer_start(connection->deadline, connection->set->options->stall_ms);
}

/* The status of the reply that waits to be sent, or 0. */
static int pending_status(struct connection *connection)
{
    char start[sizeof("HTTP/1.1 200")] = "";
    const size_t skip = strlen("HTTP/1.1 ");
    const unsigned char *bytes =
        evbuffer_pullup(bufferevent_get_output(connection->stream), sizeof(start) - 1);

    if (bytes)
        memcpy(start, bytes, sizeof(start) - 1);
    return strncmp(start, "HTTP/", 5) == 0 ? (int)strtol(start + skip, NULL, 10) : 0;
}

static void review_request(struct connection *connection)
{
    int status = is_flooded(connection) ? 413 : pending_status(connection);
    struct error why;
    bool acceptable = status == 0 || status == 100;

    if (acceptable && !lacks_room(connection))
        return;
    if (acceptable)
        error_set(&why, ERR_UNAVAILABLE, "server_busy",
                  "too many large requests are arriving at once; try again shortly");
    else if (status == 413 && (connection->has_key || connection->is_callback))
        error_set(&why, ERR_TOO_LARGE, "too_large", "the request's body is larger than %zu MiB",
                  body_limit(connection) / MIB);
    else if (status == 413) /* Also if its key is in doubt: no key would let it pass. */
        error_set(&why, ERR_UNAUTHORIZED, "unauthorized",
                  "send a valid key in the header \"Authorization: Bearer KEY\"; without one, a "
                  "body may have at most %zu KiB",
                  MAX_ANONYMOUS_BODY / KIB);
    else if (connection->phase == PHASE_HEAD && connection->received > MAX_HEAD)
        error_set(&why, ERR_TOO_LARGE, "too_large",
                  "the request's line and headers are larger than %zu KiB", MAX_HEAD / KIB);
    else
        error_set(&why, ERR_INVALID, "invalid_request",
                  "the request is not well-formed HTTP/1.1 with at most %zu KiB of headers",
                  MAX_HEAD / KIB);
    refuse(connection, problem_status(&why), &why);
}

static void on_deadline(evutil_socket_t fd, short what, void *arg)
{
    struct connection *connection = arg;
    size_t counted = connection->received < MAX_BODY ? connection->received : MAX_BODY;
    int64_t left = connection->started_ms + connection->set->options->stall_ms +
                   (int64_t)(counted / BYTES_PER_MS) - clock_monotonic_ms();
    struct error why;

    if (connection->phase != PHASE_HEAD && connection->phase != PHASE_BODY) {
        evhttp_connection_free(connection->http);
    } else if (left > 0) {
        timer_start(connection->deadline, left);
    } else {
        error_set(&why, ERR_INVALID, "request_timeout", "the request arrived too slowly");
        refuse(connection, 408, &why);
    }
}

void connection_unwatch(struct connection *connection)
{
    if (connection->hangup)
        event_free(connection->hangup);
    connection->hangup = NULL;
    connection->release = NULL;
    connection->sent = NULL;
    connection->is_watched = false;
}

static void stop_watching(struct connection *connection)
{
    connection_unwatch(connection);
    set_held(connection, 0);
}

static void end_hold(struct connection *connection)
{
    void (*release)(void *arg) = connection->release;

    stop_watching(connection);
    if (release)
        release(connection->release_arg);
}

static void connection_free(struct connection *connection)
{
    if (connection->delivered)
        connection->delivered(connection->delivered_arg, false);
    evbuffer_remove_cb(bufferevent_get_input(connection->stream), on_input, connection);
    evbuffer_remove_cb(bufferevent_get_output(connection->stream), on_output, connection);
    bufferevent_decref(connection->stream);
    event_free(connection->review);
    event_free(connection->deadline);
    buf_free(&connection->line);
    buf_free(&connection->doubted);
    set_held(connection, 0);
    LIST_REMOVE(connection, entry);
    connection->set->count--;
    free(connection);
}

static void on_close(struct evhttp_connection *http, void *arg)
{
    struct connection *connection = arg;
    struct connections *set = connection->set;
    char address[ADDRESS_SIZE];

    if (connection_is_tls(connection) && connection->phase == PHASE_IDLE &&
        !connection->skips_farewell)
        tls_finish(connection->stream);
    if (connection->phase == PHASE_HANDLING) {
        /* evhttp frees an unanswered request only while it is still attached. */
        if (!evhttp_request_get_connection(connection->raw))
            evhttp_request_free(connection->raw);
        if (connection->link)
            *connection->link = NULL;
        end_hold(connection);
    }
    if (connection->phase == PHASE_HANDLING || connection->phase == PHASE_REPLYING)
        set->busy--;
    map_remove(&set->by_address, address_of(http, address));
    connection_free(connection);
    set->changed(set->arg);
}

/* evhttp 2.1 does not announce a connection, but makes it the argument of the stream's callbacks.
 * This runs before the loop next polls, and so before any input. */
static void adopt(struct connection *connection)
{
    struct timeval stall = clock_timeval(connection->set->options->stall_ms);
    char address[ADDRESS_SIZE];
    void *http = NULL;

    bufferevent_getcb(connection->stream, NULL, NULL, NULL, &http);
    if (!http) {
        connection_free(connection);
        return;
    }
    connection->http = http;
    map_put(&connection->set->by_address, address_of(http, address), connection);
    evhttp_connection_set_closecb(http, on_close, connection);
    evbuffer_add_cb(bufferevent_get_input(connection->stream), on_input, connection);
    evbuffer_add_cb(bufferevent_get_output(connection->stream), on_output, connection);
    bufferevent_set_timeouts(connection->stream, NULL, &stall);
    await_request(connection);
    if (connection_is_tls(connection)) /* For the handshake. */
        timer_start(connection->deadline, connection->set->options->stall_ms);
}

static void on_review(evutil_socket_t fd, short what, void *arg)
{
    struct connection *connection = arg;

    if (connection->phase == PHASE_BODY && connection->deciding_read)
        settle_doubt(connection);
    if (!connection->http)
        adopt(connection);
    else if (connection->phase <= PHASE_BODY)
        review_request(connection);
}

struct bufferevent *connections_accept(struct connections *set, struct event_base *base)
{
    struct connection *connection = xnew(struct connection, .set = set);

    connection->stream = set->options->tls
                             ? tls_accept(set->options->tls, base)
                             : bufferevent_socket_new(base, -1, BEV_OPT_CLOSE_ON_FREE);
    connection->review = evtimer_new(base, on_review, connection);
    connection->deadline = evtimer_new(base, on_deadline, connection);
    if (!connection->stream || !connection->review || !connection->deadline)
        abort(); /* Out of memory: see base/mem.h. */
    bufferevent_incref(connection->stream);
    LIST_INSERT_HEAD(&set->all, connection, entry);
    set->count++;
    event_active(connection->review, EV_TIMEOUT, 0);
    return connection->stream;
}

void connections_release(struct connections *set)
{
    struct connection *connection;

    set->releasing = true;
    LIST_FOREACH (connection, &set->all, entry)
        if (!connection->is_watched)
            end_hold(connection);
}

void connections_free(struct connections *set)
{
    for (struct connection *at = LIST_FIRST(&set->all), *next; at; at = next) {
        next = LIST_NEXT(at, entry);
        connection_free(at);
    }
    deliveries_end(&set->deliveries);
    map_free(&set->by_address);
}

void connection_begin(struct connections *set, struct evhttp_request *raw, struct connection **link)
{
    char address[ADDRESS_SIZE];
    struct connection *connection =
        map_get(&set->by_address, address_of(evhttp_request_get_connection(raw), address));

    connection->phase = PHASE_HANDLING;
    connection->raw = raw;
    connection->link = link;
    *link = connection;
    evtimer_del(connection->deadline);
    set->busy++;
}

static void on_readable(evutil_socket_t fd, short what, void *arg)
{
    struct connection *connection = arg;
    char byte;
    ssize_t got = connection_is_tls(connection) ? tls_look_ahead(connection->stream)
                                                : recv(fd, &byte, 1, MSG_PEEK | MSG_DONTWAIT);

    /* A pipelined request hides any hangup behind it, so that hold runs its course. */
    if (got > 0)
        event_del(connection->hangup);
    else if (got == 0 || errno != EAGAIN)
        end_hold(connection);
}

static void watch_for_hangup(struct connection *connection, void (*release)(void *arg), void *arg)
{
    connection->release = release;
    connection->release_arg = arg;
    connection->hangup =
        event_new(bufferevent_get_base(connection->stream), bufferevent_getfd(connection->stream),
                  EV_READ | EV_PERSIST, on_readable, connection);
    event_add(connection->hangup, NULL);
}

bool connection_hold(struct connection *connection, void (*release)(void *arg), void *arg)
{
    if (connection->set->releasing)
        return false;
    set_held(connection, 0);
    watch_for_hangup(connection, release, arg);
    return true;
}

void connection_watch(struct connection *connection, void (*left)(void *arg), void *arg)
{
    connection->is_watched = true;
    watch_for_hangup(connection, left, arg);
}

void connection_drop_body(struct connection *connection)
{
    struct evbuffer *body = evhttp_request_get_input_buffer(connection->raw);

    evbuffer_drain(body, evbuffer_get_length(body));
    set_held(connection, 0);
}

void connection_release(struct connection *connection)
{
    if (!connection->is_watched)
        end_hold(connection);
}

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
    await_request(connection);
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

    return connection->set->releasing || unread(connection) > MAX_HEAD ||
           (has_body && body_skipped);
}

/* With a `status` of 0, ends a streamed reply. The connection may be gone when this returns. */
static void end_reply(struct connection *connection, int status)
{
    struct bufferevent *stream = connection->stream;
    bool is_tls = connection_is_tls(connection);

    stop_watching(connection);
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
    stop_watching(connection);
    connection->link = NULL;
    timer_start(connection->deadline, 0);
}
