#include "server/http/cluster/relay.h"

#include "base/clock.h"
#include "base/json/fields.h"
#include "base/mem.h"
#include "server/http/connection/connection.h"
#include "server/http/problem.h"
#include "server/http/router.h"

#include <event2/event.h>
#include <event2/http.h>
#include <event2/keyvalq_struct.h>
#include <string.h>
#include <strings.h>

/* So much of a reply may wait while as much again is being sent. One no larger is sent whole. */
#define WINDOW (128 * KIB)
#define ADVICE "each server's --advertise must lead to that server alone"

struct relay {
    struct peers *peers;
    struct request *request;
    relay_failed *failed;
    void *arg;
    char *url, *tls_key;
    struct peer_claim claim;
    struct http_transfer *transfer; /* NULL once it has ended. */
    struct event *flush;            /* libcurl's callbacks leave all to this. */
    int64_t heard_ms;

    int status;         /* 0 until the headers have come. */
    int64_t size;       /* -1 if it is not known. */
    struct buf headers; /* Name, NUL, value, NUL, and so on. */
    struct buf waiting;
    bool is_declined; /* The other server did nothing, and asks for the request again. */
    bool was_sent, started, sending, client_left;
    struct error fault; /* Of the transfer, if it has a code. */
};

/* Those of one connection, and those that each server sets for itself. */
static bool stays_behind(const char *name)
{
    for (const char *const *own =
             FIELDS("Connection", "Keep-Alive", "Proxy-Connection", "Proxy-Authorization", "TE",
                    "Trailer", "Transfer-Encoding", "Upgrade", "Expect", "Content-Length",
                    "X-Request-Id", PEER_HEADER);
         *own; own++)
        if (strcasecmp(name, *own) == 0)
            return true;
    return false;
}

static struct pending_notice *new_notice(const struct relay *relay)
{
    return notice_new(relay->peers, &(struct peer){relay->url, relay->tls_key},
                      relay->claim.exchange, relay->request->id);
}

static void relay_free(struct relay *relay)
{
    http_cancel(relay->transfer);
    event_free(relay->flush);
    buf_free(&relay->headers);
    buf_free(&relay->waiting);
    free(relay->url);
    free(relay->tls_key);
    free(relay);
}

bool relay_was_sent(const struct relay *relay)
{
    return relay->transfer ? http_may_have_sent(relay->transfer) : relay->was_sent;
}

static void break_off(struct relay *relay, const struct error *cause)
{
    struct request *request = relay->request;
    const struct relay was = *relay;
    const struct error why = *cause;
    bool may_have_acted = relay_was_sent(relay) && !relay->is_declined;

    if (may_have_acted && request->route->confirms_delivery)
        notice_send(new_notice(relay),
                    relay->client_left ? NOTICE_CLIENT_LEFT : NOTICE_UNDELIVERED);
    relay_free(relay);
    if (!was.started) {
        if (request->connection)
            connection_unwatch(request->connection);
        was.failed(was.arg, may_have_acted, &why);
        return;
    }
    if (request->connection)
        connection_stream_cut(request->connection);
    request_free(request);
}

void relay_abandon(struct relay *relay, const struct error *why)
{
    if (relay->transfer)
        break_off(relay, why);
}

static void on_client_left(void *arg)
{
    struct relay *relay = arg;
    struct error err;

    /* This also comes when the server closes its connections, by which time it has let go. */
    relay->client_left = !relay->claim.let_go;
    error_set(&err, ERR_INVALID, "invalid_request", "the client has left");
    break_off(relay, &err);
}

static void start_reply(struct relay *relay)
{
    struct request *request = relay->request;
    const char *name = buf_str(&relay->headers), *end = name + relay->headers.len;

    while (name < end) {
        const char *value = name + strlen(name) + 1;
        request_set_header(request, name, value);
        name = value + strlen(value) + 1;
    }
    relay->started = true;
    request->status = relay->status;
    request->was_forwarded = true;
    /* Only a refusal can come while the body is still being sent. */
    if (relay->status == 200)
        connection_drop_body(request->connection);
    connection_stream_start(request->connection, relay->status, relay->size);
}

static void finish(struct relay *relay)
{
    struct request *request = relay->request;

    if (request->route->confirms_delivery)
        connection_confirm(request->connection, notice_delivery, new_notice(relay));
    relay_free(relay);
    connection_stream_end(request->connection);
    request_free(request);
}

static void on_piece_sent(void *arg)
{
    struct relay *relay = arg;

    relay->sending = false;
    event_active(relay->flush, 0, 0);
}

static void on_flush(evutil_socket_t fd, short what, void *arg)
{
    struct relay *relay = arg;
    bool is_small = relay->size >= 0 && relay->size <= (int64_t)WINDOW;

    if (relay->fault.code && (!relay->started || (!relay->sending && !relay->waiting.len))) {
        break_off(relay, &relay->fault);
        return;
    }
    if (relay->sending || (relay->transfer && (is_small || relay->is_declined)))
        return;
    if (!relay->started)
        start_reply(relay);
    if (relay->waiting.len) {
        relay->sending = true;
        relay->heard_ms = clock_monotonic_ms();
        connection_stream_write(relay->request->connection, &relay->waiting, on_piece_sent, relay);
    }
    if (relay->transfer)
        http_resume(relay->transfer);
    else if (!relay->fault.code)
        finish(relay);
}

static bool has_header(struct http_transfer *transfer, const char *name, const char *value)
{
    const char *found = http_response_header(transfer, name);

    return found && strcmp(found, value) == 0;
}

/* A peer that refuses a request while it is still arriving has read neither its claim nor its id.
 */
static bool is_from_peer(const struct relay *relay, struct http_transfer *transfer)
{
    return has_header(transfer, PEER_HEADER, relay->claim.exchange) ||
           (http_status(transfer) >= 400 && has_header(transfer, "Content-Type", PROBLEM_TYPE) &&
            !has_header(transfer, "X-Request-Id", relay->request->id));
}

static void on_head(void *arg, struct http_transfer *transfer)
{
    struct relay *relay = arg;
    const char *length = http_response_header(transfer, "Content-Length");

    relay->status = http_status(transfer);
    relay->size = length ? strtoll(length, NULL, 10) : -1;
    if (is_from_peer(relay, transfer))
        relay->is_declined = relay->status == 503 && has_header(transfer, RETRY_HEADER, "true");
    else
        error_set(&relay->fault, ERR_UNAVAILABLE, "not_held",
                  "%s answered with %d, but is no server of this database; " ADVICE, relay->url,
                  relay->status);
    relay->heard_ms = clock_monotonic_ms();
    for (const char *name = NULL, *value = NULL; http_next_header(transfer, &name, &value);)
        if (!stays_behind(name))
            buf_printf(&relay->headers, "%s%c%s%c", name, 0, value, 0);
    event_active(relay->flush, 0, 0);
}

static bool on_data(void *arg, struct http_transfer *transfer, const char *bytes, size_t len)
{
    struct relay *relay = arg;

    relay->heard_ms = clock_monotonic_ms();
    if (relay->is_declined)
        return true;
    buf_add(&relay->waiting, bytes, len);
    if (relay->waiting.len > WINDOW)
        http_pause(transfer);
    event_active(relay->flush, 0, 0);
    return true;
}

static void on_done(void *arg, struct http_transfer *transfer, const struct error *err)
{
    struct relay *relay = arg;

    relay->was_sent = http_may_have_sent(transfer);
    relay->transfer = NULL;
    if (relay->is_declined)
        error_set(&relay->fault, ERR_UNAVAILABLE, "not_held",
                  "%s cannot serve it now; if that lasts, " ADVICE, relay->url);
    else if (err && !relay->fault.code)
        error_set(&relay->fault, ERR_UNAVAILABLE, err->code, "%s: %s", relay->url, err->message);
    event_active(relay->flush, 0, 0);
}

/* evhttp lets through some bytes that no URL may hold. */
static void add_escaped(struct buf *out, const char *text)
{
    for (const unsigned char *at = (const unsigned char *)text; *at; at++) {
        if (*at <= ' ' || *at > '~')
            buf_printf(out, "%%%02X", *at);
        else
            buf_putc(out, (char)*at);
    }
}

static char *target_of(const struct request *request)
{
    const struct evhttp_uri *uri = evhttp_request_get_evhttp_uri(request->raw);
    struct buf target = {0};

    add_escaped(&target, evhttp_uri_get_path(uri));
    if (evhttp_uri_get_query(uri)) {
        buf_putc(&target, '?');
        add_escaped(&target, evhttp_uri_get_query(uri));
    }
    return buf_take(&target);
}

/* To libcurl, "Name;" is an empty header, and "Name:" leaves out one that it would add. */
static char **headers_of(const struct request *request)
{
    const struct evkeyval *header;
    char **lines = NULL;
    size_t count = 0;

    TAILQ_FOREACH (header, evhttp_request_get_input_headers(request->raw), next) {
        const char *value = header->value + strspn(header->value, " \t");
        if (!stays_behind(header->key) && !strpbrk(header->key, " \t;") && !strpbrk(value, "\r\n"))
            *array_push(lines, count) =
                *value ? xprintf("%s: %s", header->key, value) : xprintf("%s;", header->key);
    }
    for (const char *const *name = FIELDS("Host", "Accept", "Content-Type", "User-Agent"); *name;
         name++)
        if (!request_header(request, *name))
            *array_push(lines, count) = xprintf("%s:", *name);
    *array_push(lines, count) = NULL;
    return lines;
}

struct relay *relay_start(struct event_base *base, struct peers *peers, const struct peer *holder,
                          struct request *request, relay_failed *failed, void *arg)
{
    static const struct http_handlers handlers = {on_data, on_done, on_head};
    struct relay *relay =
        xnew(struct relay, peers, request, failed, arg, xstrdup(holder->url),
             xstrdup(holder->tls_key), {.over_tls = request->over_tls, .let_go = request->let_go},
             .heard_ms = clock_monotonic_ms());
    scoped_free char *target = target_of(request);
    scoped_free char **headers = headers_of(request);
    struct http_outgoing message = {request->method, target, (const char *const *)headers,
                                    .borrows_body = true};

    message.body = request_body(request, &message.body_len);
    id_new("fwd", relay->claim.exchange);
    relay->flush = event_new(base, -1, 0, on_flush, relay);
    relay->transfer =
        peers_send(peers, holder, &relay->claim, request->id, &message, &handlers, relay);
    for (char **line = headers; *line; line++)
        free(*line);
    connection_watch(request->connection, on_client_left, relay);
    return relay;
}

const char *relay_url(const struct relay *relay)
{
    return relay->url;
}

int64_t relay_silence_ms(const struct relay *relay)
{
    return relay->waiting.len > WINDOW ? 0 : clock_monotonic_ms() - relay->heard_ms;
}

void relay_let_go(struct relay *relay)
{
    relay->claim.let_go = true;
    if (relay->transfer)
        notice_send(new_notice(relay), NOTICE_LET_GO);
}
