#include "server/request/agent_tools.h"

#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/map.h"
#include "base/mem.h"
#include "server/agent/tool_index.h"
#include "server/policy/rules/rules.h"
#include "server/policy/write_settings.h"
#include "server/schema/schema.h"

#define MAX_OWN_TOOLS 256

#define AGENT_PARAMETERS                                                                      \
    "{\"type\":\"object\",\"properties\":{\"task\":{\"type\":\"string\",\"minLength\":1,"     \
    "\"description\":"                                                                        \
    "\"All that the agent needs to know; it sees nothing else of your work.\"},"              \
    "\"variables\":{\"type\":\"object\",\"description\":\"Values to hand over, by name.\"}}," \
    "\"required\":[\"task\"],\"additionalProperties\":false}"

static const char path[] = "agent";

int agent_unknown_name(const char *code, const char *key, const char *name, struct json offered,
                       struct error *err)
{
    scoped_buf struct buf names = {0};

    json_each_member (known, unused, offered) {
        buf_puts(&names, names.len ? ", " : "");
        json_decode(known, &names);
    }
    return error_field(err, code, path, key, "\"%.100s\" is not configured; this server has: %s",
                       name, names.len ? names.data : "none");
}

/* The name may be that of a tool which a failed MCP server would have listed. */
static int unknown_tool(const char *key, const char *name, const struct toolset *offered,
                        struct error *err)
{
    bool is_server = json_get(offered->servers, name).text;

    json_each_member (server, state, offered->servers) {
        scoped_free char *fault = json_strdup(json_get(state, "error"));
        if (fault && (!is_server || json_is(server, name)))
            return error_field(err, is_server ? "tool_unavailable" : "unknown_tool", path, key,
                               "\"%.100s\" is not available; the MCP server %.*s failed when "
                               "Reprise started, and is being tried again: %s",
                               name, (int)server.len, server.text, fault);
    }
    return agent_unknown_name("unknown_tool", key, name, offered->tools, err);
}

static int check_bind(struct json bind, const struct toolset *offered, struct error *err)
{
    scoped_buf struct buf canonical = {0};

    if (bind.len > MAX_BIND)
        return error_field(err, "invalid_field", path, "bind", "is larger than 64 KiB");
    if (json_canonical(&canonical, bind, err) < 0)
        return error_field(err, "duplicate_field", path, "bind", "%s", err->message);
    json_each_member (key, bound, bind) {
        scoped_free char *name = json_strdup(key);
        struct json tool = json_get(offered->tools, name);
        if (!tool.text)
            return unknown_tool("bind", name, offered, err);
        if (json_type(bound) != JSON_OBJECT || json_count(bound) > 64)
            return error_field(err, "invalid_field", "agent.bind", name,
                               "expected an object of at most 64 arguments");
        /* Its code shares the sandbox with the agent's, so nothing of it can be kept from the
         * model. */
        if (json_is(json_get(tool, "type"), "python"))
            return error_field(err, "invalid_field", "agent.bind", name,
                               "a Python tool's arguments cannot be bound");
    }
    return 0;
}

static int add_named(struct json item, struct json bind, const struct toolset *offered,
                     const struct map *by_name, struct map *taken, struct agent_spec *spec,
                     struct error *err)
{
    scoped_free char *name = json_strdup(item);

    if (!name)
        return error_field(err, "invalid_field", path, "tools", "expected names, not %s",
                           json_type_name(json_type(item)));
    if (map_count_up(taken, name) > 1)
        return 0;
    const struct json *tool = map_get(by_name, name);
    struct json definition = tool ? *tool : tool_built_in(name);
    if (!definition.text)
        return unknown_tool("tools", name, offered, err);
    json_put_str(&spec->agent, NULL, name);
    tool_put_unbound(&spec->tools, definition, json_get(bind, name));
    return 0;
}

/* The names that `item` stands for if it is that of a whole API or MCP server, and not of a tool.
 */
static struct json tools_of_server(struct json item, const struct toolset *offered)
{
    scoped_free char *name = json_strdup(item);
    struct json server = name ? json_get(offered->servers, name) : (struct json){0};

    if (!server.text || json_present(json_get(server, "error")) ||
        json_get(offered->tools, name).text)
        return (struct json){0};
    return json_get(server, "tools");
}

static int add_configured(struct json request, const struct toolset *offered, struct map *taken,
                          struct agent_spec *spec, struct error *err)
{
    struct json names = {0}, bind = {0};

    if (field_get(request, path, "tools", JSON_ARRAY, &names, err) < 0 ||
        field_get(request, path, "bind", JSON_OBJECT, &bind, err) < 0 ||
        check_bind(bind, offered, err) < 0)
        return -1;
    scoped_tools_by_name struct map by_name =
        tools_by_name(json_at(names, 0).text ? offered->tools : (struct json){0});
    json_put_optional(&spec->agent, "bind", bind);
    json_open(&spec->agent, "tools", '[');
    json_each (item, names) {
        struct json members = tools_of_server(item, offered);
        if (!members.text && add_named(item, bind, offered, &by_name, taken, spec, err) < 0)
            return -1;
        json_each (member, members)
            if (add_named(member, bind, offered, &by_name, taken, spec, err) < 0)
                return -1;
    }
    json_close(&spec->agent, ']');
    return 0;
}

/* Opens the definition of a function that the request itself names. */
static int open_own(struct buf *out, struct json item, const char *where, struct map *taken,
                    struct error *err)
{
    scoped_free char *name = NULL;
    struct json description = JSON_LITERAL("\"\"");

    if (field_require(item, where, "name", err) < 0 ||
        field_str(item, where, "name", &name, err) < 0 ||
        field_get(item, where, "description", JSON_STRING, &description, err) < 0)
        return -1;
    if (!is_python_name(name) || json_is(json_get(item, "name"), "final_answer") ||
        map_count_up(taken, name) > 1)
        return error_field(err, "invalid_field", where, "name",
                           "\"%.100s\" is not a Python name, or is taken", name);
    json_open(out, NULL, '{');
    json_put_str(out, "name", name);
    json_put(out, "description", description);
    return 0;
}

static int add_caller_tool(struct json item, struct map *taken, struct buf *out, struct error *err)
{
    static const char where[] = "agent.caller_tools";
    struct json parameters = JSON_LITERAL("{\"type\":\"object\"}");
    int reads = 0;

    if (fields_check(item, where,
                     FIELDS("name", "description", "parameters", "effect", WRITE_SETTING_FIELDS),
                     err) < 0 ||
        field_get(item, where, "parameters", JSON_OBJECT, &parameters, err) < 0 ||
        field_choice(item, where, "effect", FIELDS("write", "read"), &reads, err) < 0 ||
        schema_check(parameters, "agent.caller_tools.parameters", err) < 0 ||
        write_settings_check(item, parameters, where, err) < 0 ||
        open_own(out, item, where, taken, err) < 0)
        return -1;
    write_settings_put(out, item);
    json_put_str(out, "type", "caller");
    json_put_str(out, "effect", reads ? "read" : "write");
    json_put(out, "parameters", parameters);
    json_close(out, '}');
    return 0;
}

static int add_sub_agent(struct json item, struct map *taken, struct buf *out, struct error *err)
{
    if (open_own(out, item, "agent.agents", taken, err) < 0)
        return -1;
    json_put_str(out, "type", "agent");
    /* Its writes are its own run's, and are guarded there. */
    json_put_str(out, "effect", "read");
    json_put(out, "parameters", JSON_LITERAL(AGENT_PARAMETERS));
    json_close(out, '}');
    return 0;
}

static int add_own(struct json request, const char *key,
                   int (*add)(struct json, struct map *, struct buf *, struct error *),
                   struct map *taken, struct agent_spec *spec, struct error *err)
{
    struct json items = {0};

    if (field_get(request, path, key, JSON_ARRAY, &items, err) < 0)
        return -1;
    if (json_count(items) > MAX_OWN_TOOLS)
        return error_field(err, "invalid_field", path, key, "has more than %d", MAX_OWN_TOOLS);
    json_put_optional(&spec->agent, key, items);
    json_each (item, items)
        if (add(item, taken, &spec->tools, err) < 0)
            return -1;
    return 0;
}

int agent_tools_resolve(struct json request, const struct catalog *catalog, struct agent_spec *spec,
                        struct error *err)
{
    const struct toolset *offered = catalog_toolset(catalog);
    scoped_map struct map taken = {0};

    json_open(&spec->tools, NULL, '[');
    if (add_configured(request, offered, &taken, spec, err) < 0 ||
        add_own(request, "caller_tools", add_caller_tool, &taken, spec, err) < 0 ||
        add_own(request, "agents", add_sub_agent, &taken, spec, err) < 0)
        return -1;
    json_close(&spec->tools, ']');
    if (tools_have_kind(json_of(&spec->tools), TOOL_KIND_CALLBACK) && !catalog->public_url)
        return error_field(err, "tool_unavailable", path, "tools",
                           "callback_url needs public_url in the server's configuration");
    scoped_buf struct buf granted = spec->tools;
    spec->tools = (struct buf){0};
    tool_index_pin(&spec->tools, json_of(&granted), offered,
                   json_is(json_get(request, "style"), "tool_calling"));
    return 0;
}

/* A function of the agent's own can have the name of a configured tool that it is not granted. */
static struct json parameters_of(const char *name, struct json agent, const struct catalog *catalog)
{
    struct json own = json_get(agent, "caller_tools"), helpers = json_get(agent, "agents");

    json_each (tool, own)
        if (json_is(json_get(tool, "name"), name))
            return json_get(tool, "parameters");
    json_each (helper, helpers)
        if (json_is(json_get(helper, "name"), name))
            return JSON_LITERAL(AGENT_PARAMETERS);
    return json_get(json_get(catalog_toolset(catalog)->tools, name), "parameters");
}

int agent_spec_check_bound_names(struct json request, const struct catalog *catalog,
                                 struct error *err)
{
    struct json bind = json_get(request, "bind"), helpers = json_get(request, "agents");

    if (rules_check_names(json_get(request, "rules"), path, catalog_toolset(catalog),
                          json_get(request, "caller_tools"), err) < 0)
        return -1;
    json_each_member (key, bound, bind) {
        scoped_free char *tool = json_strdup(key);
        scoped_free char *where = xprintf("agent.bind.%s", tool);
        struct json schema = parameters_of(tool, request, catalog);
        if (json_present(schema) && schema_check_names(schema, bound, where, err) < 0)
            return -1;
    }
    json_each (helper, helpers) {
        scoped_free char *name = json_strdup(json_get(helper, "name"));
        if (agent_spec_check_bound_names(helper, catalog, err) < 0)
            return error_field(err, err->code, "agent.agents", name, "%s", err->message);
    }
    return 0;
}
