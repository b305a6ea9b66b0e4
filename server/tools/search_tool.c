/* A tool that asks a search engine. The server sends the query, so no sandbox has the key. */
#include "server/tools/http_tool.h"

#include "base/io/http_client.h"
#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/mem.h"

#include <string.h>

#define BRAVE_URL "https://api.search.brave.com/res/v1/web/search"
#define DEFAULT_RESULTS 10
#define MAX_RESULTS 20

#define PARAMETERS                                                                         \
    "{\"type\":\"object\",\"properties\":{\"query\":{\"type\":\"string\",\"minLength\":1," \
    "\"maxLength\":2000}},\"required\":[\"query\"],\"additionalProperties\":false}"

struct search_tool {
    struct http_tool http;
    int is_brave;
    int64_t max_results;
};

static void close_tool(void *state)
{
    struct search_tool *tool = state;

    endpoint_free(&tool->http.endpoint);
    free(tool->http.name);
    free(tool);
}

static int read_config(struct search_tool *tool, struct json config, const char *path,
                       struct error *err)
{
    const char *const *known = FIELDS("type", "description", "approval", "timeout_seconds",
                                      "provider", "url", "api_key", "headers", "max_results");
    struct endpoint *endpoint = &tool->http.endpoint;
    scoped_free char *url = xstrdup(BRAVE_URL);
    scoped_free char *key = NULL;

    if (fields_check(config, path, known, err) < 0 ||
        field_require(config, path, "provider", err) < 0 ||
        field_choice(config, path, "provider", FIELDS("searxng", "brave"), &tool->is_brave, err) <
            0 ||
        field_require(config, path, tool->is_brave ? "api_key" : "url", err) < 0 ||
        field_secret(config, path, "url", &url, err) < 0 ||
        field_secret(config, path, "api_key", &key, err) < 0 ||
        field_int(config, path, "max_results", 1, MAX_RESULTS, &tool->max_results, err) < 0 ||
        endpoint_set_url(endpoint, url, tool->is_brave ? "/res/v1/web/search" : "/search", path,
                         "url", err) < 0)
        return -1;
    if (key && !tool->is_brave)
        return error_field(err, "invalid_field", path, "api_key",
                           "SearXNG takes none; use \"headers\" for a proxy in front of it");
    http_tool_note_secret_url(endpoint, json_get(config, "url"));
    endpoint_set_header(endpoint, "Accept", "application/json");
    if (key) {
        endpoint_set_header(endpoint, "X-Subscription-Token", key);
        secrets_add(&endpoint->secrets, key);
    }
    return endpoint_read_headers(endpoint, config, path, err);
}

static void *open_tool(struct http_client *client, const char *name, struct json config,
                       const char *path, struct error *err)
{
    struct search_tool *tool =
        xnew(struct search_tool, {client, xstrdup(name)}, .max_results = DEFAULT_RESULTS);

    if (read_config(tool, config, path, err) == 0)
        return tool;
    close_tool(tool);
    return NULL;
}

static int derive(void *state, const struct tool_inspector *inspector, struct buf *out,
                  struct error *err)
{
    const struct search_tool *tool = state;

    json_put_str(out, "description",
                 "Searches the web. Returns a list of {\"title\", \"url\", \"snippet\"}.");
    json_put(out, "parameters", JSON_LITERAL(PARAMETERS));
    json_put_str(out, "effect", "read");
    json_put_str(out, "host", strrchr(tool->http.endpoint.origin, '/') + 1);
    return 0;
}

static void put_hit(struct buf *out, struct json hit, const char *snippet)
{
    const char *const keys[][2] = {{"title", "title"}, {"url", "url"}, {"snippet", snippet}};

    json_open(out, NULL, '{');
    for (size_t i = 0; i < countof(keys); i++) {
        struct json text = json_get(hit, keys[i][1]);
        json_put(out, keys[i][0], json_type(text) == JSON_STRING ? text : JSON_LITERAL("\"\""));
    }
    json_close(out, '}');
}

static int read_result(const void *state, struct buf *reply, struct buf *result, struct error *err)
{
    const struct search_tool *tool = state;
    scoped_buf struct buf whole = {0};
    int64_t count = 0;

    http_tool_read_result(&tool->http, reply, &whole, err);
    struct json found = json_of(&whole);
    if (json_type(found) != JSON_OBJECT)
        return error_set(err, ERR_UNPROCESSABLE, "tool_error",
                         "%s answered with something other than search results in JSON",
                         tool->http.name);
    struct json hits = json_get(tool->is_brave ? json_get(found, "web") : found, "results");
    json_open(result, NULL, '[');
    json_each (hit, hits)
        if (count++ < tool->max_results)
            put_hit(result, hit, tool->is_brave ? "description" : "content");
    json_close(result, ']');
    return 0;
}

static void *start_call(void *state, const struct tool_request *request, tool_replied *done,
                        void *arg)
{
    const struct search_tool *tool = state;
    const char *address = tool->http.endpoint.url;
    scoped_free char *query = json_strdup(json_get(request->arguments, "query"));
    scoped_free char *escaped = url_escape(query ?: "");
    scoped_buf struct buf url = {0};

    buf_printf(&url, "%s%cq=%s", address, strchr(address, '?') ? '&' : '?', escaped);
    if (tool->is_brave)
        buf_printf(&url, "&count=%d&text_decorations=false", (int)tool->max_results);
    else
        buf_puts(&url, "&format=json");
    return http_tool_get(&tool->http, url.data, request, done, arg);
}

const struct tool_kind search_tool_kind = {
    .type = "web_search",
    .open = open_tool,
    .derive = derive,
    .close = close_tool,
    .start = start_call,
    .cancel = http_tool_cancel,
    .read_result = read_result,
};
