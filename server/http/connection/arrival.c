#include "server/http/connection/internal.h"

#include "base/clock.h"
#include "base/io/timer.h"
#include "server/http/cluster/access.h"
#include "server/http/problem.h"
#include "server/http/tls.h"
#include "server/policy/callback_token.h"

#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <event2/event.h>
#include <event2/http.h>
#include <string.h>
#include <strings.h>
#include <sys/param.h>
#include <sys/socket.h>

/* Each time that this much arrives, a request gets another millisecond: 16 kB a second. */
#define BYTES_PER_MS 16
#define DOUBT_POLL_MS 25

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
    connection->received += connection_unread(connection) - offset;
    connection_set_held(connection, connection->received);
    while (connection->phase == PHASE_HEAD && offset < connection_unread(connection)) {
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
    return connection_unread(connection) > body_limit(connection) + MAX_HEAD;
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
    scan_input(connection, connection_unread(connection) - info->n_added);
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

void arrival_await(struct connection *connection)
{
    connection->phase = PHASE_IDLE;
    connection->received = 0;
    buf_free(&connection->line);
    buf_free(&connection->doubted);
    connection->deciding_read = 0;
    connection->is_callback = false;
    set_has_key(connection, false);
    timer_start(connection->deadline, connection->set->options->idle_ms);
    if (connection_unread(connection))
        scan_input(connection, 0);
}

static void discard_input(struct bufferevent *stream, void *arg)
{
    evbuffer_drain(bufferevent_get_input(stream), connection_unread(arg));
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
    connection_set_held(connection,
                        connection->held - MIN(connection->held, connection_unread(connection)));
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

void arrival_review(struct connection *connection)
{
    if (connection->phase == PHASE_BODY && connection->deciding_read)
        settle_doubt(connection);
    if (connection->phase <= PHASE_BODY)
        review_request(connection);
}

bool arrival_check_pace(struct connection *connection)
{
    size_t counted = connection->received < MAX_BODY ? connection->received : MAX_BODY;
    int64_t left = connection->started_ms + connection->set->options->stall_ms +
                   (int64_t)(counted / BYTES_PER_MS) - clock_monotonic_ms();
    struct error why;

    if (connection->phase != PHASE_HEAD && connection->phase != PHASE_BODY)
        return false;
    if (left > 0) {
        timer_start(connection->deadline, left);
    } else {
        error_set(&why, ERR_INVALID, "request_timeout", "the request arrived too slowly");
        refuse(connection, 408, &why);
    }
    return true;
}

void arrival_start(struct connection *connection)
{
    evbuffer_add_cb(bufferevent_get_input(connection->stream), on_input, connection);
    evbuffer_add_cb(bufferevent_get_output(connection->stream), on_output, connection);
    arrival_await(connection);
}

void arrival_end(struct connection *connection)
{
    evbuffer_remove_cb(bufferevent_get_input(connection->stream), on_input, connection);
    evbuffer_remove_cb(bufferevent_get_output(connection->stream), on_output, connection);
    buf_free(&connection->line);
    buf_free(&connection->doubted);
}
