#include "server/tools/openapi/entry.h"

#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/log.h"
#include "base/mem.h"
#include "server/policy/write_settings.h"
#include "server/tools/http_tool.h"
#include "server/tools/mcp/shapes.h"
#include "server/tools/openapi/operations.h"
#include "server/tools/openapi/source.h"

#include <string.h>

#define MAX_TOOLS 4096
#define MAX_DEFINITIONS (12 * MIB)
#define MAX_ABOUT 200

/* Settings of the entry that hold for each operation, unless its override differs. */
#define SHARED_FIELDS \
    "timeout_seconds", "idempotent", "idempotency_window_seconds", "refusal_statuses"

struct entry_tool {
    char *name, *id;
    void *state; /* NULL once offered. */
    struct buf derived, config;
};

struct openapi_entry {
    char *name, *path;
    struct http_tool *service;
    struct buf about;
    struct entry_tool *tools;
    size_t count;
    char **left_out; /* A sentence for each. */
    size_t left_out_count;
    struct buf offered; /* An array of names. */
};

/* What is needed while the document is read. */
struct loading {
    struct openapi_entry *entry;
    struct json config, overrides;
    char *prefix;
    struct schemas *schemas;
    struct json server; /* The URL of the document's first. */
    struct map names;
    struct map ids, tags; /* Those that the document has. */
    size_t bytes;
};

static void leave_out(struct openapi_entry *entry, const char *id, const char *reason)
{
    *array_push(entry->left_out, entry->left_out_count) =
        xprintf("%.200s is left out: %s", id, reason);
}

static bool lists(struct json list, const char *text)
{
    json_each (item, list)
        if (json_is(item, text))
            return true;
    return false;
}

/* Also notes what the document has, for check_choices(). */
static bool is_chosen(struct loading *loading, const struct operation *operation)
{
    struct json names = json_get(loading->config, "tools"),
                tags = json_get(loading->config, "tags");
    struct json own_tags = json_get(operation->own, "tags");
    bool chosen = (!json_present(names) && !json_present(tags)) || lists(names, operation->id);

    map_put(&loading->ids, operation->id, loading);
    json_each (item, own_tags) {
        scoped_free char *tag = json_strdup(item);
        map_put(&loading->tags, tag ?: "", loading);
        chosen = chosen || (tag && lists(tags, tag));
    }
    return chosen;
}

static struct json first_server(struct json holder)
{
    return json_get(json_at(json_get(holder, "servers"), 0), "url");
}

/* The operation's path goes between the base URL's path and its query. */
static char *url_of(const char *base, const char *path)
{
    size_t len = strcspn(base, "?#");
    const char *query = base + len + 1;
    bool has_query = base[len] == '?';

    while (base[len - 1] == '/')
        len--;
    return xprintf("%.*s%s%s%s", (int)len, base, path,
                   !has_query          ? ""
                   : strchr(path, '?') ? "&"
                                       : "?",
                   has_query ? query : "");
}

static void put_derived(struct buf *out, const struct openapi_entry *entry,
                        const struct operation *operation, const struct operation_tool *converted)
{
    bool reads = strcmp(operation->method, "GET") == 0 || strcmp(operation->method, "HEAD") == 0;
    scoped_buf struct buf tag = {0};

    document_add_brief(&tag, json_at(json_get(operation->own, "tags"), 0), MAX_ABOUT / 2);
    json_open(out, NULL, '{');
    json_put_buf(out, "description", &converted->description);
    json_put(out, "parameters", json_of(&converted->parameters));
    json_put_str(out, "effect", reads ? "read" : "write");
    json_put_str(out, "server", entry->name);
    if (tag.len)
        json_put_buf(out, "tag", &tag);
    json_close(out, '}');
}

static void put_config(struct buf *out, struct json shared, struct json override)
{
    json_open(out, NULL, '{');
    json_put_members(out, override, FIELDS("name", "arguments"));
    for (const char *const *key = FIELDS(SHARED_FIELDS); *key; key++)
        if (!json_get(override, *key).text)
            json_put_optional(out, *key, json_get(shared, *key));
    json_close(out, '}');
}

static void *open_operation(const struct openapi_entry *entry, const char *name,
                            const struct operation_tool *converted, struct json override,
                            const char *path, struct error *err)
{
    scoped_free char *url = url_of(entry->service->endpoint.url, converted->path.data);
    struct json route = json_of(&converted->route), arguments = json_get(override, "arguments");
    scoped_buf struct buf changes = {0}, merged = {0};

    json_each_member (key, unused, arguments) {
        scoped_free char *argument = json_strdup(key);
        if (!json_get(json_get(route, "arguments"), argument).text) {
            error_field(err, "invalid_field", path, "arguments", "it has no argument %.100s",
                        argument);
            return NULL;
        }
    }
    if (json_present(arguments)) {
        json_open(&changes, NULL, '{');
        json_put(&changes, "arguments", arguments);
        json_close(&changes, '}');
        json_put_merged(&merged, NULL, route, json_of(&changes));
        route = json_of(&merged);
    }
    return http_operation_new(entry->service, name, url, route, path, err);
}

/* Why the operation cannot have that name or be sent to the base URL, or NULL. */
static const char *obstacle(struct loading *loading, const struct operation *operation,
                            const char *name)
{
    struct json server = first_server(operation->own);

    if (!server.text)
        server = first_server(operation->item);
    if (server.text && loading->server.text && !json_same(server, loading->server))
        return "it has a server of its own";
    if (map_get(&loading->names, name))
        return "its name is taken; give it a \"name\" in \"overrides\"";
    return NULL;
}

/* Fails for a fault of the configuration. One of the document only leaves the operation out. */
static int add_operation(struct loading *loading, const struct operation *operation,
                         struct error *err)
{
    struct openapi_entry *entry = loading->entry;
    struct json override = json_get(loading->overrides, operation->id);
    scoped_free char *path = xprintf("%s.overrides.%s", entry->path, operation->id);
    scoped_free char *name =
        json_strdup(json_get(override, "name")) ?: mcp_python_name(loading->prefix, operation->id);
    struct fixed_parts fixed = {json_get(loading->config, "headers"),
                                strchr(entry->service->endpoint.url, '?')};
    scoped_operation_tool struct operation_tool converted = {0};
    const char *reason = obstacle(loading, operation, name);

    if (reason || operation_convert(&converted, operation, loading->schemas, &fixed, err) < 0) {
        leave_out(entry, operation->id, reason ?: err->message);
        return 0;
    }
    if (override.text &&
        write_settings_check(override, json_of(&converted.parameters), path, err) < 0)
        return -1;
    bool changes_route = json_present(json_get(override, "arguments"));
    void *state = open_operation(entry, name, &converted, override, changes_route ? path : "", err);
    if (!state && !changes_route)
        leave_out(entry, operation->id, err->message);
    if (!state)
        return changes_route ? -1 : 0;
    struct entry_tool *tool = array_push(entry->tools, entry->count);
    *tool = (struct entry_tool){xstrdup(name), xstrdup(operation->id), state};
    map_put(&loading->names, name, loading);
    put_derived(&tool->derived, entry, operation, &converted);
    put_config(&tool->config, loading->config, override);
    loading->bytes += tool->derived.len;
    return 0;
}

static int check_known(const struct map *known, struct json item, const char *path, const char *key,
                       struct error *err)
{
    scoped_free char *name = json_strdup(item);

    if (!name)
        return error_field(err, "invalid_field", path, key, "expected names");
    return map_get(known, name) ? 0
                                : error_field(err, "invalid_field", path, key,
                                              "the document has no \"%.200s\"", name);
}

/* A misspelt override would silently drop an approval or an identity. */
static int check_choices(const struct loading *loading, struct error *err)
{
    struct json names = json_get(loading->config, "tools"),
                tags = json_get(loading->config, "tags");
    const char *path = loading->entry->path;

    json_each (name, names)
        if (check_known(&loading->ids, name, path, "tools", err) < 0)
            return -1;
    json_each (tag, tags)
        if (check_known(&loading->tags, tag, path, "tags", err) < 0)
            return -1;
    json_each_member (name, unused, loading->overrides)
        if (check_known(&loading->ids, name, path, "overrides", err) < 0)
            return -1;
    return 0;
}

static int add_operations(struct loading *loading, struct document *document, struct error *err)
{
    scoped_operations struct operations operations = operations_list(document);
    struct openapi_entry *entry = loading->entry;

    for (size_t i = 0; i < operations.count && document->budget >= 0; i++) {
        if (is_chosen(loading, &operations.items[i]) &&
            add_operation(loading, &operations.items[i], err) < 0)
            return -1;
        if (entry->count + entry->left_out_count > MAX_TOOLS || loading->bytes > MAX_DEFINITIONS)
            return error_field(err, "invalid_field", entry->path, "spec",
                               "has more than %d operations, or 12 MiB of their definitions; "
                               "choose some with \"tags\" or \"tools\"",
                               MAX_TOOLS);
    }
    if (document->budget < 0)
        return error_field(err, "invalid_field", entry->path, "spec",
                           "its references take too much work to follow; choose some operations "
                           "with \"tags\" or \"tools\"");
    if (check_choices(loading, err) < 0)
        return -1;
    if (!entry->count)
        return error_field(err, "invalid_field", entry->path, "spec",
                           "has no operation to offer%s%s", entry->left_out_count ? "; " : "",
                           entry->left_out_count ? entry->left_out[0] : "");
    return 0;
}

static int check_overrides(const struct openapi_entry *entry, struct json overrides,
                           struct error *err)
{
    const char *const *known = FIELDS("name", "description", "effect", "approval", "arguments",
                                      "timeout_seconds", WRITE_SETTING_FIELDS);
    scoped_map struct map seen = {0};

    json_each_member (key, settings, overrides) {
        scoped_free char *id = json_strdup(key);
        scoped_free char *path = xprintf("%s.overrides.%s", entry->path, id);
        scoped_free char *name = NULL;
        struct json arguments = {0};
        if (map_count_up(&seen, id) > 1)
            return error_field(err, "duplicate_field", path, NULL, "appears twice");
        if (fields_check(settings, path, known, err) < 0 ||
            tools_check_settings(settings, path, err) < 0 ||
            field_get(settings, path, "arguments", JSON_OBJECT, &arguments, err) < 0 ||
            field_str(settings, path, "name", &name, err) < 0)
            return -1;
        if (name && (!is_python_name(name) || strcmp(name, "final_answer") == 0))
            return error_field(err, "invalid_field", path, "name",
                               "expected a Python name other than final_answer");
    }
    return 0;
}

static int load(struct openapi_entry *entry, struct json config, struct error *err)
{
    const char *const *known = FIELDS("type", "spec", "base_url", "headers", "description",
                                      "prefix", "tags", "tools", "overrides", SHARED_FIELDS);
    const char *path = entry->path;
    scoped_document struct document document = {0};
    scoped_schemas struct schemas schemas = {&document};
    scoped_free char *prefix = xstrdup("");
    struct json overrides = {0}, list = {0};

    if (fields_check(config, path, known, err) < 0 || tools_check_settings(config, path, err) < 0 ||
        field_str(config, path, "prefix", &prefix, err) < 0 ||
        field_get(config, path, "tags", JSON_ARRAY, &list, err) < 0 ||
        field_get(config, path, "tools", JSON_ARRAY, &list, err) < 0 ||
        field_get(config, path, "overrides", JSON_OBJECT, &overrides, err) < 0 ||
        check_overrides(entry, overrides, err) < 0 ||
        source_read(&document, &entry->service->endpoint, config, path, err) < 0)
        return -1;
    json_decode(json_get(config, "description"), &entry->about);
    if (!entry->about.len)
        document_add_brief(&entry->about, json_get(json_get(document.root, "info"), "title"),
                           MAX_ABOUT);
    struct loading loading = {entry,  config,   overrides,
                              prefix, &schemas, first_server(document.root)};
    /* A tool of the entry's own name would be granted in place of them all. */
    map_put(&loading.names, entry->name, &loading);
    int status = add_operations(&loading, &document, err);
    map_free(&loading.names);
    map_free(&loading.ids);
    map_free(&loading.tags);
    return status;
}

struct openapi_entry *openapi_entry_new(struct http_client *client, const char *name,
                                        struct json config, struct error *err)
{
    struct openapi_entry *entry = xnew(struct openapi_entry, xstrdup(name),
                                       xprintf("tools.%s", name), http_tool_new(client, name));

    if (load(entry, config, err) == 0)
        return entry;
    openapi_entry_free(entry);
    return NULL;
}

void openapi_entry_offer(struct openapi_entry *entry, struct tools *tools)
{
    json_open(&entry->offered, NULL, '[');
    for (struct entry_tool *tool = entry->tools; tool < entry->tools + entry->count; tool++) {
        struct tool_offer offer = {tool->name,
                                   &http_tool_kind,
                                   tool->state,
                                   json_of(&tool->derived),
                                   json_of(&tool->config),
                                   TOOL_DEFAULT_SECONDS};
        struct error err;
        if (tools_offer(tools, &offer, &err) == 0) {
            json_put_str(&entry->offered, NULL, tool->name);
        } else {
            scoped_free char *reason = xprintf(
                "%s%s", err.message, err.kind == ERR_CONFLICT ? "; a \"prefix\" may help" : "");
            leave_out(entry, tool->id, reason);
        }
        tool->state = NULL;
        buf_free(&tool->derived);
    }
    json_close(&entry->offered, ']');
    for (size_t i = 0; i < entry->left_out_count; i++)
        log_warn(NULL, "%s: %s", entry->path, entry->left_out[i]);
    size_t offered = json_count(json_of(&entry->offered));
    log_info(NULL, "%s: offers %zu of %zu operations", entry->path, offered,
             offered + entry->left_out_count);
}

void openapi_entry_summarize(const struct openapi_entry *entry, struct buf *summary)
{
    json_open(summary, entry->name, '{');
    json_put_null(summary, "error");
    json_put_buf(summary, "about", &entry->about);
    json_put(summary, "tools", json_of(&entry->offered));
    json_close(summary, '}');
}

void openapi_entry_free(struct openapi_entry *entry)
{
    for (size_t i = 0; i < entry->count; i++) {
        struct entry_tool *tool = &entry->tools[i];
        if (tool->state)
            http_tool_kind.close(tool->state);
        free(tool->name);
        free(tool->id);
        buf_free(&tool->derived);
        buf_free(&tool->config);
    }
    for (size_t i = 0; i < entry->left_out_count; i++)
        free(entry->left_out[i]);
    free(entry->left_out);
    free(entry->tools);
    http_tool_free(entry->service);
    buf_free(&entry->about);
    buf_free(&entry->offered);
    free(entry->name);
    free(entry->path);
    free(entry);
}
