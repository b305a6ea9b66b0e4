#include "server/engine/origin.h"

#include "base/fields.h"
#include "base/json_write.h"
#include "base/mem.h"
#include "server/agent/prompt.h"
#include "server/engine/agent_spec.h"
#include "server/engine/copy.h"
#include "server/engine/inputs.h"
#include "server/sandbox/runtime.h"
#include "server/tools/hosts.h"

#include <string.h>

#define MAX_TEXT MIB
#define MAX_METADATA (64 * KIB)

static struct json or_empty_object(struct json value)
{
    return json_present(value) ? value : JSON_LITERAL("{}");
}

static int check_text(struct json body, const char *key, struct error *err)
{
    struct json value = {0};
    scoped_buf struct buf text = {0};

    if (field_get(body, "", key, JSON_STRING, &value, err) < 0)
        return -1;
    json_decode(value, &text);
    if (text.len > MAX_TEXT)
        return error_field(err, "invalid_field", "", key, "is longer than 1 MiB");
    if (value.text && strspn(buf_str(&text), " \t\r\n") == text.len)
        return error_field(err, "invalid_field", "", key, "is empty");
    return 0;
}

static int check_metadata(struct json body, struct error *err)
{
    struct json metadata = {0};

    if (field_get(body, "", "metadata", JSON_OBJECT, &metadata, err) < 0)
        return -1;
    return metadata.len > MAX_METADATA
               ? error_field(err, "invalid_field", "", "metadata", "is larger than 64 KiB")
               : 0;
}

static int check_script(struct json body, struct error *err)
{
    struct json script = {0};

    if (field_get(body, "", "script", JSON_ARRAY, &script, err) < 0)
        return -1;
    if (json_present(json_get(body, "task")) == (script.text != NULL))
        return script.text
                   ? error_field(err, "invalid_field", "", "script", "cannot go with a task")
                   : error_field(err, "missing_field", "", "task",
                                 "is required, unless there is a script");
    if (script.text && (json_count(script) < 1 || json_count(script) > MAX_STEPS))
        return error_field(err, "invalid_field", "", "script", "must have from 1 to %d steps",
                           MAX_STEPS);
    json_each (step, script)
        if (json_type(step) != JSON_STRING)
            return error_field(err, "invalid_field", "", "script",
                               "each step must be a string, not %s",
                               json_type_name(json_type(step)));
    return 0;
}

static int check_variables(struct json body, const struct agent_spec *spec, struct error *err)
{
    scoped_map struct map taken = {0};
    struct json variables = {0};

    if (field_get(body, "", "variables", JSON_OBJECT, &variables, err) < 0)
        return -1;
    map_count_up(&taken, "final_answer");
    json_each (tool, json_of(&spec->tools)) {
        scoped_free char *name = json_strdup(json_get(tool, "name"));
        map_count_up(&taken, name);
    }
    json_each_member (key, value, variables) {
        scoped_free char *name = json_strdup(key);
        if (!is_python_name(name) || strncmp(name, "__", 2) == 0)
            return error_field(err, "invalid_field", "variables", name,
                               "is not a name that Python code can use");
        if (map_count_up(&taken, name) > 1)
            return error_field(err, "invalid_field", "variables", name,
                               "is already the name of a variable, a tool or final_answer");
    }
    return 0;
}

static struct buf created_begin(const struct origin *origin, const char *kind)
{
    struct buf data = {0};

    json_open(&data, NULL, '{');
    json_put_int(&data, "format", JOURNAL_FORMAT);
    json_put_str(&data, "kind", kind);
    json_put_str(&data, "family", origin->source ? origin->source->family : origin->id);
    json_put_str(&data, "author", origin->author);
    return data;
}

/* Names the source by its last hash too, so that its record can be checked from this one. */
static void open_source(struct buf *data, const char *key, const struct record *source)
{
    json_open(data, key, '{');
    json_put_str(data, "of", source->id);
    json_put_str(data, "head", source->events[source->event_count - 1].hash);
}

/* `files` has the members that inputs_resolve() writes. */
static void put_agent(struct buf *data, const struct agent_spec *spec, struct json request,
                      struct json files)
{
    struct json task = json_get(request, "task");
    scoped_buf struct buf system = {0};
    scoped_buf struct buf opening = {0};

    json_put(data, "agent", json_of(&spec->agent));
    json_put(data, "runtime", json_of(&spec->runtime));
    json_put(data, "tools", json_of(&spec->tools));
    json_put_optional(data, "inputs", json_get(files, "inputs"));
    json_put_optional(data, "corpora", json_get(files, "corpora"));
    json_put(data, "task", task);
    if (json_present(task)) {
        prompt_system(&system, json_of(&spec->agent), json_of(&spec->tools),
                      json_of(&spec->runtime));
        prompt_task(&opening, task, or_empty_object(json_get(request, "variables")));
        prompt_inputs(&opening, json_get(files, "inputs"));
        json_open(data, "prompt", '{');
        json_put_buf(data, "system", &system);
        json_put_buf(data, "task", &opening);
        json_close(data, '}');
    }
}

static void append_value(struct record *record, enum event_type type, const char *key,
                         struct json value)
{
    scoped_buf struct buf data = {0};

    json_open(&data, NULL, '{');
    json_put(&data, key, value);
    json_close(&data, '}');
    record_append(record, type, record->events[0].at, json_of(&data));
}

/* A family shares one seed, so that a fork draws the same ids and its writes match. */
static struct record *begin_record(const struct origin *origin, struct buf *created)
{
    struct record *record = record_new(origin->id);
    scoped_buf struct buf seed = {0};
    char fresh[DIGEST_SIZE];

    json_close(created, '}');
    record_append(record, EVENT_RUN_CREATED, origin->at, json_of(created));
    buf_free(created);
    random_hex(fresh);
    json_put_str(&seed, NULL, fresh);
    append_value(record, EVENT_RUN_SEEDED, "seed",
                 origin->source ? origin->source->seed : json_of(&seed));
    return record;
}

struct record *origin_create(const struct origin *origin, struct error *err)
{
    struct json body = origin->body, inputs = {0};
    scoped_agent_spec struct agent_spec spec = {0};
    scoped_buf struct buf files = {0};

    if (fields_check(body, "", FIELDS("task", "script", "agent", "variables", "inputs", "metadata"),
                     err) < 0 ||
        check_text(body, "task", err) < 0 || check_script(body, err) < 0 ||
        check_metadata(body, err) < 0 ||
        agent_spec_resolve(json_get(body, "agent"), json_present(json_get(body, "task")),
                           origin->catalog, &spec, err) < 0 ||
        check_variables(body, &spec, err) < 0 ||
        field_get(body, "", "inputs", JSON_ARRAY, &inputs, err) < 0 ||
        inputs_resolve(origin->db, origin->catalog, inputs, &files, err) < 0 ||
        inputs_check_fit(json_get(json_of(&files), "inputs"), json_of(&spec.agent), err) < 0)
        return NULL;
    struct buf data = created_begin(origin, "run");
    json_put(&data, "metadata", or_empty_object(json_get(body, "metadata")));
    put_agent(&data, &spec, body, json_of(&files));
    json_put(&data, "script", json_get(body, "script"));
    json_put(&data, "variables", or_empty_object(json_get(body, "variables")));
    return begin_record(origin, &data);
}

static int require_ended(const struct record *source, struct error *err)
{
    if (record_ended(source))
        return 0;
    return error_set(err, ERR_CONFLICT, "run_not_finished",
                     "%s is still %s; wait for it to end, or cancel it", source->id,
                     run_status_names[source->status]);
}

struct record *origin_replay(const struct origin *origin, struct error *err)
{
    const struct record *source = origin->source;
    struct json metadata = json_get(origin->body, "metadata");

    if (fields_check(origin->body, "", FIELDS("metadata"), err) < 0 ||
        check_metadata(origin->body, err) < 0 || require_ended(source, err) < 0)
        return NULL;
    struct buf data = created_begin(origin, "replay");
    open_source(&data, "replay", source);
    json_close(&data, '}');
    json_put_merged(&data, "metadata", json_get(source->created, "metadata"), metadata);
    runtimes_repin(origin->catalog->runtimes, &data, "runtime",
                   json_get(source->created, "runtime"));
    json_put_members(
        &data, source->created,
        FIELDS("runtime", "format", "kind", "family", "author", "replay", "fork", "metadata"));
    return begin_record(origin, &data);
}

int origin_fork_step(const struct record *source, struct json body, int *from_step,
                     struct error *err)
{
    const struct step *last = record_last_step(source);
    bool scripted = json_present(source->script);
    int64_t failed = json_int(json_get(json_get(source->finished, "error"), "step"), 0);
    int64_t latest = source->step_count + (!last || last->outcome.text);
    struct json code = {0};
    int writes = 0;

    if (fields_check(body, "",
                     FIELDS("from_step", "code", "message", "agent", "metadata", "writes"),
                     err) < 0 ||
        field_get(body, "", "code", JSON_STRING, &code, err) < 0 ||
        check_text(body, "message", err) < 0 ||
        field_choice(body, "", "writes", FIELDS("ask", "live", "deny"), &writes, err) < 0 ||
        check_metadata(body, err) < 0 || require_ended(source, err) < 0)
        return -1;
    if (scripted && json_present(json_get(body, "message")))
        return error_field(err, "invalid_field", "", "message",
                           "a script has no model to say it to");
    /* Only new code can add a step to a script. */
    int64_t script_steps = (int64_t)json_count(source->script) + (code.text != NULL);
    if (scripted && latest > script_steps)
        latest = script_steps;
    if (latest > MAX_STEPS)
        latest = MAX_STEPS;
    int64_t step = failed > 0 ? failed : source->step_count;
    step = step > latest ? latest : step;
    step = step < 1 ? 1 : step;
    if (field_int(body, "", "from_step", 1, latest, &step, err) < 0)
        return -1;
    *from_step = (int)step;
    return 0;
}

static void put_edited_script(struct buf *data, struct json script, int from_step, struct json code)
{
    int number = 0;

    if (!json_present(script) || !json_present(code)) {
        json_put(data, "script", script);
        return;
    }
    json_open(data, "script", '[');
    json_each (step, script)
        json_put(data, NULL, ++number == from_step ? code : step);
    if (from_step > number)
        json_put(data, NULL, code);
    json_close(data, ']');
}

/* Tools that the fork may not call, but that its copied steps need to find when they are rebuilt.
 */
static void put_earlier_tools(struct buf *data, const struct record *source, struct json granted)
{
    struct json lists[] = {granted, source->tools, json_get(source->created, "earlier_tools")};
    scoped_map struct map seen = {0};

    json_open(data, "earlier_tools", '[');
    for (size_t i = 0; i < countof(lists); i++) {
        json_each (tool, lists[i]) {
            scoped_free char *name = json_strdup(json_get(tool, "name"));
            if (name && map_count_up(&seen, name) == 1 && i > 0)
                json_put(data, NULL, tool);
        }
    }
    json_close(data, ']');
}

/* Likewise the secrets whose placeholders those steps may read. */
static void put_earlier_secrets(struct buf *data, const struct record *source)
{
    struct json lists[] = {json_get(source->agent, "secrets"),
                           json_get(source->created, "earlier_secrets")};
    scoped_map struct map seen = {0};

    json_open(data, "earlier_secrets", '[');
    for (size_t i = 0; i < countof(lists); i++) {
        json_each (item, lists[i]) {
            scoped_free char *name = json_strdup(item);
            if (name && map_count_up(&seen, name) == 1)
                json_put(data, NULL, item);
        }
    }
    json_close(data, ']');
}

/* What the parent asked for is lowered to today's ceiling; what the fork asks for is refused. */
static int resolve_fork_agent(const struct origin *origin, struct agent_spec *spec,
                              struct error *err)
{
    const struct record *source = origin->source;
    scoped_buf struct buf inherited = {0};
    scoped_buf struct buf hosts = {0};
    scoped_buf struct buf merged = {0};
    struct json changes = {0};
    struct policy policy;

    if (field_get(origin->body, "", "agent", JSON_OBJECT, &changes, err) < 0)
        return -1;
    if (!json_present(json_get(changes, "runtime")))
        spec->inherited_runtime = json_get(source->created, "runtime");
    policy_load(json_get(source->agent, "policy"), &origin->catalog->ceiling, &policy);
    hosts_put_within(&hosts, policy.allow_hosts, origin->catalog->ceiling.allow_hosts);
    policy.allow_hosts = json_of(&hosts);
    json_open(&inherited, NULL, '{');
    json_put_members(&inherited, source->agent, FIELDS("policy"));
    policy_write(&inherited, "policy", &policy);
    json_close(&inherited, '}');
    json_put_merged(&merged, NULL, json_of(&inherited), changes);
    return agent_spec_resolve(json_of(&merged), !json_present(source->script), origin->catalog,
                              spec, err);
}

struct record *origin_fork(const struct origin *origin, struct error *err)
{
    const struct record *source = origin->source;
    struct json body = origin->body, code = json_get(body, "code"),
                message = json_get(body, "message");
    scoped_agent_spec struct agent_spec spec = {0};
    int from_step = 0;

    if (origin_fork_step(source, body, &from_step, err) < 0 ||
        resolve_fork_agent(origin, &spec, err) < 0 ||
        inputs_check_fit(source->inputs, json_of(&spec.agent), err) < 0)
        return NULL;
    if (!json_present(source->script) &&
        from_step > json_int(json_get(json_of(&spec.agent), "max_steps"), 0)) {
        error_field(err, "invalid_field", "agent", "max_steps", "leaves no room for step %d",
                    from_step);
        return NULL;
    }
    struct buf data = created_begin(origin, "fork");
    open_source(&data, "fork", source);
    json_put_int(&data, "from_step", from_step);
    json_put(&data, "writes", json_get(body, "writes"));
    json_put(&data, "code", code);
    json_close(&data, '}');
    json_put_merged(&data, "metadata", json_get(source->created, "metadata"),
                    json_get(body, "metadata"));
    put_agent(&data, &spec, source->created, source->created);
    put_earlier_tools(&data, source, json_of(&spec.tools));
    put_earlier_secrets(&data, source);
    put_edited_script(&data, source->script, from_step, code);
    json_put(&data, "variables", json_get(source->created, "variables"));

    struct record *record = begin_record(origin, &data);
    for (int i = 0; i + 1 < from_step; i++)
        copy_step(record, source, source->steps[i], origin->at);
    /* What an earlier fork said before this step still stands, unless this one says otherwise. */
    if (!json_present(message))
        message = from_step > source->step_count ? source->message
                                                 : source->steps[from_step - 1]->message;
    if (json_present(message))
        append_value(record, EVENT_RUN_MESSAGE, "text", message);
    return record;
}
