#include "server/http/cluster/peers.h"

#include "base/base64.h"
#include "base/io/timer.h"
#include "base/json/write.h"
#include "base/mem.h"

#include <event2/event.h>
#include <stdio.h>
#include <string.h>

#define NOTICE_TIMEOUT_MS 3000
/* Longer than a forwarder waits for its client's acknowledgement. */
#define NOTICE_PATIENCE_MS 12000

struct pending_notice {
    LIST_ENTRY(pending_notice) link;
    struct peers *peers;
    char *url, *tls_key, *request_id;
    struct peer_claim claim;
    struct http_transfer *transfer;
};

/* What the holder has heard, or waits to hear, of a forwarded request. */
struct exchange {
    LIST_ENTRY(exchange) link;
    struct peers *peers;
    char name[ID_SIZE];
    bool is_let_go, has_ended;
    enum delivery_outcome outcome;
    struct event *timer;
    delivery_done *done; /* NULL until it is awaited. */
    void *arg;
};

struct peers {
    struct event_base *base;
    struct http_client *client;
    char secret[DIGEST_SIZE];
    LIST_HEAD(, pending_notice) notices;
    void (*quiet)(void *arg);
    void *arg;
    LIST_HEAD(, exchange) exchanges;
    struct map exchanges_by_name;
};

struct peers *peers_new(struct event_base *base, const char *secret, void (*quiet)(void *arg),
                        void *arg)
{
    struct peers *peers =
        xnew(struct peers, base, http_client_new(base), .quiet = quiet, .arg = arg);

    snprintf(peers->secret, sizeof(peers->secret), "%s", secret);
    return peers;
}

static void notice_free(struct pending_notice *pending)
{
    LIST_REMOVE(pending, link);
    free(pending->url);
    free(pending->tls_key);
    free(pending->request_id);
    free(pending);
}

void peers_free(struct peers *peers)
{
    for (struct pending_notice *at = LIST_FIRST(&peers->notices), *next; at; at = next) {
        next = LIST_NEXT(at, link);
        http_cancel(at->transfer);
        notice_free(at);
    }
    http_client_free(peers->client);
    free(peers);
}

static char *claim_header(const struct peers *peers, const struct peer_claim *claim,
                          const char *request_id)
{
    scoped_buf struct buf plain = {0}, encrypted = {0}, header = {0};

    json_open(&plain, NULL, '{');
    json_put_str(&plain, "exchange", claim->exchange);
    json_put_int(&plain, "notice", claim->notice);
    json_put_bool(&plain, "over_tls", claim->over_tls);
    json_put_bool(&plain, "let_go", claim->let_go);
    json_close(&plain, '}');
    aead_encrypt(peers->secret, request_id, &plain, &encrypted);
    buf_puts(&header, PEER_HEADER ": ");
    base64_encode(&header, encrypted.data, encrypted.len);
    return buf_take(&header);
}

int peers_read_claim(const struct peers *peers, const struct request *request,
                     struct peer_claim *claim, struct error *err)
{
    const char *header = request_header(request, PEER_HEADER);
    scoped_buf struct buf plain = {0}, encrypted = {0};

    if (!header)
        return 0;
    if (!base64_decode(&encrypted, header, strlen(header)) ||
        !aead_decrypt(peers->secret, request->id, &encrypted, &plain))
        return error_set(err, ERR_FORBIDDEN, "forbidden",
                         "only a server with the same signing key may send " PEER_HEADER);
    struct json said = json_of(&plain);
    json_copy(json_get(said, "exchange"), claim->exchange, sizeof(claim->exchange));
    claim->notice = (enum notice)json_int(json_get(said, "notice"), NOTICE_NONE);
    claim->over_tls = json_true(json_get(said, "over_tls"));
    claim->let_go = json_true(json_get(said, "let_go"));
    return 1;
}

struct http_transfer *peers_send(struct peers *peers, const struct peer *peer,
                                 const struct peer_claim *claim, const char *request_id,
                                 const struct http_outgoing *message,
                                 const struct http_handlers *handlers, void *arg)
{
    scoped_free char *url = xprintf("%s%s", peer->url, message->url);
    scoped_free char *id = xprintf("X-Request-Id: %s", request_id);
    scoped_free char *claimed = claim_header(peers, claim, request_id);
    scoped_free const char **headers = NULL;
    struct http_outgoing outgoing = *message;
    size_t count = 0;

    *array_push(headers, count) = id;
    *array_push(headers, count) = claimed;
    for (const char *const *header = message->headers; header && *header; header++)
        *array_push(headers, count) = *header;
    *array_push(headers, count) = NULL;
    outgoing.url = url;
    outgoing.headers = headers;
    outgoing.direct = outgoing.exact_path = outgoing.at_most_once = true;
    outgoing.pinned_key = *peer->tls_key ? peer->tls_key : NULL;
    return http_start(peers->client, &outgoing, handlers, arg);
}

struct pending_notice *notice_new(struct peers *peers, const struct peer *peer,
                                  const char *exchange, const char *request_id)
{
    struct pending_notice *pending =
        xnew(struct pending_notice, .peers = peers, .url = xstrdup(peer->url),
             .tls_key = xstrdup(peer->tls_key), .request_id = xstrdup(request_id));

    snprintf(pending->claim.exchange, ID_SIZE, "%s", exchange);
    LIST_INSERT_HEAD(&peers->notices, pending, link);
    return pending;
}

static bool ignore_reply(void *arg, struct http_transfer *transfer, const char *bytes, size_t len)
{
    return true;
}

/* One that is lost only makes the holder wait, and then assume the worse case. */
static void on_notice_sent(void *arg, struct http_transfer *transfer, const struct error *err)
{
    struct peers *peers = ((struct pending_notice *)arg)->peers;

    notice_free(arg);
    if (peers_are_quiet(peers))
        peers->quiet(peers->arg);
}

void notice_send(struct pending_notice *pending, enum notice notice)
{
    static const struct http_handlers handlers = {ignore_reply, on_notice_sent};
    const struct http_outgoing message = {"POST", NOTICE_PATH, .timeout_ms = NOTICE_TIMEOUT_MS};

    pending->claim.notice = notice;
    pending->transfer =
        peers_send(pending->peers, &(struct peer){pending->url, pending->tls_key}, &pending->claim,
                   pending->request_id, &message, &handlers, pending);
}

void notice_delivery(void *pending, enum delivery_outcome outcome)
{
    static const enum notice notices[] = {[DELIVERY_UNKNOWN] = NOTICE_UNDELIVERED,
                                          [DELIVERY_COMPLETE] = NOTICE_DELIVERED,
                                          [DELIVERY_CLIENT_LEFT] = NOTICE_CLIENT_LEFT};

    notice_send(pending, notices[outcome]);
}

bool peers_are_quiet(const struct peers *peers)
{
    return LIST_EMPTY(&peers->notices);
}

static void conclude(struct exchange *exchange)
{
    LIST_REMOVE(exchange, link);
    map_remove(&exchange->peers->exchanges_by_name, exchange->name);
    if (exchange->done)
        exchange->done(exchange->arg, exchange->outcome);
    event_free(exchange->timer);
    free(exchange);
}

static void on_timer(evutil_socket_t fd, short what, void *exchange)
{
    conclude(exchange);
}

static struct exchange *exchange_named(struct peers *peers, const char *name)
{
    struct exchange *exchange = map_get(&peers->exchanges_by_name, name);

    if (exchange)
        return exchange;
    exchange = xnew(struct exchange, .peers = peers);
    snprintf(exchange->name, ID_SIZE, "%s", name);
    exchange->timer = evtimer_new(peers->base, on_timer, exchange);
    timer_start(exchange->timer, NOTICE_PATIENCE_MS);
    LIST_INSERT_HEAD(&peers->exchanges, exchange, link);
    map_put(&peers->exchanges_by_name, name, exchange);
    return exchange;
}

void peers_await(struct peers *peers, const char *name, delivery_done *done, void *arg)
{
    struct exchange *exchange = exchange_named(peers, name);

    exchange->done = done;
    exchange->arg = arg;
    timer_start(exchange->timer, exchange->has_ended ? 0 : NOTICE_PATIENCE_MS);
}

void peers_note(struct peers *peers, const char *name, enum notice notice)
{
    struct exchange *exchange = exchange_named(peers, name);

    if (notice == NOTICE_LET_GO) {
        exchange->is_let_go = true;
        return;
    }
    exchange->has_ended = true;
    if (notice != NOTICE_UNDELIVERED)
        exchange->outcome = notice == NOTICE_DELIVERED ? DELIVERY_COMPLETE : DELIVERY_CLIENT_LEFT;
    /* A reply that has arrived cannot have overtaken anything. */
    if (exchange->done || notice == NOTICE_DELIVERED)
        conclude(exchange);
}

bool peers_have_let_go(const struct peers *peers, const char *name)
{
    const struct exchange *exchange = map_get(&peers->exchanges_by_name, name);

    return exchange && exchange->is_let_go;
}

void peers_end_waits(struct peers *peers)
{
    for (struct exchange *at = LIST_FIRST(&peers->exchanges), *next; at; at = next) {
        next = LIST_NEXT(at, link);
        conclude(at);
    }
}
