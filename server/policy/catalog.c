#include "server/policy/catalog.h"

#include "base/embedded.h"
#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/mem.h"

#include <string.h>

enum tool_kind tool_kind_of(struct json definition)
{
    return (enum tool_kind)(
        choice_index(json_get(definition, "type"), FIELDS("question", "caller", "agent", "index",
                                                          "sleep", "signal", "callback")) +
        1);
}

bool tool_kind_waits(enum tool_kind kind)
{
    return kind == TOOL_KIND_SLEEP || kind == TOOL_KIND_SIGNAL;
}

bool tools_have_kind(struct json tools, enum tool_kind kind)
{
    json_each (tool, tools)
        if (tool_kind_of(tool) == kind)
            return true;
    return false;
}

struct json tool_built_in(const char *name)
{
    const char *text = embedded_text("server/policy/built_in_tools.json");
    struct json tools = {0};

    json_parse(text, strlen(text), &tools, IGNORE_ERROR);
    json_each (tool, tools)
        if (json_is(json_get(tool, "name"), name))
            return tool;
    return (struct json){0};
}

const struct toolset *catalog_toolset(const struct catalog *catalog)
{
    const struct toolset *set = catalog->first_tools;

    while (set->newer)
        set = set->newer;
    return set;
}

bool catalog_has_runtime(const struct catalog *catalog, const char *name)
{
    json_each (granted, catalog->granted_runtimes)
        if (json_is(granted, name))
            return true;
    return !catalog->granted_runtimes.text || strcmp(name, "default") == 0;
}

struct map tools_by_name(struct json tools)
{
    struct map by_name = {0};

    json_each_member (key, tool, tools) {
        scoped_free char *name = json_strdup(key);
        if (!map_get(&by_name, name))
            map_put(&by_name, name, xnew(struct json, tool.text, tool.len));
    }
    return by_name;
}

static bool is_bound(struct json bound, struct json name)
{
    scoped_free char *text = json_strdup(name);

    return text && json_get(bound, text).text;
}

void tool_put_unbound(struct buf *out, struct json tool, struct json bound)
{
    struct json schema = json_get(tool, "parameters");
    struct json properties = json_get(schema, "properties"),
                required = json_get(schema, "required");

    if (!bound.text) {
        json_put(out, NULL, tool);
        return;
    }
    json_open(out, NULL, '{');
    json_put_members(out, tool, FIELDS("parameters"));
    json_open(out, "parameters", '{');
    json_put_members(out, schema, FIELDS("properties", "required"));
    json_open(out, "properties", '{');
    json_each_member (name, property, properties) {
        if (!is_bound(bound, name)) {
            json_put_key(out, name);
            json_put(out, NULL, property);
        }
    }
    json_close(out, '}');
    json_open(out, "required", '[');
    json_each (name, required)
        if (!is_bound(bound, name))
            json_put(out, NULL, name);
    json_close(out, ']');
    json_close(out, '}');
    json_close(out, '}');
}
