#include "server/tools/tools.h"

#include "base/fields.h"
#include "base/json_write.h"
#include "base/map.h"
#include "base/mem.h"
#include "server/tools/kind.h"
#include "server/tools/schema.h"

#include <assert.h>
#include <string.h>

/* Ends inside a step of the default length. */
#define DEFAULT_TIMEOUT_SECONDS 25

struct tool {
    const struct tool_kind *kind;
    void *state;
    int64_t timeout_ms;
};

struct tools {
    struct tool **all;
    size_t count;
    struct map by_name;
    struct buf description;
};

struct tool_call {
    const struct tool_kind *kind;
    void *state;
    tool_done *done;
    void *arg;
};

static const struct tool_kind *const kinds[] = {&http_tool_kind};

static int read_parameters(struct json config, const char *path, struct json *parameters,
                           struct error *err)
{
    scoped_free char *schema_path = xprintf("%s.parameters", path);

    if (field_get(config, path, "parameters", JSON_OBJECT, parameters, err) < 0 ||
        schema_check(*parameters, schema_path, err) < 0)
        return -1;
    struct json type = json_get(*parameters, "type");
    if (type.text && !json_is(type, "object"))
        return error_field(err, "invalid_field", schema_path, "type",
                           "expected \"object\", as arguments are passed by name");
    return 0;
}

static int describe(struct buf *out, const char *name, const char *type, struct json config,
                    const char *path, struct error *err)
{
    static const char *const effects[] = {"write", "read", NULL};
    struct json description = JSON_LITERAL("\"\"");
    struct json parameters = JSON_LITERAL("{\"type\":\"object\"}");
    scoped_buf struct buf one_line = {0};
    bool idempotent = false, approval = false;
    int effect = 0;

    if (field_get(config, path, "description", JSON_STRING, &description, err) < 0 ||
        read_parameters(config, path, &parameters, err) < 0 ||
        field_choice(config, path, "effect", effects, &effect, err) < 0 ||
        field_bool(config, path, "idempotent", &idempotent, err) < 0 ||
        field_bool(config, path, "approval", &approval, err) < 0)
        return -1;
    json_minify(&one_line, parameters);
    json_open(out, name, '{');
    json_put_str(out, "name", name);
    json_put_str(out, "type", type);
    json_put(out, "description", description);
    json_put(out, "parameters", json_of(&one_line));
    json_put_str(out, "effect", effects[effect]);
    json_put_bool(out, "idempotent", idempotent);
    json_put_bool(out, "approval", approval);
    json_close(out, '}');
    return 0;
}

static int add_tool(struct tools *tools, struct http_client *client, const char *name,
                    struct json config, struct error *err)
{
    scoped_free char *path = xprintf("tools.%s", name);
    const char *types[countof(kinds) + 1] = {0};
    double seconds = DEFAULT_TIMEOUT_SECONDS;
    int index = 0;

    if (!is_python_name(name) || strcmp(name, "final_answer") == 0)
        return error_field(err, "invalid_field", path, NULL,
                           "a tool's name must be a Python name other than final_answer");
    if (map_get(&tools->by_name, name))
        return error_field(err, "duplicate_field", path, NULL, "appears twice");
    for (size_t i = 0; i < countof(kinds); i++)
        types[i] = kinds[i]->type;
    if (field_choice(config, path, "type", types, &index, err) < 0 ||
        field_double(config, path, "timeout_seconds", 0.01, 86400, &seconds, err) < 0)
        return -1;
    void *state = kinds[index]->open(client, name, config, path, err);
    if (!state)
        return -1;
    struct tool *tool = xalloc(sizeof(*tool));
    *tool = (struct tool){kinds[index], state, (int64_t)(seconds * 1000)};
    *array_push(tools->all, tools->count) = tool;
    map_put(&tools->by_name, name, tool);
    return describe(&tools->description, name, tool->kind->type, config, path, err);
}

struct tools *tools_new(struct http_client *client, struct json config, struct error *err)
{
    if (json_present(config) && json_type(config) != JSON_OBJECT) {
        error_field(err, "invalid_field", NULL, "tools", "expected an object, not %s",
                    json_type_name(json_type(config)));
        return NULL;
    }
    struct tools *tools = xalloc(sizeof(*tools));
    json_open(&tools->description, NULL, '{');
    json_each_member (key, item, config) {
        scoped_free char *name = json_strdup(key);
        if (add_tool(tools, client, name, item, err) < 0) {
            tools_free(tools);
            return NULL;
        }
    }
    json_close(&tools->description, '}');
    return tools;
}

void tools_free(struct tools *tools)
{
    if (!tools)
        return;
    for (size_t i = 0; i < tools->count; i++) {
        tools->all[i]->kind->close(tools->all[i]->state);
        free(tools->all[i]);
    }
    free(tools->all);
    map_free(&tools->by_name);
    buf_free(&tools->description);
    free(tools);
}

struct json tools_describe(const struct tools *tools)
{
    return json_of(&tools->description);
}

static void on_done(void *arg, const struct tool_outcome *outcome)
{
    scoped_free struct tool_call *call = arg;

    call->done(call->arg, outcome);
}

struct tool_call *tool_start(struct tools *tools, const char *name, struct json arguments,
                             const char *effect_id, tool_done *done, void *arg)
{
    const struct tool *tool = map_get(&tools->by_name, name);
    struct tool_call *call = xalloc(sizeof(*call));

    assert(tool);
    struct tool_request request = {arguments, effect_id, tool->timeout_ms};
    *call = (struct tool_call){.kind = tool->kind, .done = done, .arg = arg};
    call->state = tool->kind->start(tool->state, &request, on_done, call);
    return call;
}

void tool_cancel(struct tool_call *call)
{
    if (call)
        call->kind->cancel(call->state);
    free(call);
}
