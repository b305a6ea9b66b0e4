#include "server/request/internal.h"

#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/mem.h"
#include "server/agent/briefing.h"
#include "server/journal/files/images.h"
#include "server/journal/turns.h"
#include "server/request/inputs.h"
#include "server/request/queueing.h"
#include "server/request/stored_agents.h"
#include "server/request/webhook_config.h"

#include <string.h>

#define MAX_TEXT MIB
#define MAX_SUBJECT 256
#define MAX_METADATA (64 * KIB)

static struct json or_empty_object(struct json value)
{
    return json_present(value) ? value : JSON_LITERAL("{}");
}

int origin_check_text(struct json body, const char *key, struct error *err)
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

int origin_check_metadata(struct json body, struct error *err)
{
    struct json metadata = {0};

    if (field_get(body, "", "metadata", JSON_OBJECT, &metadata, err) < 0)
        return -1;
    return metadata.len > MAX_METADATA
               ? error_field(err, "invalid_field", "", "metadata", "is larger than 64 KiB")
               : 0;
}

static int check_subject(struct json body, struct error *err)
{
    scoped_free char *subject = NULL;

    if (field_str(body, "", "subject", &subject, err) < 0)
        return -1;
    if (subject && (!*subject || strlen(subject) > MAX_SUBJECT))
        return error_field(err, "invalid_field", "", "subject", "expected 1 to %d bytes",
                           MAX_SUBJECT);
    return 0;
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

int origin_check_variables(struct json body, const struct agent_spec *spec, struct error *err)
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
                               "expected a Python name of at most 128 ASCII letters, digits and "
                               "underscores, that is no keyword and does not start with __");
        if (map_count_up(&taken, name) > 1)
            return error_field(err, "invalid_field", "variables", name,
                               "is already the name of a variable, a tool or final_answer");
    }
    return 0;
}

struct buf origin_open(const struct origin *origin, const char *kind)
{
    /* Spelled one way, since it is compared and digested. */
    scoped_free char *subject =
        json_strdup(origin->source ? origin->source->subject : json_get(origin->body, "subject"));

    return EVENT_OPEN(EVENT_RUN_CREATED, .format = 1, .kind.str = kind,
                      .family.str = origin->source ? origin->source->family : origin->id,
                      .author.str = origin->author, .subject.str = subject,
                      .traceparent.str = origin->traceparent);
}

/* The opening words of `source`, unless a fork of its first task has another template for them. */
static struct json told_before(const struct record *source, struct json agent, struct json request)
{
    if (!source)
        return (struct json){0};
    const struct preface *first =
        source->step_count ? &source->steps[0]->preface : &source->preface;
    bool is_first_task = request.text == source->created.text && !source->earlier_steps &&
                         !json_true(json_get(first->message, "task"));
    struct json template = json_get(json_get(agent, "prompts"), "task");

    if (is_first_task && template.text &&
        !json_same(template, json_get(json_get(source->agent, "prompts"), "task")))
        return (struct json){0};
    return json_get(source->prompt, "task");
}

void origin_put_agent(struct buf *data, const struct origin *origin, const struct agent_spec *spec,
                      struct json request, struct json files)
{
    struct json agent = json_of(&spec->agent), task = json_get(request, "task");
    struct json told = spec->depth ? (struct json){0} : told_before(origin->source, agent, request);
    scoped_free char *model = json_strdup(json_get(agent, "model"));
    scoped_buf struct buf system = {0};
    scoped_buf struct buf opening = {0};

    json_put(data, "agent", agent);
    json_put(data, "runtime", json_of(&spec->runtime));
    json_put(data, "tools", json_of(&spec->tools));
    json_put_optional(data, "inputs", json_get(files, "inputs"));
    json_put_optional(data, "corpora", json_get(files, "corpora"));
    json_put(data, "task", task);
    if (!json_present(task))
        return;
    bool native = json_is(json_get(agent, "style"), "tool_calling") &&
                  json_true(json_get(json_get(origin->catalog->models, model), "native_tools"));
    briefing_system(&system, agent, json_of(&spec->tools), json_of(&spec->runtime), native);
    json_open(data, "prompt", '{');
    json_put_bool(data, "native_tools", native);
    json_put_buf(data, "system", &system);
    if (told.text) {
        json_put(data, "task", told);
    } else {
        briefing_task(&opening, agent, task, or_empty_object(json_get(request, "variables")));
        prompt_inputs(&opening, json_get(files, "inputs"));
        json_put_buf(data, "task", &opening);
    }
    json_close(data, '}');
}

struct record *origin_finish(const struct origin *origin, struct record *earlier,
                             struct buf *created, const char *seed, struct error *err)
{
    struct record *record = turn_after(earlier, origin->id, err);
    scoped_buf struct buf first = *created;
    scoped_buf struct buf second = EVENT_OPEN(
        EVENT_RUN_SEEDED, .seed = {seed, .json = seed ? (struct json){0} : origin->source->seed});

    *created = (struct buf){0};
    json_close(&first, '}');
    json_close(&second, '}');
    /* A replay keeps even those fields of an imported run that this version does not know. */
    bool is_copy = json_is(json_get(json_of(&first), "kind"), "replay");
    if (record &&
        (is_copy ? record_append_copy : record_append)(record, EVENT_RUN_CREATED, origin->at,
                                                       json_of(&first), err) == 0 &&
        record_append(record, EVENT_RUN_SEEDED, origin->at, json_of(&second), err) == 0)
        return record;
    record_free(record);
    return NULL;
}

static int check_work(struct json body, bool *interactive, struct error *err)
{
    bool has_task = json_present(json_get(body, "task"));
    int writes = 0;

    if (field_choice(body, "", "writes", FIELDS("ask", "live", "deny"), &writes, err) < 0 ||
        field_bool(body, "", "interactive", interactive, err) < 0 ||
        origin_check_text(body, "task", err) < 0 || images_check(json_get(body, "images"), err) < 0)
        return -1;
    if (!has_task && json_present(json_get(body, "images")))
        return error_field(err, "invalid_field", "", "images", "go only with a task");
    if (*interactive && (has_task || json_present(json_get(body, "script"))))
        return error_field(err, "invalid_field", "", "interactive",
                           "cannot go with a task or a script");
    return *interactive ? 0 : check_script(body, err);
}

struct record *origin_create(const struct origin *origin, struct error *err)
{
    struct json body = origin->body, inputs = {0};
    scoped_agent_spec struct agent_spec spec = {0};
    scoped_buf struct buf agent = {0};
    scoped_buf struct buf files = {0};
    char seed[DIGEST_SIZE];
    bool interactive = false;

    if (fields_check(body, "",
                     FIELDS("task", "webhook", "script", "interactive", "agent", "variables",
                            "images", "inputs", "writes", "metadata", "subject", QUEUEING_FIELDS),
                     err) < 0 ||
        check_subject(body, err) < 0 || check_work(body, &interactive, err) < 0 ||
        origin_check_metadata(body, err) < 0 ||
        webhook_list_check(origin->catalog->webhooks, origin->catalog->project,
                           json_get(body, "webhook"), err) < 0 ||
        stored_agents_expand(origin->db, origin->catalog->project, json_get(body, "agent"), &agent,
                             err) < 0 ||
        agent_spec_resolve(json_of(&agent), json_present(json_get(body, "task")), origin->catalog,
                           &spec, err) < 0 ||
        agent_spec_check_bound_names(json_of(&agent), origin->catalog, err) < 0 ||
        origin_check_variables(body, &spec, err) < 0 ||
        field_get(body, "", "inputs", JSON_ARRAY, &inputs, err) < 0 ||
        inputs_resolve(origin->db, origin->catalog, inputs, &files, err) < 0 ||
        inputs_check_fit(json_get(json_of(&files), "inputs"), json_of(&spec.agent), err) < 0)
        return NULL;
    struct buf data = origin_open(origin, "run");
    if (queueing_put(&data, body, (struct json){0}, err) < 0)
        return NULL;
    json_put_bool(&data, "interactive", interactive);
    if (json_present(json_get(body, "writes")) && !json_is(json_get(body, "writes"), "live"))
        json_put(&data, "writes", json_get(body, "writes"));
    json_put(&data, "metadata", or_empty_object(json_get(body, "metadata")));
    origin_put_agent(&data, origin, &spec, body, json_of(&files));
    json_put(&data, "script", interactive ? JSON_LITERAL("[]") : json_get(body, "script"));
    json_put(&data, "variables", or_empty_object(json_get(body, "variables")));
    json_put_optional(&data, "images", json_get(body, "images"));
    json_put_optional(&data, "webhook", json_get(body, "webhook"));
    random_hex(seed);
    return origin_finish(origin, NULL, &data, seed, err);
}
