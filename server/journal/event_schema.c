#include "server/journal/event_schema.h"

#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/mem.h"
#include "server/journal/images.h"

#include <inttypes.h>
#include <string.h>

/* Leaves room for what a replay's verdict and the API's pages wrap around a value. */
#define MAX_EVENT_DEPTH (JSON_MAX_DEPTH + 8)

enum presence {
    OPTIONAL, /* May be absent or null. */
    REQUIRED,
};

struct rule {
    enum event_type event;
    const char *parent; /* A member of the data, or NULL. The rule is void if that is not there. */
    const char *key;
    enum json_type type;
    enum presence presence;
};

static const struct rule rules[] = {
    {EVENT_RUN_CREATED, NULL, "author", JSON_STRING, REQUIRED},
    {EVENT_RUN_CREATED, NULL, "metadata", JSON_OBJECT, REQUIRED},
    {EVENT_RUN_CREATED, NULL, "agent", JSON_OBJECT, REQUIRED},
    {EVENT_RUN_CREATED, "agent", "policy", JSON_OBJECT, REQUIRED},
    {EVENT_RUN_CREATED, NULL, "tools", JSON_ARRAY, REQUIRED},
    {EVENT_RUN_CREATED, NULL, "earlier_tools", JSON_ARRAY, OPTIONAL},
    {EVENT_RUN_CREATED, NULL, "variables", JSON_OBJECT, REQUIRED},
    {EVENT_RUN_CREATED, NULL, "task", JSON_STRING, OPTIONAL},
    {EVENT_RUN_CREATED, NULL, "script", JSON_ARRAY, OPTIONAL},
    {EVENT_RUN_CREATED, "prompt", "system", JSON_STRING, REQUIRED},
    {EVENT_RUN_CREATED, "prompt", "task", JSON_STRING, REQUIRED},
    {EVENT_RUN_CREATED, "replay", "of", JSON_STRING, REQUIRED},
    {EVENT_RUN_CREATED, "fork", "of", JSON_STRING, REQUIRED},
    {EVENT_RUN_CREATED, "fork", "from_step", JSON_NUMBER, REQUIRED},
    {EVENT_RUN_SEEDED, NULL, "seed", JSON_STRING, REQUIRED},
    {EVENT_RUN_MESSAGE, NULL, "text", JSON_STRING, REQUIRED},
    {EVENT_RUN_CREATED, "follows", "of", JSON_STRING, REQUIRED},
    {EVENT_RUN_CREATED, "parent", "run", JSON_STRING, REQUIRED},
    {EVENT_RUN_PLANNED, NULL, "text", JSON_STRING, REQUIRED},
    {EVENT_RUN_FINISHED, "error", "code", JSON_STRING, REQUIRED},
    {EVENT_RUN_FINISHED, "error", "message", JSON_STRING, REQUIRED},
    {EVENT_RUN_FINISHED, NULL, "verdict", JSON_STRING, OPTIONAL},
    {EVENT_SANDBOX_DELAYED, NULL, "message", JSON_STRING, REQUIRED},
    {EVENT_SANDBOX_LOST, NULL, "message", JSON_STRING, REQUIRED},
    {EVENT_MODEL_REPLIED, NULL, "text", JSON_STRING, OPTIONAL},
    {EVENT_MODEL_REPLIED, NULL, "reasoning", JSON_STRING, OPTIONAL},
    {EVENT_STEP_PROPOSED, NULL, "code", JSON_STRING, OPTIONAL},
    {EVENT_STEP_PROPOSED, NULL, "said", JSON_STRING, OPTIONAL},
    {EVENT_STEP_FINISHED, NULL, "stdout", JSON_STRING, REQUIRED},
    {EVENT_STEP_FINISHED, NULL, "stderr", JSON_STRING, REQUIRED},
    {EVENT_STEP_FINISHED, NULL, "result_text", JSON_STRING, OPTIONAL},
    {EVENT_STEP_FINISHED, "error", "code", JSON_STRING, REQUIRED},
    {EVENT_STEP_FINISHED, "error", "message", JSON_STRING, REQUIRED},
    {EVENT_STEP_FINISHED, "error", "type", JSON_STRING, OPTIONAL},
    {EVENT_STEP_FINISHED, "error", "traceback", JSON_STRING, OPTIONAL},
    {EVENT_STEP_OBSERVED, NULL, "observation", JSON_STRING, REQUIRED},
    {EVENT_CALL_REQUESTED, NULL, "arguments", JSON_OBJECT, REQUIRED},
    {EVENT_CALL_REQUESTED, NULL, "match", JSON_STRING, REQUIRED},
    {EVENT_CALL_FINISHED, "error", "code", JSON_STRING, REQUIRED},
    {EVENT_CALL_FINISHED, "error", "message", JSON_STRING, REQUIRED},
};

static int check_rule(const struct rule *rule, struct json data, struct error *err)
{
    struct json object = rule->parent ? json_get(data, rule->parent) : data;
    struct json value = json_get(object, rule->key);

    if (!json_present(object) || json_type(value) == rule->type ||
        (rule->presence == OPTIONAL && !json_present(value)))
        return 0;
    return error_field(err, "invalid_field", rule->parent, rule->key, "expected %s",
                       json_type_name(rule->type));
}

static int depth_of(struct json value)
{
    bool quoted = false;
    int depth = 0, deepest = 0;

    for (size_t at = 0; at < value.len; at++) {
        char byte = value.text[at];
        at += byte == '\\';
        quoted ^= byte == '"';
        if (!quoted)
            depth += (byte == '{' || byte == '[') - (byte == '}' || byte == ']');
        deepest = depth > deepest ? depth : deepest;
    }
    return deepest;
}

static int check_text(struct json data, struct error *err)
{
    scoped_buf struct buf minified = {0};

    if (depth_of(data) > MAX_EVENT_DEPTH)
        return error_field(err, "invalid_field", NULL, "data", "nests past %d levels",
                           MAX_EVENT_DEPTH);
    json_minify(&minified, data);
    return minified.len == data.len
               ? 0
               : error_field(err, "invalid_field", NULL, "data", "has white space between tokens");
}

static int check_tools(struct json created, const char *key, struct error *err)
{
    struct json tools = json_get(created, key);

    json_each (tool, tools)
        if (json_type(json_get(tool, "name")) != JSON_STRING)
            return error_field(err, "invalid_field", NULL, key, "has a tool without a name");
    return 0;
}

static int check_created(const struct record *record, struct error *err)
{
    bool is_replay = json_is(record->kind, "replay"), is_fork = json_is(record->kind, "fork");
    bool scripted = json_present(record->script);

    if (choice_index(record->kind, run_kind_names) < 0 ||
        is_replay != json_present(record->replay) || is_fork != json_present(record->fork))
        return error_field(err, "invalid_field", NULL, "kind", "does not fit how the run began");
    if (scripted == json_present(json_get(record->created, "task")))
        return error_field(err, "invalid_field", NULL, "task", "expected a task or a script");
    /* An interactive run, and no other, begins with an empty script. */
    if (scripted && (json_count(record->script) == 0) != record_interactive(record))
        return error_field(err, "invalid_field", NULL, "script", "has no steps");
    json_each (step, record->script)
        if (json_type(step) != JSON_STRING)
            return error_field(err, "invalid_field", NULL, "script", "has a step that is not code");
    return check_tools(record->created, "tools", err) < 0
               ? -1
               : check_tools(record->created, "earlier_tools", err);
}

static int check_event(const struct record *record, const struct journal_event *event,
                       struct error *err)
{
    /* A provider would fetch an image that is given by its address. */
    if (check_text(event->data, err) < 0 || images_check(json_get(event->data, "images"), err) < 0)
        return -1;
    for (const struct rule *rule = rules; rule < rules + countof(rules); rule++)
        if (rule->event == event->type && check_rule(rule, event->data, err) < 0)
            return -1;
    if (event->type == EVENT_RUN_FINISHED && !record->seed.text)
        return error_field(err, "invalid_field", NULL, "seed", "no event has given one");
    return event->type == EVENT_RUN_CREATED ? check_created(record, err) : 0;
}

int event_schema_check_last(const struct record *record, struct error *err)
{
    if (check_event(record, &record->events[record->event_count - 1], err) == 0)
        return 0;
    return error_set(err, ERR_CONFLICT, "journal_damaged",
                     "event %" PRId64 " of %s is not one that Reprise writes: %s",
                     record->event_count, record->id, err->message);
}
