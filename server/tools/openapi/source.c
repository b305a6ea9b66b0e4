#include "server/tools/openapi/source.h"

#include "base/file.h"
#include "base/io/http_client.h"
#include "base/json/fields.h"
#include "base/mem.h"
#include "server/tools/http_tool.h"

#include <curl/curl.h>
#include <string.h>

#define FETCH_MS 30000
#define MAX_SERVER (16 * KIB) /* It is scanned for each variable in its URL. */

static bool is_url(const char *spec)
{
    return strncmp(spec, "http://", strlen("http://")) == 0 ||
           strncmp(spec, "https://", strlen("https://")) == 0;
}

static bool on_data(void *arg, struct http_transfer *transfer, const char *bytes, size_t len)
{
    struct buf *text = arg;

    buf_add(text, bytes, len);
    return text->len <= DOCUMENT_MAX_BYTES;
}

/* The API's headers go to no host but its own. */
static int fetch(const char *url, const struct endpoint *api, struct buf *text, struct error *err)
{
    scoped_endpoint struct endpoint home = {0};

    if (endpoint_set_url(&home, url, "", NULL, NULL, err) < 0)
        return -1;
    bool is_own = api->origin && strcmp(api->origin, home.origin) == 0;
    struct http_outgoing request = {"GET", home.url,
                                    is_own ? (const char *const *)api->headers : NULL,
                                    .timeout_ms = FETCH_MS, .decompress = true};
    int status = http_perform(&request, &(struct http_handlers){on_data}, text, err);
    if (status / 100 == 2 || text->len > DOCUMENT_MAX_BYTES)
        return 0;
    if (status < 0)
        return error_set(err, err->kind, err->code, "%s: %s", home.origin, err->message);
    return error_set(err, ERR_UNAVAILABLE, "http_failed", "%s answered HTTP %d%s", home.origin,
                     status, status / 100 == 3 ? ", a redirect that is not followed" : "");
}

/* The document's first server, with its variables' defaults, as seen from `spec`. */
static char *own_server(const struct document *document, const char *spec)
{
    struct json server = json_at(json_get(document->root, "servers"), 0);
    scoped_free char *template = json_strdup(json_get(server, "url"));
    scoped_buf struct buf filled = {0};

    if (server.len > MAX_SERVER)
        return xstrdup("");
    for (const char *at = template ?: "/"; *at; at++) {
        const char *end = *at == '{' ? strchr(at, '}') : NULL;
        scoped_free char *name = end ? xmemdup(at + 1, (size_t)(end - at - 1)) : NULL;
        struct json value = name
                                ? json_get(json_get(json_get(server, "variables"), name), "default")
                                : (struct json){0};
        if (json_type(value) == JSON_STRING)
            json_decode(value, &filled);
        else if (value.text)
            buf_add(&filled, value.text, value.len);
        else
            buf_putc(&filled, *at);
        at = value.text ? end : at;
    }
    CURLU *url = curl_url();
    if (is_url(spec))
        curl_url_set(url, CURLUPART_URL, spec, 0);
    bool valid = curl_url_set(url, CURLUPART_URL, buf_str(&filled), 0) == CURLUE_OK;
    char *whole = valid ? url_part(url, CURLUPART_URL, 0) : xstrdup("");
    curl_url_cleanup(url);
    return whole;
}

static int read_base_url(struct endpoint *endpoint, struct json config, const char *path,
                         struct error *err)
{
    scoped_free char *url = NULL;

    if (field_secret(config, path, "base_url", &url, err) < 0)
        return -1;
    if (!url && json_count(json_get(config, "headers")))
        return error_field(err, "missing_field", path, "base_url",
                           "is required with \"headers\", so that the document cannot choose "
                           "where they are sent");
    if (!url)
        return 0;
    if (strpbrk(url, "{}"))
        return error_field(err, "invalid_field", path, "base_url", "may hold no braces");
    if (endpoint_set_url(endpoint, url, "", path, "base_url", err) < 0)
        return -1;
    http_tool_note_secret_url(endpoint, json_get(config, "base_url"));
    return 0;
}

int source_read(struct document *document, struct endpoint *endpoint, struct json config,
                const char *path, struct error *err)
{
    scoped_free char *spec = NULL;
    scoped_buf struct buf text = {0};

    if (field_require(config, path, "spec", err) < 0 ||
        field_str(config, path, "spec", &spec, err) < 0 ||
        read_base_url(endpoint, config, path, err) < 0 ||
        endpoint_read_headers(endpoint, config, path, err) < 0)
        return -1;
    if ((is_url(spec) ? fetch(spec, endpoint, &text, err)
                      : file_read(spec, DOCUMENT_MAX_BYTES, &text, err)) < 0 ||
        document_read(document, buf_str(&text), text.len, err) < 0)
        return error_field(err, "invalid_field", path, "spec", "%s", err->message);
    if (endpoint->url)
        return 0;
    scoped_free char *url = own_server(document, spec);
    if (strpbrk(url, "{}") || endpoint_set_url(endpoint, url, "", path, "base_url", err) < 0)
        return error_field(err, "missing_field", path, "base_url",
                           "is required, since the document names no http or https server");
    return 0;
}
