#include "cli/client/connection.h"

#include "base/clock.h"
#include "base/file.h"
#include "base/mem.h"
#include "cli/terminal.h"
#include "server/http/request.h"

#include <arpa/inet.h>
#include <curl/curl.h>
#include <errno.h>
#include <string.h>
#include <unistd.h>

#define CONNECT_SECONDS 10L
/* Above the longest ?wait that a command asks for. */
#define SILENCE_SECONDS 120L
#define PROBE_SECONDS 5L
#define UNAVAILABLE_PATIENCE_MS 30000

struct connection {
    CURL *curl;
    char *url;
    bool loopback;
    struct curl_slist *headers;
    bool has_idempotency_key;
};

void response_free(struct response *response)
{
    buf_free(&response->body);
    response->json = (struct json){0};
}

static bool is_loopback(const char *host)
{
    struct in_addr address;

    if (inet_pton(AF_INET, host, &address) == 1)
        return ntohl(address.s_addr) >> 24 == IN_LOOPBACKNET;
    return strcasecmp(host, "localhost") == 0 || strcmp(host, "[::1]") == 0;
}

struct connection *connection_new(const char *url, struct error *err)
{
    struct connection *connection = NULL;
    CURLU *parts = curl_url();
    char *host = NULL;

    if ((strncasecmp(url, "http://", 7) == 0 || strncasecmp(url, "https://", 8) == 0) &&
        curl_url_set(parts, CURLUPART_URL, url, 0) == CURLUE_OK &&
        curl_url_get(parts, CURLUPART_HOST, &host, 0) == CURLUE_OK) {
        size_t len = strlen(url);
        connection = xalloc(sizeof(*connection));
        connection->curl = curl_easy_init();
        connection->url = xmemdup(url, len - (url[len - 1] == '/'));
        connection->loopback = is_loopback(host);
    } else {
        error_set(err, ERR_INVALID, "invalid_url", "'%s' is not an http:// or https:// URL", url);
    }
    curl_free(host);
    curl_url_cleanup(parts);
    return connection;
}

void connection_free(struct connection *connection)
{
    if (!connection)
        return;
    curl_easy_cleanup(connection->curl);
    curl_slist_free_all(connection->headers);
    free(connection->url);
    free(connection);
}

const char *connection_url(const struct connection *connection)
{
    return connection->url;
}

bool connection_is_loopback(const struct connection *connection)
{
    return connection->loopback;
}

void connection_add_header(struct connection *connection, const char *name, const char *value)
{
    scoped_free char *header = xprintf("%s: %s", name, value);

    for (char *at = header; (at = strpbrk(at, "\r\n"));)
        *at = '?';
    connection->has_idempotency_key |= strcmp(name, "Idempotency-Key") == 0;
    connection->headers = curl_slist_append(connection->headers, header);
}

void connection_set_key(struct connection *connection, const char *key)
{
    scoped_free char *authorization = xprintf("Authorization: Bearer %s", key);
    const char *headers[] = {authorization, "Content-Type: application/json", "Expect:"};

    curl_slist_free_all(connection->headers);
    connection->headers = NULL;
    connection->has_idempotency_key = false;
    for (size_t i = 0; i < countof(headers); i++)
        connection->headers = curl_slist_append(connection->headers, headers[i]);
    const char *project = getenv(PROJECT_VARIABLE);
    if (project && *project)
        connection_add_header(connection, PROJECT_HEADER, project);
}

const char **connection_headers(const struct connection *connection, const char *const *more)
{
    const char **lines = NULL;
    size_t count = 0;

    for (const struct curl_slist *at = connection->headers; at; at = at->next)
        *array_push(lines, count) = at->data;
    for (; *more; more++)
        *array_push(lines, count) = *more;
    *array_push(lines, count) = NULL;
    return lines;
}

static size_t collect(char *bytes, size_t size, size_t count, void *body)
{
    buf_add(body, bytes, size * count);
    return size * count;
}

static CURL *prepare(struct connection *connection, const char *path, struct buf *body)
{
    scoped_free char *url = xprintf("%s%s", connection->url, path);
    CURL *curl = connection->curl;

    curl_easy_reset(curl);
    curl_easy_setopt(curl, CURLOPT_URL, url);
    curl_easy_setopt(curl, CURLOPT_USERAGENT, "reprise/" REPRISE_VERSION);
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, CONNECT_SECONDS);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, SILENCE_SECONDS);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, collect);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, body);
    const char *authorities = getenv("SSL_CERT_FILE");
    if (authorities && *authorities)
        curl_easy_setopt(curl, CURLOPT_CAINFO, authorities);
    if (connection->loopback)
        curl_easy_setopt(curl, CURLOPT_NOPROXY, "*");
    return curl;
}

bool connection_answers(struct connection *connection)
{
    scoped_buf struct buf body = {0};
    CURL *curl = prepare(connection, "/healthz", &body);

    curl_easy_setopt(curl, CURLOPT_TIMEOUT, PROBE_SECONDS);
    return curl_easy_perform(curl) != CURLE_COULDNT_CONNECT;
}

static int read_reply(const struct connection *connection, long status, struct response *response,
                      struct error *err)
{
    bool is_json =
        json_parse_wrapped(buf_str(&response->body), response->body.len, &response->json, err) == 0;

    if (is_json && status / 100 == 2)
        return 0;
    if (status == 401)
        return error_set(err, ERR_UNAUTHORIZED, "refused",
                         "%s refused the key; set REPRISE_API_KEY to one of its keys",
                         connection->url);
    scoped_free char *code = is_json ? json_strdup(json_get(response->json, "code")) : NULL;
    scoped_free char *detail = is_json ? json_strdup(json_get(response->json, "detail")) : NULL;
    enum error_kind kind = status == 403   ? ERR_FORBIDDEN
                           : status == 507 ? ERR_DISK_FULL
                                           : ERR_INVALID;
    if (code && detail)
        return error_set(err, kind, "refused", "%s (%s)", detail, code);
    return error_set(err, ERR_UNAVAILABLE, "refused",
                     "%s answered with status %ld, and not as a Reprise server would",
                     connection->url, status);
}

/* Returns the reply's status, or -1. */
static long perform(struct connection *connection, struct error *err)
{
    long status = 0;

    curl_easy_setopt(connection->curl, CURLOPT_HTTPHEADER, connection->headers);
    CURLcode outcome = curl_easy_perform(connection->curl);
    if (outcome == CURLE_PARTIAL_FILE)
        return error_set(err, ERR_UNAVAILABLE, "unreachable",
                         "%s broke off its reply; its log may say why", connection->url);
    if (outcome != CURLE_OK)
        return error_set(err, ERR_UNAVAILABLE, "unreachable", "cannot reach %s: %s",
                         connection->url, curl_easy_strerror(outcome));
    curl_easy_getinfo(connection->curl, CURLINFO_RESPONSE_CODE, &status);
    return status;
}

static size_t note_header(char *line, size_t size, size_t len, void *had_no_effect)
{
    static const char wanted[] = RETRY_HEADER ": true";

    if (len >= strlen(wanted) && strncasecmp(line, wanted, strlen(wanted)) == 0)
        *(bool *)had_no_effect = true;
    return len;
}

/* Sends it again while the server asks for that, as it does when a project moves or the database
 * is away, and if that is safe. `refusal` collects the body of such a reply. */
static long perform_patiently(struct connection *connection, bool is_repeatable,
                              struct buf *refusal, struct error *err)
{
    int64_t deadline = clock_monotonic_ms() + UNAVAILABLE_PATIENCE_MS;

    for (bool told = false;; told = true) {
        bool had_no_effect = false;
        curl_off_t pause = 0;
        curl_easy_setopt(connection->curl, CURLOPT_HEADERFUNCTION, note_header);
        curl_easy_setopt(connection->curl, CURLOPT_HEADERDATA, &had_no_effect);
        long status = perform(connection, err);
        curl_easy_getinfo(connection->curl, CURLINFO_RETRY_AFTER, &pause);
        if (status != 503 || pause <= 0 || !(is_repeatable || had_no_effect) ||
            pause > (deadline - clock_monotonic_ms()) / 1000)
            return status;
        if (!told)
            say(stderr, "reprise: %s is unavailable for the moment; trying again\n",
                connection->url);
        buf_free(refusal);
        sleep((unsigned)pause);
    }
}

/* `body` is NULL for none. */
static int exchange(struct connection *connection, const char *method, const char *path,
                    const char *body, size_t len, struct response *response, struct error *err)
{
    response_free(response);
    CURL *curl = prepare(connection, path, &response->body);
    curl_easy_setopt(curl, CURLOPT_CUSTOMREQUEST, method);
    if (body) {
        curl_easy_setopt(curl, CURLOPT_POSTFIELDS, body);
        curl_easy_setopt(curl, CURLOPT_POSTFIELDSIZE_LARGE, (curl_off_t)len);
        /* libcurl silently sends a request again when a reused connection dies. */
        curl_easy_setopt(curl, CURLOPT_FRESH_CONNECT, 1L);
    }
    long status =
        perform_patiently(connection, strcmp(method, "GET") == 0 || connection->has_idempotency_key,
                          &response->body, err);
    return status < 0 ? -1 : read_reply(connection, status, response, err);
}

int connection_request(struct connection *connection, const char *path, struct json body,
                       struct response *response, struct error *err)
{
    return exchange(connection, body.text ? "POST" : "GET", path, body.text, body.len, response,
                    err);
}

int connection_send(struct connection *connection, const char *method, const char *path,
                    const struct buf *bytes, struct response *response, struct error *err)
{
    return exchange(connection, method, path, buf_str(bytes), bytes->len, response, err);
}

struct sink {
    CURL *curl;
    int fd;
    int cause; /* The errno of a write that failed. */
    struct buf *refusal;
};

static size_t save(char *bytes, size_t size, size_t count, void *arg)
{
    struct sink *sink = arg;
    long status = 0;

    curl_easy_getinfo(sink->curl, CURLINFO_RESPONSE_CODE, &status);
    if (status != 200)
        return collect(bytes, size, count, sink->refusal);
    if (file_write_all(sink->fd, bytes, size * count) == 0)
        return size * count;
    sink->cause = errno;
    return 0;
}

int connection_download(struct connection *connection, const char *path, int fd, const char *name,
                        struct error *err)
{
    scoped_response struct response refusal = {0};
    struct sink sink = {prepare(connection, path, NULL), fd, 0, &refusal.body};

    curl_easy_setopt(sink.curl, CURLOPT_WRITEFUNCTION, save);
    curl_easy_setopt(sink.curl, CURLOPT_WRITEDATA, &sink);
    long status = perform_patiently(connection, true, &refusal.body, err);
    errno = sink.cause;
    if (sink.cause)
        return error_errno(err, "cannot write to %s", name);
    if (status < 0)
        return -1;
    return status == 200 ? 0 : read_reply(connection, status, &refusal, err);
}
