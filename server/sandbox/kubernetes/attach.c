#include "server/sandbox/kubernetes/attach.h"

#include "base/base64.h"
#include "base/clock.h"
#include "base/crypto.h"
#include "base/mem.h"
#include "server/sandbox/kubernetes/pod.h"

#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <event2/bufferevent_ssl.h>
#include <event2/event.h>
#include <netinet/tcp.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <string.h>
#include <sys/param.h>
#include <wslay/wslay.h>

/* Each message begins with a byte that names its stream. Every supported API server has this one.
 */
#define PROTOCOL "v4.channel.k8s.io"
#define STANDARD_OUTPUT 1
#define STANDARD_ERROR 2

#define MAX_REFUSAL (16 * KIB)
#define MAX_MESSAGE_IN (4 * MIB)
#define MAX_MESSAGE_OUT (32 * KIB)
#define WRITE_AHEAD (256 * KIB)

struct attach {
    struct bufferevent *connection;
    wslay_event_context_ptr socket; /* NULL until the upgrade. */
    const struct attach_handlers *handlers;
    void *arg;
    int patience_seconds;
    struct error no_socket; /* Why none could be made, if it has a code. */
    int64_t heard_at;       /* 0 while paused. */
};

SSL_CTX *attach_trust(const struct kube_cluster *cluster, struct error *err)
{
    SSL_CTX *trust = SSL_CTX_new(TLS_client_method());

    if (trust && SSL_CTX_set_min_proto_version(trust, TLS1_2_VERSION) &&
        (cluster->authority ? SSL_CTX_load_verify_locations(trust, cluster->authority, NULL)
                            : SSL_CTX_set_default_verify_paths(trust))) {
        SSL_CTX_set_verify(trust, SSL_VERIFY_PEER, NULL);
        /* As libcurl does: a cluster's authority need not be a root. */
        X509_VERIFY_PARAM_set_flags(SSL_CTX_get0_param(trust), X509_V_FLAG_PARTIAL_CHAIN);
        SSL_CTX_set_mode(trust, SSL_MODE_RELEASE_BUFFERS);
        return trust;
    }
    SSL_CTX_free(trust);
    ERR_clear_error();
    error_field(err, "invalid_field", "sandbox", "authority", "must be a file of PEM certificates");
    return NULL;
}

static void close_with(struct attach *attach, const struct kube_reply *why)
{
    bufferevent_setcb(attach->connection, NULL, NULL, NULL, NULL);
    bufferevent_disable(attach->connection, EV_READ | EV_WRITE);
    attach->handlers->closed(attach->arg, why);
}

static void break_off(struct attach *attach, const char *cause)
{
    struct kube_reply why = {.exhausted = attach->no_socket.kind == ERR_EXHAUSTED};

    snprintf(why.trouble, sizeof(why.trouble), "%.500s",
             attach->no_socket.code ? attach->no_socket.message : cause);
    close_with(attach, &why);
}

static ssize_t take_bytes(wslay_event_context_ptr socket, uint8_t *bytes, size_t len, int flags,
                          void *arg)
{
    const struct attach *attach = arg;
    size_t got = bufferevent_read(attach->connection, bytes, len);

    if (got)
        return (ssize_t)got;
    wslay_event_set_error(socket, WSLAY_ERR_WOULDBLOCK);
    return -1;
}

static ssize_t give_bytes(wslay_event_context_ptr socket, const uint8_t *bytes, size_t len,
                          int flags, void *arg)
{
    const struct attach *attach = arg;

    return bufferevent_write(attach->connection, bytes, len) < 0 ? -1 : (ssize_t)len;
}

static int make_mask(wslay_event_context_ptr socket, uint8_t *mask, size_t len, void *arg)
{
    random_bytes(mask, len);
    return 0;
}

static void on_message(wslay_event_context_ptr socket,
                       const struct wslay_event_on_msg_recv_arg *message, void *arg)
{
    const struct attach *attach = arg;

    if (message->opcode != WSLAY_BINARY_FRAME || message->msg_length < 2 ||
        (message->msg[0] != STANDARD_OUTPUT && message->msg[0] != STANDARD_ERROR))
        return;
    attach->handlers->received(attach->arg, message->msg[0] == STANDARD_ERROR,
                               (const char *)message->msg + 1, message->msg_length - 1);
}

static void open_socket(struct attach *attach)
{
    static const struct wslay_event_callbacks callbacks = {take_bytes, give_bytes, make_mask,
                                                           .on_msg_recv_callback = on_message};

    if (wslay_event_context_client_init(&attach->socket, &callbacks, attach) != 0)
        abort(); /* Out of memory. */
    wslay_event_config_set_max_recv_msg_length(attach->socket, MAX_MESSAGE_IN);
    setsockopt(bufferevent_getfd(attach->connection), IPPROTO_TCP, TCP_NODELAY, &(int){1},
               sizeof(int));
    attach->handlers->opened(attach->arg);
}

/* Returns whether the stream is now open. Otherwise it may have been closed, and freed. */
static bool read_upgrade(struct attach *attach)
{
    struct evbuffer *input = bufferevent_get_input(attach->connection);
    size_t len = MIN(evbuffer_get_length(input), MAX_REFUSAL);
    scoped_free char *head = xmemdup(evbuffer_pullup(input, (ev_ssize_t)len), len);
    char *end = strstr(head, "\r\n\r\n");
    struct kube_reply refusal = {0};

    if (!end) {
        if (len == MAX_REFUSAL)
            break_off(attach, "the reply to the request for the pod's streams is not HTTP");
        return false;
    }
    *end = '\0';
    size_t head_len = (size_t)(end - head) + strlen("\r\n\r\n");
    refusal.status = (int)strtol(strchrnul(head, ' '), NULL, 10);
    if (refusal.status == 101 && strstr(head, PROTOCOL)) {
        evbuffer_drain(input, head_len);
        open_socket(attach);
        return true;
    }
    const char *length = strcasestr(head, "\r\nContent-Length:");
    if (length && len < MAX_REFUSAL && strtoul(strchr(length, ':') + 1, NULL, 10) > len - head_len)
        return false;
    kube_explain(&refusal, head + head_len);
    if (!*refusal.trouble)
        snprintf(refusal.trouble, sizeof(refusal.trouble),
                 "something on the way to Kubernetes does not pass WebSockets");
    close_with(attach, &refusal);
    return false;
}

static void on_readable(struct bufferevent *connection, void *arg)
{
    struct attach *attach = arg;

    if (attach->heard_at)
        attach->heard_at = clock_monotonic_ms();
    if (!attach->socket && !read_upgrade(attach))
        return;
    /* What is sent here is the answer to a ping. */
    if (wslay_event_recv(attach->socket) != 0 || !wslay_event_want_read(attach->socket) ||
        wslay_event_send(attach->socket) != 0)
        break_off(attach, "the stream to the pod was closed");
}

static void on_writable(struct bufferevent *connection, void *arg)
{
    const struct attach *attach = arg;

    if (attach->socket)
        attach->handlers->drained(attach->arg);
}

static void on_event(struct bufferevent *connection, short what, void *arg)
{
    struct attach *attach = arg;
    long verified = SSL_get_verify_result(bufferevent_openssl_get_ssl(connection));

    if (what & BEV_EVENT_CONNECTED)
        return;
    /* The queue is the thread's, so what is left there would be blamed on another connection. */
    ERR_clear_error();
    scoped_free char *cause =
        what & BEV_EVENT_TIMEOUT
            ? xprintf("nothing came from the pod for %d seconds", attach->patience_seconds)
        : verified != X509_V_OK ? xprintf("the API server's certificate is not trusted: %s",
                                          X509_verify_cert_error_string(verified))
                                : xstrdup("the connection to the API server ended");
    break_off(attach, cause);
}

static SSL *expect_host(SSL_CTX *trust, const char *host)
{
    scoped_free char *bare = *host == '[' ? xmemdup(host + 1, strlen(host) - 2) : xstrdup(host);
    SSL *ssl = SSL_new(trust);

    if (!ssl || !(X509_VERIFY_PARAM_set1_ip_asc(SSL_get0_param(ssl), bare) ||
                  (SSL_set1_host(ssl, bare) && SSL_set_tlsext_host_name(ssl, bare))))
        abort(); /* Out of memory: libcurl has reached this host by its name. */
    return ssl;
}

static void request_upgrade(struct attach *attach, struct kube_cluster *cluster, const char *pod)
{
    scoped_free char *authorization = kube_cluster_authorization(cluster);
    scoped_buf struct buf key = {0};
    char nonce[16];

    random_bytes(nonce, sizeof(nonce));
    base64_encode(&key, nonce, sizeof(nonce));
    evbuffer_add_printf(bufferevent_get_output(attach->connection),
                        "GET %s/api/v1/namespaces/%s/pods/%s/attach?container=" POD_CONTAINER
                        "&stdin=true&stdout=true&stderr=true HTTP/1.1\r\n"
                        "Host: %s:%d\r\n%s\r\nUser-Agent: reprise/" REPRISE_VERSION "\r\n"
                        "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\n"
                        "Sec-WebSocket-Key: %s\r\nSec-WebSocket-Protocol: " PROTOCOL "\r\n\r\n",
                        cluster->prefix, cluster->namespace, pod, cluster->host, cluster->port,
                        authorization, buf_str(&key));
}

static void connect_to(struct attach *attach, const struct ip *ip, int port)
{
    char text[INET6_ADDRSTRLEN];
    struct sockaddr_storage address;
    int size = sizeof(address);

    ip_format(ip, text);
    scoped_free char *both = xprintf(strchr(text, ':') ? "[%s]:%d" : "%s:%d", text, port);
    int fd = evutil_parse_sockaddr_port(both, (struct sockaddr *)&address, &size) < 0
                 ? -1
                 : socket(address.ss_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd >= 0)
        bufferevent_setfd(attach->connection, fd);
    else
        error_errno(&attach->no_socket, "cannot make a socket");
    if (fd < 0 ||
        bufferevent_socket_connect(attach->connection, (struct sockaddr *)&address, size) < 0)
        bufferevent_trigger_event(attach->connection, BEV_EVENT_ERROR, 0);
}

struct attach *attach_new(struct kube_api *api, SSL_CTX *trust, const char *pod,
                          int patience_seconds, const struct attach_handlers *handlers, void *arg)
{
    struct attach *attach = xalloc(sizeof(*attach));
    struct bufferevent *connection = bufferevent_openssl_socket_new(
        api->base, -1, expect_host(trust, api->cluster->host), BUFFEREVENT_SSL_CONNECTING,
        BEV_OPT_CLOSE_ON_FREE | BEV_OPT_DEFER_CALLBACKS);

    *attach = (struct attach){connection, NULL, handlers, arg, patience_seconds};
    bufferevent_setcb(connection, on_readable, on_writable, on_event, attach);
    bufferevent_setwatermark(connection, EV_WRITE, WRITE_AHEAD / 2, 0);
    bufferevent_set_timeouts(connection, &(struct timeval){.tv_sec = patience_seconds}, NULL);
    request_upgrade(attach, api->cluster, pod);
    connect_to(attach, &api->address, api->cluster->port);
    attach_pause(attach, false);
    return attach;
}

void attach_free(struct attach *attach)
{
    if (!attach)
        return;
    wslay_event_context_free(attach->socket);
    bufferevent_free(attach->connection);
    free(attach);
}

void attach_send(struct attach *attach, const void *bytes, size_t len)
{
    uint8_t message[1 + MAX_MESSAGE_OUT] = {0};

    for (size_t sent = 0, part; sent < len; sent += part) {
        part = MIN(len - sent, MAX_MESSAGE_OUT);
        memcpy(message + 1, (const char *)bytes + sent, part);
        /* These fail only once the stream is closing, which is reported by itself. */
        wslay_event_queue_msg(attach->socket,
                              &(struct wslay_event_msg){WSLAY_BINARY_FRAME, message, part + 1});
        wslay_event_send(attach->socket);
    }
}

bool attach_is_full(const struct attach *attach)
{
    return evbuffer_get_length(bufferevent_get_output(attach->connection)) >= WRITE_AHEAD;
}

void attach_pause(struct attach *attach, bool paused)
{
    if (paused == !attach->heard_at)
        return;
    attach->heard_at = paused ? 0 : clock_monotonic_ms();
    if (paused)
        bufferevent_disable(attach->connection, EV_READ);
    else
        bufferevent_enable(attach->connection, EV_READ);
}

int64_t attach_silent_ms(const struct attach *attach)
{
    return attach->heard_at ? clock_monotonic_ms() - attach->heard_at : 0;
}
