#include "server/request/agent_spec.h"

#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/map.h"
#include "base/mem.h"
#include "server/policy/hosts.h"
#include "server/policy/rules/rules.h"
#include "server/request/agent_tools.h"
#include "server/sandbox/runtime.h"
#include "server/schema/schema.h"

#include <string.h>

#define DEFAULT_MAX_STEPS 20
#define MAX_REPAIRS 3
#define MAX_SLOTS 32
#define MAX_SUB_AGENTS 256 /* At all depths together. */
#define MAX_TEXT MIB
#define MAX_SCHEMA (256 * KIB)
#define MAX_CHECKS (64 * KIB)

static const char path[] = "agent";

void agent_spec_free(struct agent_spec *spec)
{
    buf_free(&spec->agent);
    buf_free(&spec->tools);
    buf_free(&spec->runtime);
}

static int resolve_model(struct json request, bool needs_model, const struct catalog *catalog,
                         const struct policy *policy, struct buf *agent, struct error *err)
{
    scoped_free char *name = NULL;

    if (field_str(request, path, "model", &name, err) < 0)
        return -1;
    if (!name && needs_model)
        name = xstrdup("default");
    if (name && !json_count(catalog->models))
        return error_field(err, "unknown_model", path, "model",
                           "this server has no model. Start it with --model, and OPENAI_API_KEY, "
                           "ANTHROPIC_API_KEY, OPENAI_BASE_URL or HF_TOKEN set; or post a "
                           "\"script\", which needs none");
    if (name && !json_get(catalog->models, name).text)
        return agent_unknown_name("unknown_model", "model", name, catalog->models, err);
    if (name && policy_limits_cost(policy) &&
        !json_true(json_get(json_get(catalog->models, name), "priced")))
        return error_field(
            err, "invalid_field", "agent.policy", "max_cost_usd",
            "cannot be kept, because the model \"%.100s\" has no price in the configuration", name);
    json_put_str(agent, "model", name);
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
            return agent_unknown_name("unknown_secret", "secrets", name, catalog->secrets, err);
        json_put_str(agent, NULL, name);
    }
    json_close(agent, ']');
    return 0;
}

/* Names no runtime but the project's own. */
static int runtime_not_granted(const struct catalog *catalog, const char *name, struct error *err)
{
    return error_field(err, "unknown_runtime", path, "runtime",
                       "the project %s has no runtime called \"%.100s\"", catalog->project, name);
}

static int resolve_runtime(struct json request, const struct catalog *catalog,
                           struct agent_spec *spec, struct error *err)
{
    scoped_free char *name = xstrdup("default");
    struct json pin = spec->inherited_runtime;
    const struct runtime *runtime = NULL;

    if (field_str(request, path, "runtime", &name, err) < 0)
        return -1;
    if (!catalog_has_runtime(catalog, name))
        return runtime_not_granted(catalog, name, err);
    bool kept = json_is(json_get(pin, "name"), name) &&
                runtimes_pinned(catalog->runtimes, pin, &runtime, err) == 0;
    if (!kept && runtimes_named(catalog->runtimes, name, &runtime, err) < 0)
        return catalog->granted_runtimes.text && strcmp(err->code, "unknown_runtime") == 0
                   ? runtime_not_granted(catalog, name, err)
                   : -1;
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

/* Copies a member that needs no more than its type and size checked, if it is there. */
static int pass_on(struct json request, const char *key, enum json_type type, size_t limit,
                   struct buf *agent, struct error *err)
{
    struct json value = {0};

    if (field_get(request, path, key, type, &value, err) < 0)
        return -1;
    if (value.len > limit)
        return error_field(err, "invalid_field", path, key, "is longer than %zu bytes", limit);
    json_put_optional(agent, key, value);
    return 0;
}

static int check_prompts(struct json prompts, struct error *err)
{
    static const char where[] = "agent.prompts";
    static const char *const names[] = {"system", "task", "planning", "best_effort", NULL};
    scoped_free char *task = json_strdup(json_get(prompts, "task"));
    struct json text;

    if (fields_check(prompts, where, names, err) < 0)
        return -1;
    for (const char *const *name = names; *name; name++)
        if (field_get(prompts, where, *name, JSON_STRING, &text, err) < 0)
            return -1;
    if (task && !strstr(task, "{task}"))
        return error_field(err, "invalid_field", where, "task", "must hold {task}");
    /* Each slot may be filled with megabytes. */
    json_each_member (key, value, prompts) {
        int slots = 0;
        for (size_t at = 0; at + 1 < value.len; at++)
            slots += value.text[at] == '{' && strchr("dit", value.text[at + 1]);
        if (slots > MAX_SLOTS)
            return error_field(err, "invalid_field", where, NULL,
                               "a template has more than %d slots", MAX_SLOTS);
    }
    return 0;
}

static int resolve_conduct(struct json request, struct buf *agent, struct error *err)
{
    static const char *const styles[] = {"code", "tool_calling", NULL};
    struct json schema = json_get(request, "answer_schema"),
                checks = json_get(request, "answer_checks");
    int64_t max_steps = DEFAULT_MAX_STEPS, max_repairs = 0, planning = 0;
    int style = 0;

    if (field_choice(request, path, "style", styles, &style, err) < 0 ||
        field_int(request, path, "max_steps", 1, MAX_STEPS, &max_steps, err) < 0 ||
        field_int(request, path, "max_repairs", 0, MAX_REPAIRS, &max_repairs, err) < 0 ||
        field_int(request, path, "planning_interval", 0, MAX_STEPS, &planning, err) < 0 ||
        pass_on(request, "name", JSON_STRING, 130, agent, err) < 0 ||
        pass_on(request, "version", JSON_NUMBER, 18, agent, err) < 0 ||
        pass_on(request, "description", JSON_STRING, 16 * KIB, agent, err) < 0 ||
        pass_on(request, "instructions", JSON_STRING, MAX_TEXT, agent, err) < 0 ||
        pass_on(request, "prompts", JSON_OBJECT, MAX_TEXT, agent, err) < 0 ||
        pass_on(request, "structured_replies", JSON_BOOL, KIB, agent, err) < 0 ||
        pass_on(request, "best_effort_answer", JSON_BOOL, KIB, agent, err) < 0 ||
        pass_on(request, "vision", JSON_BOOL, KIB, agent, err) < 0 ||
        pass_on(request, "answer_schema", JSON_OBJECT, MAX_SCHEMA, agent, err) < 0 ||
        pass_on(request, "answer_checks", JSON_ARRAY, MAX_CHECKS, agent, err) < 0 ||
        check_prompts(json_get(request, "prompts"), err) < 0 ||
        (json_present(schema) && schema_check(schema, "agent.answer_schema", err) < 0))
        return -1;
    json_each (check, checks)
        if (json_type(check) != JSON_STRING)
            return error_field(err, "invalid_field", path, "answer_checks",
                               "expected Python sources");
    if (style && json_true(json_get(request, "structured_replies")))
        return error_field(err, "invalid_field", path, "structured_replies",
                           "goes only with the code style");
    json_put_str(agent, "style", styles[style]);
    json_put_int(agent, "max_steps", max_steps);
    json_put_int(agent, "max_repairs", max_repairs);
    json_put_int(agent, "planning_interval", planning);
    return 0;
}

void agent_spec_lower(struct buf *out, struct json agent, const struct policy *ceiling)
{
    scoped_buf struct buf hosts = {0};
    struct policy policy;

    policy_load(json_get(agent, "policy"), ceiling, &policy);
    hosts_put_within(&hosts, policy.allow_hosts, ceiling->allow_hosts);
    policy.allow_hosts = json_of(&hosts);
    json_open(out, NULL, '{');
    json_put_members(out, agent, FIELDS("policy"));
    policy_write(out, "policy", &policy);
    json_close(out, '}');
}

/* A merge would let a child add to an object that its parent bound, or replace a null. */
static void put_bindings(struct buf *out, struct json own, struct json imposed)
{
    json_open(out, "bind", '{');
    json_each_member (key, bound, imposed) {
        scoped_free char *tool = json_strdup(key);
        struct json more = json_get(own, tool);
        json_open(out, tool, '{');
        json_put_members(out, bound, NULL);
        json_each_member (argument, value, more) {
            scoped_free char *name = json_strdup(argument);
            if (!json_get(bound, name).text)
                json_put(out, name, value);
        }
        json_close(out, '}');
    }
    json_each_member (key, bound, own) {
        scoped_free char *tool = json_strdup(key);
        if (!json_get(imposed, tool).text)
            json_put(out, tool, bound);
    }
    json_close(out, '}');
}

void agent_spec_of_sub_agent(struct buf *out, struct json parent, struct json entry)
{
    scoped_buf struct buf defaults = {0};
    scoped_buf struct buf own = {0};
    struct json bind = json_get(entry, "bind"), imposed = json_get(parent, "bind");

    json_open(&defaults, NULL, '{');
    json_put(&defaults, "model", json_get(parent, "model"));
    json_put(&defaults, "runtime", json_get(parent, "runtime"));
    json_put_except(&defaults, "policy", json_get(parent, "policy"), FIELDS("allow_hosts"));
    json_put_optional(&defaults, "rules", json_get(parent, "rules"));
    json_close(&defaults, '}');
    rules_merge_agents(&own, json_of(&defaults), entry);
    /* What is amiss with the entry's own, agent_spec_resolve() will name. */
    bool malformed = json_present(bind) && (json_type(bind) != JSON_OBJECT || bind.len > MAX_BIND);
    bool as_it_is = malformed || !imposed.text;
    json_open(out, NULL, '{');
    json_put_members(out, json_of(&own), as_it_is ? NULL : FIELDS("bind"));
    if (!as_it_is)
        put_bindings(out, bind, imposed);
    json_close(out, '}');
}

static int check_within(struct json parent, struct json child, const char *key, struct error *err)
{
    struct json wanted = json_get(child, key), granted = json_get(parent, key);

    json_each (name, wanted) {
        bool found = false;
        json_each (other, granted)
            found |= json_same(name, other);
        if (!found)
            return error_field(err, "exceeds_parent", path, key,
                               "%.*s is not granted to the agent that calls this one",
                               (int)name.len, name.text);
    }
    return 0;
}

static size_t count_descendants(struct json agent, int depth)
{
    struct json entries = json_get(agent, "agents");
    size_t count = 0;

    json_each (entry, entries)
        count += 1 + (depth < MAX_AGENT_DEPTH ? count_descendants(entry, depth + 1) : 0);
    return count;
}

static int check_children(const struct agent_spec *spec, const struct catalog *catalog,
                          const struct policy *policy, struct error *err)
{
    struct json parent = json_of(&spec->agent), entries = json_get(parent, "agents");
    struct catalog narrowed = *catalog;

    if (count_descendants(parent, spec->depth) > MAX_SUB_AGENTS)
        return error_field(err, "invalid_field", path, "agents", "are more than %d in all",
                           MAX_SUB_AGENTS);
    narrowed.ceiling = *policy;
    json_each (entry, entries) {
        scoped_agent_spec struct agent_spec child = {.depth = spec->depth + 1,
                                                     .inherited_runtime = json_of(&spec->runtime)};
        scoped_buf struct buf request = {0};
        scoped_free char *name = json_strdup(json_get(entry, "name"));
        if (child.depth > MAX_AGENT_DEPTH)
            return error_field(err, "invalid_field", path, "agents", "are nested more than %d deep",
                               MAX_AGENT_DEPTH);
        agent_spec_of_sub_agent(&request, parent, entry);
        if (agent_spec_resolve(json_of(&request), true, &narrowed, &child, err) < 0 ||
            check_within(parent, json_of(&child.agent), "tools", err) < 0 ||
            check_within(parent, json_of(&child.agent), "secrets", err) < 0)
            return error_field(err, err->code, "agent.agents", name, "%s", err->message);
    }
    return 0;
}

int agent_spec_resolve(struct json request, bool needs_model, const struct catalog *catalog,
                       struct agent_spec *spec, struct error *err)
{
    struct policy policy;

    json_open(&spec->agent, NULL, '{');
    if (fields_check(request, path,
                     FIELDS("name", "version", "description", "style", "model", "runtime", "tools",
                            "bind", "caller_tools", "agents", "secrets", "instructions", "prompts",
                            "max_steps", "max_repairs", "planning_interval", "structured_replies",
                            "best_effort_answer", "vision", "answer_schema", "answer_checks",
                            "policy", "rules"),
                     err) < 0 ||
        resolve_conduct(request, &spec->agent, err) < 0 || rules_check(request, path, err) < 0 ||
        policy_read(json_get(request, "policy"), &catalog->ceiling, &policy, err) < 0 ||
        resolve_runtime(request, catalog, spec, err) < 0 ||
        agent_tools_resolve(request, catalog, spec, err) < 0 ||
        resolve_secrets(request, catalog, &spec->agent, err) < 0 ||
        resolve_model(request, needs_model, catalog, &policy, &spec->agent, err) < 0)
        return -1;
    if (json_count(json_get(request, "rules")))
        json_put(&spec->agent, "rules", json_get(request, "rules"));
    policy_write(&spec->agent, "policy", &policy);
    json_close(&spec->agent, '}');
    return spec->sub_agents_checked ? 0 : check_children(spec, catalog, &policy, err);
}
