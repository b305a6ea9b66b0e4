#include "server/policy/exchange.h"

#include "base/base64.h"
#include "base/json/fields.h"
#include "base/mem.h"
#include "server/policy/placeholders.h"

#include <ctype.h>
#include <string.h>

#define MAX_URL (32 * KIB)
#define MAX_HEADERS 256
#define MAX_HEADER_BYTES (64 * KIB)

#define refuse(err, ...) error_set(err, ERR_INVALID, "invalid_request", __VA_ARGS__)

bool exchange_is_target(struct json target)
{
    char start[16];

    json_copy(target, start, sizeof(start));
    return strstr(start, "://") != NULL;
}

bool exchange_is_read(struct json arguments)
{
    return choice_index(json_get(arguments, "method"), FIELDS("GET", "HEAD")) >= 0;
}

bool is_header_name(const char *name)
{
    const char *at = name;

    while (*at && (isalnum((unsigned char)*at) || strchr("!#$%&'*+-.^_`|~", *at)))
        at++;
    return *name && !*at;
}

static bool is_among(const char *name, const char *const *names)
{
    while (*names && strcasecmp(name, *names) != 0)
        names++;
    return *names != NULL;
}

bool is_hop_header(const char *name)
{
    return is_among(name, FIELDS("Connection", "Keep-Alive", "Proxy-Connection", "TE", "Trailer",
                                 "Proxy-Authorization", "Proxy-Authenticate", "Transfer-Encoding",
                                 "Upgrade"));
}

static int read_url(struct json target, const struct buf *text, struct exchange *exchange,
                    struct error *err)
{
    const char *url = buf_str(text);

    if (text->len > MAX_URL)
        return refuse(err, "The URL is longer than 32 KiB");
    for (size_t i = 0; i < text->len; i++)
        if (!isgraph((unsigned char)url[i]) || url[i] == '#')
            return refuse(err, "The URL holds a character that must be percent-encoded");
    exchange->secure = strncmp(url, "https://", strlen("https://")) == 0;
    if (!exchange->secure && strncmp(url, "http://", strlen("http://")) != 0)
        return refuse(err, "The URL must start with http:// or https://");
    const char *authority = strchr(url, '/') + 2;
    size_t len = strcspn(authority, "/?"), query_at = strcspn(url, "?");
    scoped_free char *origin = xmemdup(url, (size_t)(authority - url) + len);

    if (memchr(authority, '@', len))
        return refuse(err, "The URL holds a user name; send an Authorization header instead");
    bool valid = host_port_parse(authority, len, &exchange->to);
    if (!exchange->to.port)
        exchange->to.port = exchange->secure ? 443 : 80;
    if (!valid)
        return refuse(err, "%.300s does not name a host, or an address in its usual form", origin);
    if (!json_is(target, origin))
        return refuse(err, "The call's target is not the origin of its URL");
    exchange->address = xmemdup(url, query_at);
    exchange->query = xstrdup(url + query_at);
    return 0;
}

static int add_header(struct exchange *exchange, const char *name, struct json text,
                      struct error *err)
{
    scoped_buf struct buf value = {0};

    if (json_type(text) != JSON_STRING)
        return refuse(err, "The header %.100s is not text", name);
    json_decode(text, &value);
    for (size_t i = 0; i < value.len; i++)
        if (iscntrl((unsigned char)value.data[i]) && value.data[i] != '\t')
            return refuse(err, "The header %.100s holds a control character", name);
    if (exchange->header_count == MAX_HEADERS)
        return refuse(err, "The request has more than %d headers", MAX_HEADERS);
    *array_push(exchange->headers, exchange->header_count) =
        (struct header){xstrdup(name), xstrdup(buf_str(&value))};
    return 0;
}

static int check_header_name(const char *name, struct error *err)
{
    scoped_free char *plain = xstrdup(name);

    if (!is_header_name(name))
        return refuse(err, "A header's name is not valid");
    /* Many servers read "_" as "-". */
    for (char *at = plain; (at = strchr(at, '_'));)
        *at = '-';
    if (strcasecmp(plain, "Host") == 0)
        return refuse(err, "The Host header may not differ from the URL's host");
    if (is_hop_header(plain) ||
        is_among(plain, FIELDS("Content-Length", "Expect", "Accept-Encoding")))
        return refuse(err, "Only Reprise sets the header %s", name);
    /* These would pass a write off as a read, or as another method that is allowed. */
    if (is_among(plain, FIELDS("X-HTTP-Method-Override", "X-HTTP-Method", "X-Method-Override")))
        return refuse(err, "The header %s is not allowed; use the method itself", name);
    return 0;
}

static int read_headers(struct json headers, struct exchange *exchange, struct error *err)
{
    if (headers.len > MAX_HEADER_BYTES)
        return refuse(err, "The request's headers are larger than 64 KiB");
    json_each_member (key, values, headers) {
        scoped_free char *name = json_strdup(key);
        if (check_header_name(name, err) < 0)
            return -1;
        if (json_type(values) != JSON_ARRAY && add_header(exchange, name, values, err) < 0)
            return -1;
        json_each (value, values)
            if (add_header(exchange, name, value, err) < 0)
                return -1;
    }
    return 0;
}

static int read_body(struct json arguments, struct buf *body, struct error *err)
{
    scoped_buf struct buf encoded = {0};
    struct json text = {0}, binary = {0};

    if (field_get(arguments, "", "body", JSON_STRING, &text, err) < 0 ||
        field_get(arguments, "", "body_base64", JSON_STRING, &binary, err) < 0)
        return refuse(err, "%s", err->message);
    json_decode(text, body);
    json_decode(binary, &encoded);
    if ((text.text && binary.text) || !base64_decode(body, buf_str(&encoded), encoded.len))
        return refuse(err, "Expected either body, or body_base64 in Base64");
    if (body->len > EXCHANGE_MAX_BODY)
        return error_set(err, ERR_TOO_LARGE, "request_too_large",
                         "The request's body is larger than 10 MiB");
    return 0;
}

int exchange_read(struct json target, struct json arguments, struct exchange *exchange,
                  struct error *err)
{
    const char *const *known = FIELDS("method", "url", "headers", "body", "body_base64");
    scoped_buf struct buf url = {0};
    struct json headers = {0};

    if (fields_check(arguments, "", known, err) < 0 ||
        field_get(arguments, "", "headers", JSON_OBJECT, &headers, err) < 0)
        return refuse(err, "%s", err->message);
    json_copy(json_get(arguments, "method"), exchange->method, sizeof(exchange->method));
    if (!is_method(exchange->method))
        return refuse(err, "The method is not a word in capitals");
    if (is_among(exchange->method, FIELDS("CONNECT", "TRACE", "TRACK")))
        return refuse(err, "The method %s is not allowed", exchange->method);
    json_decode(json_get(arguments, "url"), &url);
    if (read_url(target, &url, exchange, err) < 0 || read_headers(headers, exchange, err) < 0)
        return -1;
    return read_body(arguments, &exchange->body, err);
}

void exchange_free(struct exchange *exchange)
{
    for (size_t i = 0; i < exchange->header_count; i++) {
        free(exchange->headers[i].name);
        free(exchange->headers[i].value);
    }
    free(exchange->headers);
    free(exchange->address);
    free(exchange->query);
    buf_free(&exchange->body);
    *exchange = (struct exchange){0};
}

int exchange_check(struct json target, struct json arguments, bool write,
                   const struct exchange_grants *grants, struct error *err)
{
    scoped_exchange struct exchange exchange = {0};
    const struct host_port *to = &exchange.to;

    if (exchange_read(target, arguments, &exchange, err) < 0)
        return -1;
    if (write == exchange_is_read(arguments))
        return refuse(err, "The call's effect is not that of its method");
    scoped_free char *origin = json_strdup(target);
    if (!hosts_allow(grants->hosts, to, exchange.method))
        return error_set(err, ERR_FORBIDDEN, "host_not_allowed",
                         "This run may not send %s to %s: %s", exchange.method, origin,
                         json_count(grants->hosts) ? "its allow_hosts does not include that"
                                                   : "it has no network, as allow_hosts is empty");
    if (!hosts_allow(grants->ceiling, to, exchange.method))
        return error_set(err, ERR_FORBIDDEN, "host_not_allowed",
                         "This server's ceiling no longer allows %s to %s", exchange.method,
                         origin);
    return placeholders_check(grants->vault, grants->secrets, &exchange, err);
}
