#include "base/io/endpoint.h"

#include "base/io/http_client.h"
#include "base/json/fields.h"
#include "base/mem.h"

#include <ctype.h>
#include <curl/curl.h>
#include <string.h>

#define LONG_VALUE 16
#define LONGEST_CREDENTIAL_NAME 48
#define MAX_CREDENTIAL_HEADERS 4

static void note_url_secrets(struct secrets *secrets, CURLU *url)
{
    scoped_free char *password = url_part(url, CURLUPART_PASSWORD, CURLU_URLDECODE);
    scoped_free char *query = url_part(url, CURLUPART_QUERY, 0);

    secrets_add(secrets, password);
    for (char *rest = query, *value; (value = strsep(&rest, "&"));) {
        const char *name = strsep(&value, "=");
        if (!value || (!secrets_named_like_one(name) && strlen(value) < LONG_VALUE) ||
            strcmp(name, "api-version") == 0)
            continue;
        char *decoded = curl_easy_unescape(NULL, value, 0, NULL);
        secrets_add(secrets, value);
        secrets_add(secrets, decoded ? decoded : "");
        curl_free(decoded);
    }
}

static void end_path_with(CURLU *url, const char *suffix)
{
    scoped_free char *path = url_part(url, CURLUPART_PATH, 0);
    size_t len = strlen(path), suffix_len = strlen(suffix);

    while (len && path[len - 1] == '/')
        len--;
    if (len >= suffix_len && strncmp(path + len - suffix_len, suffix, suffix_len) == 0)
        len -= suffix_len;
    scoped_free char *whole = xprintf("%.*s%s", (int)len, path, suffix);
    curl_url_set(url, CURLUPART_PATH, whole, 0);
}

int endpoint_set_url(struct endpoint *endpoint, const char *url, const char *suffix,
                     const char *path, const char *key, struct error *err)
{
    CURLU *parsed = curl_url();
    bool valid = curl_url_set(parsed, CURLUPART_URL, url, 0) == CURLUE_OK;
    scoped_free char *scheme = url_part(parsed, CURLUPART_SCHEME, 0);
    scoped_free char *host = url_part(parsed, CURLUPART_HOST, 0);
    scoped_free char *port = url_part(parsed, CURLUPART_PORT, CURLU_DEFAULT_PORT);

    valid = valid && (strcmp(scheme, "http") == 0 || strcmp(scheme, "https") == 0);
    if (valid) {
        if (*suffix)
            end_path_with(parsed, suffix);
        endpoint->url = url_part(parsed, CURLUPART_URL, 0);
        endpoint->origin = xprintf("%s://%s:%s", scheme, host, port);
        note_url_secrets(&endpoint->secrets, parsed);
    }
    curl_url_cleanup(parsed);
    if (!valid)
        return error_field(err, "invalid_field", path, key,
                           "expected a URL that starts with http:// or https://");
    return 0;
}

void endpoint_set_header(struct endpoint *endpoint, const char *name, const char *value)
{
    size_t len = strlen(name), at = 0;

    while (at < endpoint->header_count && (strncasecmp(endpoint->headers[at], name, len) != 0 ||
                                           endpoint->headers[at][len] != ':'))
        at++;
    if (at == endpoint->header_count) {
        endpoint->headers = xrealloc(endpoint->headers, (at + 2) * sizeof(char *));
        endpoint->headers[at] = endpoint->headers[at + 1] = NULL;
        endpoint->header_count++;
    }
    free(endpoint->headers[at]);
    endpoint->headers[at] = xprintf("%s: %s", name, value);
}

int endpoint_check_header_name(const char *name, const char *path, struct error *err)
{
    static const char *const ours[] = {"Content-Length", "Transfer-Encoding", "Expect",
                                       "Connection",     "Accept-Encoding",   "Idempotency-Key"};
    const char *at = name;

    while (*at && (isalnum((unsigned char)*at) || strchr("!#$%&'*+-.^_`|~", *at)))
        at++;
    if (*at || !*name)
        return error_field(err, "invalid_field", path, name, "is not a header's name");
    for (size_t i = 0; i < countof(ours); i++)
        if (strcasecmp(name, ours[i]) == 0)
            return error_field(err, "invalid_field", path, name, "only Reprise sets this header");
    return 0;
}

bool is_credential_name(const char *name)
{
    return is_python_name(name) && strlen(name) <= LONGEST_CREDENTIAL_NAME;
}

int credential_name_read(struct json object, const char *path, char **name, struct error *err)
{
    if (field_require(object, path, "credential", err) < 0 ||
        field_str(object, path, "credential", name, err) < 0)
        return -1;
    return is_credential_name(*name)
               ? 0
               : error_field(err, "invalid_field", path, "credential", CREDENTIAL_NAME_RULE);
}

static void remove_header(struct endpoint *endpoint, const char *name)
{
    size_t len = strlen(name);

    for (size_t at = 0; at < endpoint->header_count; at++) {
        char **line = &endpoint->headers[at];
        if (strncasecmp(*line, name, len) == 0 && (*line)[len] == ':') {
            free(*line);
            memmove(line, line + 1, (endpoint->header_count-- - at) * sizeof(*line));
            return;
        }
    }
}

static int read_credential_header(struct endpoint *endpoint, const char *name, struct json source,
                                  const char *headers_path, struct error *err)
{
    scoped_free char *path = xprintf("%s.%s", headers_path, name);

    if (!endpoint->takes_credentials)
        return error_field(err, "invalid_field", path, NULL, "cannot take a credential here");
    if (endpoint->credential_count == MAX_CREDENTIAL_HEADERS)
        return error_field(err, "invalid_field", path, NULL, "at most %d headers take credentials",
                           MAX_CREDENTIAL_HEADERS);
    struct credential_header *header =
        array_push(endpoint->credentials, endpoint->credential_count);
    *header = (struct credential_header){xstrdup(name), .prefix = xstrdup("")};
    remove_header(endpoint, name);
    if (fields_check(source, path, FIELDS("credential", "prefix"), err) < 0 ||
        credential_name_read(source, path, &header->credential, err) < 0 ||
        field_str(source, path, "prefix", &header->prefix, err) < 0)
        return -1;
    for (const char *at = header->prefix; *at; at++)
        if (!isprint((unsigned char)*at))
            return error_field(err, "invalid_field", path, "prefix", "expected printable ASCII");
    return 0;
}

int endpoint_read_headers(struct endpoint *endpoint, struct json config, const char *path,
                          struct error *err)
{
    return endpoint_read_headers_at(endpoint, config, path, "headers", err);
}

int endpoint_read_headers_at(struct endpoint *endpoint, struct json config, const char *path,
                             const char *member, struct error *err)
{
    scoped_free char *headers_path = xprintf("%s.%s", path, member);
    struct json headers = {0};

    if (field_get(config, path, member, JSON_OBJECT, &headers, err) < 0)
        return -1;
    json_each_member (key, source, headers) {
        scoped_free char *name = json_strdup(key);
        scoped_free char *value = NULL;
        if (endpoint_check_header_name(name, headers_path, err) < 0)
            return -1;
        if (json_get(source, "credential").text) {
            if (read_credential_header(endpoint, name, source, headers_path, err) < 0)
                return -1;
            continue;
        }
        if (field_require(headers, headers_path, name, err) < 0 ||
            field_secret(headers, headers_path, name, &value, err) < 0)
            return -1;
        endpoint_set_header(endpoint, name, value);
        if (json_type(source) == JSON_STRING && !secrets_named_like_one(name))
            continue;
        /* A service may echo "Bearer TOKEN" without its first word. */
        const char *space = strchr(value, ' ');
        secrets_add(&endpoint->secrets, value);
        secrets_add(&endpoint->secrets, space ? space + 1 : "");
    }
    return 0;
}

void endpoint_add_headers(struct endpoint *endpoint, const struct endpoint *other)
{
    for (size_t i = 0; i < other->header_count; i++) {
        const char *line = other->headers[i];
        scoped_free char *name = xmemdup(line, strcspn(line, ":"));
        endpoint_set_header(endpoint, name, line + strlen(name) + strlen(": "));
    }
    secrets_add_all(&endpoint->secrets, &other->secrets);
}

void endpoint_free(struct endpoint *endpoint)
{
    for (size_t i = 0; i < endpoint->credential_count; i++) {
        free(endpoint->credentials[i].name);
        free(endpoint->credentials[i].credential);
        free(endpoint->credentials[i].prefix);
    }
    free(endpoint->credentials);
    for (size_t i = 0; i < endpoint->header_count; i++)
        free(endpoint->headers[i]);
    free(endpoint->headers);
    free(endpoint->url);
    free(endpoint->origin);
    secrets_free(&endpoint->secrets);
}
