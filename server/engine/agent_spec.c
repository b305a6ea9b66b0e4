#include "server/engine/agent_spec.h"

#include "base/fields.h"
#include "base/json_write.h"
#include "base/map.h"
#include "base/mem.h"
#include "server/sandbox/runtime.h"

#define DEFAULT_MAX_STEPS 20
#define MAX_REPAIRS 3
#define MAX_INSTRUCTIONS MIB

static const char path[] = "agent";

void agent_spec_free(struct agent_spec *spec)
{
    buf_free(&spec->agent);
    buf_free(&spec->tools);
    buf_free(&spec->runtime);
}

static int unknown_name(const char *code, const char *key, const char *name, struct json offered,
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

static int resolve_model(struct json request, bool needs_model, const struct catalog *catalog,
                         struct buf *agent, struct error *err)
{
    scoped_free char *name = NULL;

    if (field_str(request, path, "model", &name, err) < 0)
        return -1;
    if (!name && needs_model)
        name = xstrdup("default");
    if (name && !json_count(catalog->models))
        return error_field(
            err, "unknown_model", path, "model",
            "this server has no model. Start it with --model, and OPENAI_API_KEY, "
            "OPENAI_BASE_URL or HF_TOKEN set; or post a \"script\", which needs none");
    if (name && !json_get(catalog->models, name).text)
        return unknown_name("unknown_model", "model", name, catalog->models, err);
    json_put_str(agent, "model", name);
    return 0;
}

static int resolve_tools(struct json request, const struct catalog *catalog,
                         struct agent_spec *spec, struct error *err)
{
    scoped_map struct map seen = {0};
    struct json names = {0};

    if (field_get(request, path, "tools", JSON_ARRAY, &names, err) < 0)
        return -1;
    json_open(&spec->agent, "tools", '[');
    json_open(&spec->tools, NULL, '[');
    json_each (item, names) {
        scoped_free char *name = json_strdup(item);
        if (!name)
            return error_field(err, "invalid_field", path, "tools", "expected names, not %s",
                               json_type_name(json_type(item)));
        if (map_count_up(&seen, name) > 1)
            continue;
        struct json tool = json_get(catalog->tools, name);
        if (!tool.text)
            return unknown_name("unknown_tool", "tools", name, catalog->tools, err);
        json_put_str(&spec->agent, NULL, name);
        json_put(&spec->tools, NULL, tool);
    }
    json_close(&spec->agent, ']');
    json_close(&spec->tools, ']');
    return 0;
}

static int resolve_secrets(struct json request, const struct catalog *catalog, struct buf *agent,
                           struct error *err)
{
    scoped_map struct map seen = {0};
    struct json names = {0};

    if (field_get(request, path, "secrets", JSON_ARRAY, &names, err) < 0)
        return -1;
    json_open(agent, "secrets", '[');
    json_each (item, names) {
        scoped_free char *name = json_strdup(item);
        if (!name)
            return error_field(err, "invalid_field", path, "secrets", "expected names, not %s",
                               json_type_name(json_type(item)));
        if (map_count_up(&seen, name) > 1)
            continue;
        if (!json_get(catalog->secrets, name).text)
            return unknown_name("unknown_secret", "secrets", name, catalog->secrets, err);
        json_put_str(agent, NULL, name);
    }
    json_close(agent, ']');
    return 0;
}

static int resolve_runtime(struct json request, const struct catalog *catalog,
                           struct agent_spec *spec, struct error *err)
{
    scoped_free char *name = xstrdup("default");
    struct json pin = spec->inherited_runtime;
    const struct runtime *runtime = NULL;

    if (field_str(request, path, "runtime", &name, err) < 0)
        return -1;
    bool kept = json_is(json_get(pin, "name"), name) &&
                runtimes_pinned(catalog->runtimes, pin, &runtime, err) == 0;
    if (!kept && runtimes_named(catalog->runtimes, name, &runtime, err) < 0)
        return -1;
    json_put_str(&spec->agent, "runtime", name);
    if (runtime) {
        runtime_put_pin(&spec->runtime, NULL, name, runtime);
        return 0;
    }
    json_open(&spec->runtime, NULL, '{');
    json_put_str(&spec->runtime, "name", name);
    json_put(&spec->runtime, "python", json_get(catalog->sandbox, "python"));
    json_close(&spec->runtime, '}');
    return 0;
}

int agent_spec_resolve(struct json request, bool needs_model, const struct catalog *catalog,
                       struct agent_spec *spec, struct error *err)
{
    struct json instructions = {0};
    int64_t max_steps = DEFAULT_MAX_STEPS, max_repairs = 0;
    struct policy policy;
    int style = 0;

    if (fields_check(request, path,
                     FIELDS("style", "model", "runtime", "tools", "secrets", "instructions",
                            "max_steps", "max_repairs", "policy"),
                     err) < 0 ||
        field_choice(request, path, "style", FIELDS("code"), &style, err) < 0 ||
        field_get(request, path, "instructions", JSON_STRING, &instructions, err) < 0 ||
        field_int(request, path, "max_steps", 1, MAX_STEPS, &max_steps, err) < 0 ||
        field_int(request, path, "max_repairs", 0, MAX_REPAIRS, &max_repairs, err) < 0 ||
        policy_read(json_get(request, "policy"), &catalog->ceiling, &policy, err) < 0)
        return -1;
    if (instructions.len > MAX_INSTRUCTIONS)
        return error_field(err, "invalid_field", path, "instructions", "is longer than 1 MiB");
    json_open(&spec->agent, NULL, '{');
    json_put_str(&spec->agent, "style", "code");
    if (resolve_runtime(request, catalog, spec, err) < 0 ||
        resolve_tools(request, catalog, spec, err) < 0 ||
        resolve_secrets(request, catalog, &spec->agent, err) < 0 ||
        resolve_model(request, needs_model, catalog, &spec->agent, err) < 0)
        return -1;
    json_put(&spec->agent, "instructions", instructions);
    json_put_int(&spec->agent, "max_steps", max_steps);
    json_put_int(&spec->agent, "max_repairs", max_repairs);
    policy_write(&spec->agent, "policy", &policy);
    json_close(&spec->agent, '}');
    return 0;
}
