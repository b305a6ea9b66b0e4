#include "base/io/http_client.h"

#include "base/buf.h"
#include "base/clock.h"
#include "base/io/timer.h"
#include "base/io/write_gate.h"
#include "base/ip.h"
#include "base/mem.h"

#include <arpa/inet.h>
#include <assert.h>
#include <ctype.h>
#include <curl/curl.h>
#include <errno.h>
#include <event2/event.h>
#include <fcntl.h>
#include <string.h>
#include <sys/queue.h>
#include <unistd.h>

#define CONNECT_TIMEOUT_MS 10000L
#define HEADERS_MAX (128 * KIB)
#define IDLE_CONNECTIONS 256L
#define SHORTAGE_RETRY_MS 100

struct http_transfer {
    struct http_client *client; /* NULL in http_perform(). */
    CURL *easy;
    struct curl_slist *request_headers;
    struct buf headers; /* Of the response: name, NUL, value, NUL, and so on. */
    const struct http_handlers *handlers;
    bool (*may_connect)(void *arg, const struct ip *ip);
    void *arg;
    const char *refusal; /* Why the request cannot be sent. */
    ssize_t (*read_body)(void *body_source, char *bytes, size_t size);
    void *body_source;
    int socket, *upgraded;
    int socket_errno; /* Why one could not be made. */
    int64_t patient_until;
    struct event *retry; /* Or NULL. */
    bool queued, cancelled, sent, paused, at_most_once;
    struct {
        bool is_gated, was_held_back;
        size_t body_len;
        int sockets[2]; /* libcurl may try IPv4 and IPv6 at once. */
        struct gate_pass pass;
        LIST_ENTRY(http_transfer) link; /* While the pass is inside. */
    } write;
    TAILQ_ENTRY(http_transfer) link;
    char detail[CURL_ERROR_SIZE];
};

struct http_client {
    struct event_base *base;
    CURLM *multi;
    struct event *timer;
    /* libcurl may not be entered from its own callbacks, so transfers wait here to be added to it
     * or, if they were cancelled from such a callback, removed. */
    TAILQ_HEAD(, http_transfer) queue;
    struct event *queue_ready;
    bool inside_curl;
    LIST_HEAD(, http_transfer) departing; /* Writes that have begun to leave, and not yet whole. */
};

static void enqueue(struct http_transfer *transfer)
{
    transfer->queued = true;
    TAILQ_INSERT_TAIL(&transfer->client->queue, transfer, link);
    event_active(transfer->client->queue_ready, 0, 0);
}

static void end_departure(struct http_transfer *transfer)
{
    if (transfer->write.pass.is_inside)
        LIST_REMOVE(transfer, write.link);
    write_gate_leave(&transfer->write.pass);
}

static void note_departures(struct http_client *client)
{
    for (struct http_transfer *at = LIST_FIRST(&client->departing), *next; at; at = next) {
        curl_off_t uploaded = 0;
        next = LIST_NEXT(at, write.link);
        curl_easy_getinfo(at->easy, CURLINFO_SIZE_UPLOAD_T, &uploaded);
        if ((size_t)uploaded >= at->write.body_len)
            end_departure(at);
    }
}

static bool begin_departure(struct http_transfer *transfer, int local_port)
{
    const int *sockets = transfer->write.sockets;
    int fd = sockets[sockets[1] >= 0 && ip_local_port(sockets[1]) == local_port];

    end_departure(transfer);
    transfer->write.was_held_back = !write_gate_enter(&transfer->write.pass, fd, false);
    if (transfer->write.pass.is_inside)
        LIST_INSERT_HEAD(&transfer->client->departing, transfer, write.link);
    return !transfer->write.was_held_back;
}

/* A connection may outlive its transfer, but not its client. */
static int close_write_socket(void *arg, curl_socket_t fd)
{
    struct http_client *client = arg;
    struct http_transfer *transfer;

    LIST_FOREACH (transfer, &client->departing, write.link)
        if (transfer->write.pass.fd == fd)
            break;
    if (transfer)
        end_departure(transfer);
    return close(fd);
}

static void transfer_free(struct http_transfer *transfer)
{
    end_departure(transfer);
    if (transfer->queued)
        TAILQ_REMOVE(&transfer->client->queue, transfer, link);
    if (transfer->client)
        curl_multi_remove_handle(transfer->client->multi, transfer->easy);
    if (transfer->retry)
        event_free(transfer->retry);
    curl_easy_cleanup(transfer->easy);
    curl_slist_free_all(transfer->request_headers);
    buf_free(&transfer->headers);
    free(transfer);
}

/* The message names no URL, which may hold a secret. ERR_INVALID means that a retry is futile. */
static void explain(const struct http_transfer *transfer, CURLcode code, struct error *err)
{
    long cause = 0;

    errno = transfer->socket_errno;
    if (errno && error_errno(err, "cannot make a socket") && err->kind == ERR_EXHAUSTED)
        return;
    curl_easy_getinfo(transfer->easy, CURLINFO_OS_ERRNO, &cause);
    if (transfer->refusal)
        error_set(err, ERR_INVALID, "http_failed", "%s", transfer->refusal);
    else if (code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE)
        error_set(err, ERR_INVALID, "http_failed", "%s", transfer->detail);
    else if (code == CURLE_OPERATION_TIMEDOUT)
        error_set(err, ERR_UNAVAILABLE, "http_timeout", "timed out %s",
                  transfer->sent ? "waiting for the response" : "while connecting");
    else if (code == CURLE_GOT_NOTHING || code == CURLE_PARTIAL_FILE ||
             (code == CURLE_ABORTED_BY_CALLBACK && transfer->at_most_once))
        error_set(err, ERR_UNAVAILABLE, "http_failed",
                  "the connection closed before the response was complete");
    else
        error_set(err, ERR_UNAVAILABLE, "http_failed", "%s%s%s", curl_easy_strerror(code),
                  cause ? ": " : "", cause ? strerror((int)cause) : "");
}

/* Frees the transfer. Returns the status, or -1 with `err` filled. */
static int finish(struct http_transfer *transfer, CURLcode code, struct error *err)
{
    bool whole = code == CURLE_OK || (transfer->upgraded && *transfer->upgraded >= 0);
    int status = whole ? http_status(transfer) : -1;

    if (!whole)
        explain(transfer, code, err);
    if (!transfer->cancelled && transfer->handlers->done)
        transfer->handlers->done(transfer->arg, transfer, whole ? NULL : err);
    transfer_free(transfer);
    return status;
}

static void on_retry(evutil_socket_t fd, short what, void *arg)
{
    struct http_transfer *transfer = arg;

    if (!transfer->queued)
        enqueue(transfer);
}

static void retry_after(struct http_transfer *transfer, int64_t delay_ms)
{
    if (!transfer->retry)
        transfer->retry = evtimer_new(transfer->client->base, on_retry, transfer);
    timer_start(transfer->retry, delay_ms);
}

/* A name lookup needs descriptors too, and does not say when that is why it failed. */
static bool lacks_descriptors(const struct http_transfer *transfer, CURLcode code)
{
    int pair[2];

    if (transfer->socket_errno)
        return transfer->socket_errno == EMFILE || transfer->socket_errno == ENFILE;
    if (code != CURLE_COULDNT_RESOLVE_HOST && code != CURLE_COULDNT_RESOLVE_PROXY)
        return false;
    scoped_fd int third = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (third < 0 || pipe2(pair, O_CLOEXEC) < 0)
        return true;
    close(pair[0]);
    close(pair[1]);
    return false;
}

/* Returns whether it will. Nothing has left the process, so even a write may. */
static bool try_again(struct http_transfer *transfer, CURLcode code)
{
    if (code == CURLE_OK || transfer->sent || transfer->cancelled)
        return false;
    if (!transfer->write.was_held_back &&
        (clock_monotonic_ms() >= transfer->patient_until || !lacks_descriptors(transfer, code)))
        return false;
    transfer->write.was_held_back = false;
    curl_multi_remove_handle(transfer->client->multi, transfer->easy);
    transfer->socket_errno = 0;
    retry_after(transfer, SHORTAGE_RETRY_MS);
    return true;
}

static void on_ready(evutil_socket_t fd, short what, void *arg)
{
    struct http_client *client = arg;
    int flags = (what & EV_READ ? CURL_CSELECT_IN : 0) | (what & EV_WRITE ? CURL_CSELECT_OUT : 0);
    int count;

    client->inside_curl = true;
    curl_multi_socket_action(client->multi, fd < 0 ? CURL_SOCKET_TIMEOUT : fd, flags, &count);
    client->inside_curl = false;
    note_departures(client);
    for (CURLMsg *message; (message = curl_multi_info_read(client->multi, &count));) {
        struct http_transfer *transfer = NULL;
        CURLcode code = message->data.result;
        curl_easy_getinfo(message->easy_handle, CURLINFO_PRIVATE, (char **)&transfer);
        if (!try_again(transfer, code))
            finish(transfer, code, &(struct error){0});
    }
}

static void on_queue_ready(evutil_socket_t fd, short what, void *arg)
{
    struct http_client *client = arg;
    struct http_transfer *transfer = TAILQ_FIRST(&client->queue);

    if (!transfer)
        return;
    TAILQ_REMOVE(&client->queue, transfer, link);
    transfer->queued = false;
    if (!TAILQ_EMPTY(&client->queue))
        event_active(client->queue_ready, 0, 0);
    if (transfer->write.is_gated && !transfer->cancelled && !write_gate_is_open())
        retry_after(transfer, GATE_RETRY_MS);
    else if (transfer->cancelled || transfer->refusal ||
             curl_multi_add_handle(client->multi, transfer->easy) != CURLM_OK)
        finish(transfer, CURLE_FAILED_INIT, &(struct error){0});
}

static int watch_socket(CURL *easy, curl_socket_t fd, int what, void *arg, void *watcher)
{
    struct http_client *client = arg;
    int events = (what & CURL_POLL_IN ? EV_READ : 0) | (what & CURL_POLL_OUT ? EV_WRITE : 0);
    struct event *event = NULL;

    if (watcher)
        event_free(watcher);
    if (what != CURL_POLL_REMOVE) {
        event = event_new(client->base, fd, (short)(events | EV_PERSIST), on_ready, client);
        event_add(event, NULL);
    }
    curl_multi_assign(client->multi, fd, event);
    return 0;
}

static int set_timer(CURLM *multi, long ms, void *arg)
{
    struct http_client *client = arg;

    return ms < 0 ? evtimer_del(client->timer) : timer_start(client->timer, ms);
}

struct http_client *http_client_new(struct event_base *base)
{
    struct http_client *client = xalloc(sizeof(*client));

    if (curl_global_init(CURL_GLOBAL_DEFAULT) != CURLE_OK)
        abort();
    client->base = base;
    client->multi = curl_multi_init();
    client->timer = evtimer_new(base, on_ready, client);
    client->queue_ready = event_new(base, -1, 0, on_queue_ready, client);
    assert(client->multi && client->timer && client->queue_ready);
    TAILQ_INIT(&client->queue);
    curl_multi_setopt(client->multi, CURLMOPT_SOCKETFUNCTION, watch_socket);
    curl_multi_setopt(client->multi, CURLMOPT_SOCKETDATA, client);
    curl_multi_setopt(client->multi, CURLMOPT_TIMERFUNCTION, set_timer);
    curl_multi_setopt(client->multi, CURLMOPT_TIMERDATA, client);
    curl_multi_setopt(client->multi, CURLMOPT_MAXCONNECTS, IDLE_CONNECTIONS);
    return client;
}

void http_client_free(struct http_client *client)
{
    if (!client)
        return;
    for (struct http_transfer *next, *left = TAILQ_FIRST(&client->queue); left; left = next) {
        next = TAILQ_NEXT(left, link);
        transfer_free(left);
    }
    curl_multi_cleanup(client->multi);
    event_free(client->timer);
    event_free(client->queue_ready);
    free(client);
    curl_global_cleanup();
}

static size_t on_body(char *bytes, size_t size, size_t len, void *arg)
{
    struct http_transfer *transfer = arg;

    if (transfer->cancelled || len == 0)
        return 0;
    if (transfer->paused)
        return CURL_WRITEFUNC_PAUSE;
    return transfer->handlers->data(transfer->arg, transfer, bytes, len) ? len : 0;
}

static size_t on_body_wanted(char *bytes, size_t size, size_t len, void *arg)
{
    struct http_transfer *transfer = arg;
    ssize_t got = transfer->read_body(transfer->body_source, bytes, len);

    return got < 0 ? CURL_READFUNC_ABORT : (size_t)got;
}

/* libcurl cannot carry the stream that follows an upgrade, so it is stopped, and a copy of its
 * descriptor keeps the connection open. */
static size_t take_connection(struct http_transfer *transfer)
{
    *transfer->upgraded = fcntl(transfer->socket, F_DUPFD_CLOEXEC, 0);
    transfer->socket_errno = *transfer->upgraded < 0 ? errno : 0;
    return 0;
}

static size_t on_header(char *line, size_t size, size_t len, void *arg)
{
    struct http_transfer *transfer = arg;
    struct buf *headers = &transfer->headers;
    const char *colon = memchr(line, ':', len);
    const char *end = line + len;

    if (headers->len + len > HEADERS_MAX || memchr(line, '\0', len))
        return 0;
    if (transfer->upgraded && len <= strlen("\r\n") &&
        (http_status(transfer) == 101 || http_status(transfer) == 200))
        return take_connection(transfer);
    if (transfer->handlers->head && !transfer->cancelled && len <= strlen("\r\n") &&
        http_status(transfer) >= 200)
        transfer->handlers->head(transfer->arg, transfer);
    if (len > 5 && memcmp(line, "HTTP/", 5) == 0) {
        buf_truncate(headers, 0); /* Those so far were an interim response's. */
    } else if (colon) {
        const char *value = colon + 1;
        while (value < end && isspace((unsigned char)*value))
            value++;
        while (value < end && isspace((unsigned char)end[-1]))
            end--;
        buf_printf(headers, "%.*s%c%.*s%c", (int)(colon - line), line, 0, (int)(end - value), value,
                   0);
    }
    return len;
}

/* NOLINTNEXTLINE(readability-non-const-parameter): libcurl fixes the signature. */
static int on_connected(void *arg, char *peer, char *local, int peer_port, int local_port)
{
    struct http_transfer *transfer = arg;
    bool is_forbidden_repeat = transfer->sent && transfer->at_most_once;

    if (transfer->write.is_gated && !begin_departure(transfer, local_port))
        return CURL_PREREQFUNC_ABORT;
    transfer->sent = true;
    return transfer->cancelled || is_forbidden_repeat ? CURL_PREREQFUNC_ABORT : CURL_PREREQFUNC_OK;
}

static curl_socket_t open_socket(void *arg, curlsocktype purpose, struct curl_sockaddr *address)
{
    struct http_transfer *transfer = arg;
    struct ip ip;

    if (transfer->cancelled ||
        (transfer->may_connect &&
         (!ip_from_socket(&address->addr, &ip) || !transfer->may_connect(transfer->arg, &ip))))
        return CURL_SOCKET_BAD;
    transfer->socket = socket(address->family, address->socktype | SOCK_CLOEXEC, address->protocol);
    transfer->socket_errno = transfer->socket < 0 ? errno : 0;
    transfer->write.sockets[address->family == AF_INET6] = transfer->socket;
    return transfer->socket;
}

static bool is_loopback(const char *host)
{
    const char *dot = strrchr(host, '.');
    struct in_addr address;

    if (inet_pton(AF_INET, host, &address) == 1)
        return ntohl(address.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
    return strcmp(host, "[::1]") == 0 || strcasecmp(dot ? dot + 1 : host, "localhost") == 0;
}

static void set_url(struct http_transfer *transfer, const char *text)
{
    CURLU *url = curl_url();
    bool valid = (strncasecmp(text, "http://", 7) == 0 || strncasecmp(text, "https://", 8) == 0) &&
                 curl_url_set(url, CURLUPART_URL, text, 0) == CURLUE_OK;
    scoped_free char *host = url_part(url, CURLUPART_HOST, 0);

    if (!valid || !*host)
        transfer->refusal = "the address is not an http or https URL";
    else if (is_loopback(host))
        curl_easy_setopt(transfer->easy, CURLOPT_PROXY, "");
    curl_easy_setopt(transfer->easy, CURLOPT_URL, text);
    curl_url_cleanup(url);
}

static void set_message(struct http_transfer *transfer, const struct http_outgoing *request)
{
    CURL *easy = transfer->easy;
    const char *method = request->method ? request->method : "GET";

    if (request->aws.scope) {
        curl_easy_setopt(easy, CURLOPT_AWS_SIGV4, request->aws.scope);
        curl_easy_setopt(easy, CURLOPT_USERNAME, request->aws.key_id);
        curl_easy_setopt(easy, CURLOPT_PASSWORD, request->aws.secret);
    } else {
        /* Not with a signature: libcurl 7 would sign this header, which is never sent. */
        transfer->request_headers = curl_slist_append(NULL, "Expect:");
    }
    for (const char *const *header = request->headers; header && *header; header++) {
        if (strpbrk(*header, "\r\n"))
            transfer->refusal = "a header holds a line break";
        transfer->request_headers = curl_slist_append(transfer->request_headers, *header);
    }
    curl_easy_setopt(easy, CURLOPT_HTTPHEADER, transfer->request_headers);
    if (strcmp(method, "HEAD") == 0) {
        curl_easy_setopt(easy, CURLOPT_NOBODY, 1L);
    } else if (request->read_body) {
        curl_easy_setopt(easy, CURLOPT_POST, 1L);
        curl_easy_setopt(easy, CURLOPT_READFUNCTION, on_body_wanted);
        curl_easy_setopt(easy, CURLOPT_READDATA, transfer);
    } else if (request->body_len || strcmp(method, "GET") != 0) {
        curl_easy_setopt(easy, CURLOPT_POSTFIELDSIZE_LARGE, (curl_off_t)request->body_len);
        if (request->borrows_body)
            curl_easy_setopt(easy, CURLOPT_POSTFIELDS, request->body ?: "");
        else
            curl_easy_setopt(easy, CURLOPT_COPYPOSTFIELDS, request->body ?: "");
    }
    if (!*method || method[strspn(method, "ABCDEFGHIJKLMNOPQRSTUVWXYZ")])
        transfer->refusal = "the method is not a word in capitals";
    if (request->refusal)
        transfer->refusal = request->refusal;
    curl_easy_setopt(easy, CURLOPT_CUSTOMREQUEST, method);
}

static void set_connection(CURL *easy, const struct http_outgoing *request)
{
    const char *authorities = request->authority ?: getenv("SSL_CERT_FILE");

    /* One request to a connection, so that a stall or a reset harms no other. */
    curl_easy_setopt(easy, CURLOPT_HTTP_VERSION, (long)CURL_HTTP_VERSION_1_1);
    curl_easy_setopt(easy, CURLOPT_FRESH_CONNECT,
                     (long)(request->fresh_connection || request->is_write));
    curl_easy_setopt(easy, CURLOPT_FORBID_REUSE,
                     (long)(request->fresh_connection || request->is_write));
    curl_easy_setopt(easy, CURLOPT_TIMEOUT_MS, (long)request->timeout_ms);
    curl_easy_setopt(easy, CURLOPT_CONNECTTIMEOUT_MS, CONNECT_TIMEOUT_MS);
    curl_easy_setopt(easy, CURLOPT_LOW_SPEED_LIMIT, (long)(request->silence_seconds > 0));
    curl_easy_setopt(easy, CURLOPT_LOW_SPEED_TIME, (long)request->silence_seconds);
    curl_easy_setopt(easy, CURLOPT_UNIX_SOCKET_PATH, request->unix_socket);
    curl_easy_setopt(easy, CURLOPT_TCP_KEEPALIVE, 1L);
    curl_easy_setopt(easy, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(easy, CURLOPT_UPLOAD_BUFFERSIZE, (long)(16 * KIB));
#if CURL_AT_LEAST_VERSION(7, 87, 0)
    /* Otherwise a cancel blocks the loop until a name lookup has ended. */
    curl_easy_setopt(easy, CURLOPT_QUICK_EXIT, 1L);
#endif
    if (authorities && *authorities)
        curl_easy_setopt(easy, CURLOPT_CAINFO, authorities);
    /* With a directory as well, libcurl parses the whole bundle anew for each connection. */
    if (request->authority || curl_version_info(CURLVERSION_NOW)->cainfo)
        curl_easy_setopt(easy, CURLOPT_CAPATH, NULL);
    if (request->pinned_key &&
        curl_easy_setopt(easy, CURLOPT_PINNEDPUBLICKEY, request->pinned_key) == CURLE_OK) {
        curl_easy_setopt(easy, CURLOPT_SSL_VERIFYPEER, 0L);
        curl_easy_setopt(easy, CURLOPT_SSL_VERIFYHOST, 0L);
    }
    /* Through a proxy, `may_connect` would see only the proxy's address. */
    if (request->direct || request->may_connect)
        curl_easy_setopt(easy, CURLOPT_PROXY, "");
}

static struct http_transfer *transfer_new(struct http_client *client,
                                          const struct http_outgoing *request,
                                          const struct http_handlers *handlers, void *arg)
{
    struct http_transfer *transfer = xalloc(sizeof(*transfer));
    CURL *easy = curl_easy_init();

    assert(easy);
    *transfer = (struct http_transfer){.client = client,
                                       .easy = easy,
                                       .handlers = handlers,
                                       .arg = arg,
                                       .may_connect = request->may_connect,
                                       .read_body = request->read_body,
                                       .body_source = request->body_source,
                                       .upgraded = request->upgraded,
                                       .at_most_once = request->at_most_once};
    if (request->is_write && client) {
        transfer->write.is_gated = true;
        transfer->write.body_len = request->body_len;
        transfer->write.sockets[0] = transfer->write.sockets[1] = -1;
        curl_easy_setopt(easy, CURLOPT_CLOSESOCKETFUNCTION, close_write_socket);
        curl_easy_setopt(easy, CURLOPT_CLOSESOCKETDATA, client);
    }
    set_url(transfer, request->url);
    set_message(transfer, request);
    set_connection(easy, request);
    if (request->decompress)
        curl_easy_setopt(easy, CURLOPT_ACCEPT_ENCODING, "identity");
    curl_easy_setopt(easy, CURLOPT_PATH_AS_IS, (long)request->exact_path);
    curl_easy_setopt(easy, CURLOPT_USERAGENT, "reprise/" REPRISE_VERSION);
    curl_easy_setopt(easy, CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
    curl_easy_setopt(easy, CURLOPT_ERRORBUFFER, transfer->detail);
    curl_easy_setopt(easy, CURLOPT_PRIVATE, transfer);
    curl_easy_setopt(easy, CURLOPT_WRITEFUNCTION, on_body);
    curl_easy_setopt(easy, CURLOPT_WRITEDATA, transfer);
    curl_easy_setopt(easy, CURLOPT_HEADERFUNCTION, on_header);
    curl_easy_setopt(easy, CURLOPT_HEADERDATA, transfer);
    curl_easy_setopt(easy, CURLOPT_PREREQFUNCTION, on_connected);
    curl_easy_setopt(easy, CURLOPT_PREREQDATA, transfer);
    curl_easy_setopt(easy, CURLOPT_OPENSOCKETFUNCTION, open_socket);
    curl_easy_setopt(easy, CURLOPT_OPENSOCKETDATA, transfer);
    return transfer;
}

struct http_transfer *http_start(struct http_client *client, const struct http_outgoing *request,
                                 const struct http_handlers *handlers, void *arg)
{
    struct http_transfer *transfer = transfer_new(client, request, handlers, arg);

    if (request->patient)
        transfer->patient_until = clock_monotonic_ms() + request->timeout_ms;
    enqueue(transfer);
    return transfer;
}

int http_perform(const struct http_outgoing *request, const struct http_handlers *handlers,
                 void *arg, struct error *err)
{
    struct http_transfer *transfer = transfer_new(NULL, request, handlers, arg);

    return finish(transfer,
                  transfer->refusal ? CURLE_FAILED_INIT : curl_easy_perform(transfer->easy), err);
}

void http_cancel(struct http_transfer *transfer)
{
    if (!transfer)
        return;
    transfer->cancelled = true;
    if (!transfer->client->inside_curl)
        transfer_free(transfer);
    else if (!transfer->queued)
        enqueue(transfer);
}

void http_pause(struct http_transfer *transfer)
{
    transfer->paused = true;
}

void http_resume(struct http_transfer *transfer)
{
    if (!transfer->paused)
        return;
    transfer->paused = false;
    transfer->client->inside_curl = true;
    curl_easy_pause(transfer->easy, CURLPAUSE_CONT);
    transfer->client->inside_curl = false;
}

int http_status(const struct http_transfer *transfer)
{
    long status = 0;

    curl_easy_getinfo(transfer->easy, CURLINFO_RESPONSE_CODE, &status);
    return (int)status;
}

bool http_next_header(const struct http_transfer *transfer, const char **name, const char **value)
{
    const char *start = buf_str(&transfer->headers);

    *name = *name ? *value + strlen(*value) + 1 : start;
    if (*name == start + transfer->headers.len)
        return false;
    *value = *name + strlen(*name) + 1;
    return true;
}

const char *http_response_header(const struct http_transfer *transfer, const char *name)
{
    for (const char *found = NULL, *value = NULL; http_next_header(transfer, &found, &value);)
        if (strcasecmp(found, name) == 0)
            return value;
    return NULL;
}

bool http_peer(const struct http_transfer *transfer, struct ip *ip)
{
    char *text = NULL;

    curl_easy_getinfo(transfer->easy, CURLINFO_PRIMARY_IP, &text);
    return text && ip_parse(text, ip);
}

bool http_may_have_sent(const struct http_transfer *transfer)
{
    return transfer->sent;
}

/* libcurl's text must go back to libcurl. */
static char *adopt(char *text)
{
    char *copy = xstrdup(text ?: "");

    curl_free(text);
    return copy;
}

char *url_escape(const char *text)
{
    return adopt(curl_easy_escape(NULL, text, 0));
}

char *url_part(struct Curl_URL *url, int part, unsigned flags)
{
    char *text = NULL;

    curl_url_get(url, (CURLUPart)part, &text, flags);
    return adopt(text);
}
