#include "server/agent/tool_index.h"

#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/map.h"
#include "base/mem.h"
#include "server/agent/signature.h"
#include "server/agent/template.h"
#include "server/schema/schema.h"

#include <string.h>

/* Of the definitions of all APIs and MCP servers that a prompt lists. */
#define LISTED_BYTES (24 * KIB)
#define SUMMARY_BYTES 1600

#define SEARCH_PARAMETERS                                                                     \
    "{\"type\":\"object\",\"properties\":{\"query\":{\"type\":\"string\",\"maxLength\":500}," \
    "\"limit\":{\"type\":\"integer\",\"minimum\":1,\"maximum\":50,\"default\":10}},"          \
    "\"required\":[\"query\"],\"additionalProperties\":false}"
#define DESCRIBE_PARAMETERS                                                 \
    "{\"type\":\"object\",\"properties\":{\"name\":{\"type\":\"string\"}}," \
    "\"required\":[\"name\"],\"additionalProperties\":false}"
#define CALL_PARAMETERS                                                    \
    "{\"type\":\"object\",\"properties\":{\"name\":{\"type\":\"string\"}," \
    "\"arguments\":{\"type\":\"object\",\"additionalProperties\":true}},"  \
    "\"required\":[\"name\",\"arguments\"],\"additionalProperties\":false}"

/* The granted tools of one API or MCP server. */
struct set {
    char *name;
    size_t count, bytes;
    struct buf names;
    struct map tags;
    bool deferred;
};

struct sets {
    struct set **items;
    size_t count;
    struct map by_name;
};

bool tool_is_deferred(struct json tool)
{
    return json_true(json_get(tool, "deferred"));
}

bool tool_index_calls(struct json tool)
{
    return tool_kind_of(tool) == TOOL_KIND_INDEX && json_is(json_get(tool, "action"), "call");
}

static void add_to_set(struct sets *sets, struct json tool)
{
    scoped_free char *server = json_strdup(json_get(tool, "server"));
    scoped_free char *tag = json_strdup(json_get(tool, "tag"));
    scoped_buf struct buf signature = {0};

    if (!server)
        return;
    struct set *set = map_get(&sets->by_name, server);
    if (!set) {
        set = xnew(struct set, xstrdup(server));
        *array_push(sets->items, sets->count) = set;
        map_put(&sets->by_name, server, set);
    }
    /* A signature spells out what a schema only refers to, so either may be the longer. */
    if (set->bytes + tool.len <= LISTED_BYTES)
        signature_write(&signature, tool);
    set->bytes += signature.len > tool.len ? signature.len : tool.len;
    buf_puts(&set->names, set->count++ ? ", " : "");
    json_decode(json_get(tool, "name"), &set->names);
    if (tag)
        map_put(&set->tags, tag, set);
}

/* Defers the largest until the rest fit. Returns how many. */
static size_t defer_largest(struct sets *sets)
{
    for (size_t deferred = 0;; deferred++) {
        struct set *largest = NULL;
        size_t bytes = 0;
        for (size_t i = 0; i < sets->count; i++) {
            struct set *set = sets->items[i];
            bytes += set->deferred ? 0 : set->bytes;
            if (!set->deferred && (!largest || set->bytes > largest->bytes))
                largest = set;
        }
        if (!largest || bytes <= LISTED_BYTES)
            return deferred;
        largest->deferred = true;
    }
}

/* Keeps what the sandbox needs to take arguments by position and to omit None, and what gives a
 * model's arguments their types. */
static void put_outline(struct buf *out, struct json schema)
{
    struct json properties = json_get(schema, "properties"),
                required = json_get(schema, "required");

    json_open(out, "parameters", '{');
    json_open(out, "properties", '{');
    json_each_member (name, property, properties) {
        struct json target = schema_follow(schema, json_get(property, "$ref"));
        json_put_key(out, name);
        json_open(out, NULL, '{');
        json_put_optional(out, "type", json_get(target.text ? target : property, "type"));
        json_close(out, '}');
    }
    json_close(out, '}');
    if (json_count(required))
        json_put(out, "required", required);
    json_close(out, '}');
}

static void put_deferred(struct buf *out, struct json tool)
{
    json_open(out, NULL, '{');
    json_each_member (key, value, tool) {
        if (!json_same(value, JSON_LITERAL("false")) &&
            choice_index(key, FIELDS("description", "parameters", "tag")) < 0) {
            json_put_key(out, key);
            json_put(out, NULL, value);
        }
    }
    json_put_bool(out, "deferred", true);
    put_outline(out, json_get(tool, "parameters"));
    json_close(out, '}');
}

static void add_tag(void *arg, const char *name, void *value)
{
    struct buf *list = arg;

    buf_printf(list, "%s%s", list->len ? ", " : "", name);
}

/* Names its tools if they fit in `room`, and otherwise their tags. */
static void summarize(struct buf *out, const struct set *set, const struct toolset *offered,
                      size_t room)
{
    scoped_free char *about = json_strdup(json_get(json_get(offered->servers, set->name), "about"));
    scoped_buf struct buf tags = {0};

    if (set->names.len > room)
        map_each(&set->tags, add_tag, &tags);
    const struct buf *list = tags.len ? &tags : &set->names;
    const char *cut = list->len > room ? memrchr(list->data, ',', room) : NULL;
    size_t len = list->len <= room ? list->len : cut ? (size_t)(cut - list->data) : 0;
    buf_printf(out, "\n- %s%s%s%s: %zu functions%s %.*s%s", set->name, about && *about ? " (" : "",
               about ?: "", about && *about ? ")" : "", set->count, tags.len ? ", on" : ":",
               (int)len, list->data, len < list->len ? ", ..." : "");
}

/* A granted tool keeps its name. */
static char *free_name(const struct map *taken, const char *wanted)
{
    struct buf name = {0};

    buf_puts(&name, wanted);
    while (map_get(taken, name.data))
        buf_putc(&name, '_');
    return buf_take(&name);
}

static void put_function(struct buf *out, const char *name, const char *action,
                         const char *description, struct json parameters)
{
    json_open(out, NULL, '{');
    json_put_str(out, "name", name);
    json_put_str(out, "type", "index");
    json_put_str(out, "action", action);
    json_put_str(out, "effect", "read");
    json_put_str(out, "description", description);
    json_put(out, "parameters", parameters);
    json_close(out, '}');
}

static void put_functions(struct buf *out, const struct map *taken, const char *summary,
                          bool calls_tools)
{
    scoped_free char *search = free_name(taken, "search_tools");
    scoped_free char *describe = free_name(taken, "describe_tool");
    scoped_free char *call = free_name(taken, "call_tool");
    scoped_buf struct buf text = {0};

    template_fill(&text, calls_tools ? PROMPT("search_calling") : PROMPT("search"),
                  SLOTS("{search}", search, "{describe}", describe, "{call}", call, "{help}",
                        map_get(taken, "help") ? describe : "help"));
    buf_truncate(&text, text.len - 1);
    buf_puts(&text, summary);
    put_function(out, search, "search", text.data, JSON_LITERAL(SEARCH_PARAMETERS));
    put_function(out, describe, "describe", "Returns a function's arguments, docs and result.",
                 JSON_LITERAL(DESCRIBE_PARAMETERS));
    if (calls_tools)
        put_function(out, call, "call", "Calls a function that a search found. It may be a write.",
                     JSON_LITERAL(CALL_PARAMETERS));
}

void tool_index_pin(struct buf *out, struct json granted, const struct toolset *offered,
                    bool calls_tools)
{
    struct sets sets = {0};
    scoped_map struct map taken = {0};
    scoped_buf struct buf summary = {0};

    json_each (tool, granted)
        add_to_set(&sets, tool);
    size_t deferred = defer_largest(&sets);
    json_open(out, NULL, '[');
    json_each (tool, granted) {
        scoped_free char *name = json_strdup(json_get(tool, "name"));
        scoped_free char *server = json_strdup(json_get(tool, "server"));
        const struct set *set = server ? map_get(&sets.by_name, server) : NULL;
        map_put(&taken, name, out);
        if (set && set->deferred)
            put_deferred(out, tool);
        else
            json_put(out, NULL, tool);
    }
    for (size_t i = 0; i < sets.count; i++) {
        struct set *set = sets.items[i];
        if (deferred && set->deferred)
            summarize(&summary, set, offered, SUMMARY_BYTES / deferred);
        free(set->name);
        buf_free(&set->names);
        map_free(&set->tags);
        free(set);
    }
    if (deferred)
        put_functions(out, &taken, buf_str(&summary), calls_tools);
    json_close(out, ']');
    free(sets.items);
    map_free(&sets.by_name);
}
