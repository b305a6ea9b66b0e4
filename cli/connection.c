#include "cli/connection.h"

#include "base/mem.h"

#include <arpa/inet.h>
#include <curl/curl.h>
#include <string.h>

#define CONNECT_SECONDS 10L
/* Above the longest ?wait that a command asks for. */
#define SILENCE_SECONDS 120L
#define PROBE_SECONDS 5L

struct connection {
    CURL *curl;
    char *url;
    bool loopback;
    struct curl_slist *headers;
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

void connection_set_key(struct connection *connection, const char *key)
{
    scoped_free char *authorization = xprintf("Authorization: Bearer %s", key);
    const char *headers[] = {authorization, "Content-Type: application/json", "Expect:"};

    curl_slist_free_all(connection->headers);
    connection->headers = NULL;
    for (size_t i = 0; i < countof(headers); i++)
        connection->headers = curl_slist_append(connection->headers, headers[i]);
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
    if (code && detail)
        return error_set(err, ERR_INVALID, "refused", "%s (%s)", detail, code);
    return error_set(err, ERR_UNAVAILABLE, "refused",
                     "%s answered with status %ld, and not as a Reprise server would",
                     connection->url, status);
}

int connection_request(struct connection *connection, const char *path, struct json body,
                       struct response *response, struct error *err)
{
    long status = 0;

    response_free(response);
    CURL *curl = prepare(connection, path, &response->body);
    curl_easy_setopt(curl, CURLOPT_HTTPHEADER, connection->headers);
    if (body.text) {
        curl_easy_setopt(curl, CURLOPT_POSTFIELDS, body.text);
        curl_easy_setopt(curl, CURLOPT_POSTFIELDSIZE_LARGE, (curl_off_t)body.len);
        /* libcurl silently sends a request again when a reused connection dies. */
        curl_easy_setopt(curl, CURLOPT_FRESH_CONNECT, 1L);
    }
    CURLcode outcome = curl_easy_perform(curl);
    if (outcome != CURLE_OK)
        return error_set(err, ERR_UNAVAILABLE, "unreachable", "cannot reach %s: %s",
                         connection->url, curl_easy_strerror(outcome));
    curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &status);
    return read_reply(connection, status, response, err);
}
