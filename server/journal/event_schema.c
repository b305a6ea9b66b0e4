#include "server/journal/event_schema.h"

#include "base/json/write.h"
#include "server/journal/files/images.h"

#include <inttypes.h>

/* Leaves room for what a replay's verdict and the API's pages wrap around a value. */
#define MAX_EVENT_DEPTH (JSON_MAX_DEPTH + 8)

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

static int check_created(const struct record *record, struct error *err)
{
    bool is_replay = json_is(record->kind, "replay"), is_fork = json_is(record->kind, "fork");
    bool scripted = json_present(record->script);

    if (is_replay != json_present(record->replay) || is_fork != json_present(record->fork))
        return error_field(err, "invalid_field", NULL, "kind", "does not fit how the run began");
    if (scripted == json_present(json_get(record->created, "task")))
        return error_field(err, "invalid_field", NULL, "task", "expected a task or a script");
    /* An interactive run, and no other, begins with an empty script. */
    if (scripted && (json_count(record->script) == 0) != record_interactive(record))
        return error_field(err, "invalid_field", NULL, "script", "has no steps");
    return 0;
}

static int check_imported(const struct record *record, const struct journal_event *event,
                          struct error *err)
{
    /* A provider would fetch an image that is given by its address. */
    if (check_text(event->data, err) < 0 ||
        images_check(json_get(event->data, "images"), err) < 0 ||
        event_check(event->type, event->data, false, err) < 0)
        return -1;
    if (event->type == EVENT_RUN_FINISHED && !record->seed.text)
        return error_field(err, "invalid_field", NULL, "seed", "no event has given one");
    return event->type == EVENT_RUN_CREATED ? check_created(record, err) : 0;
}

int event_schema_check_last(const struct record *record, struct error *err)
{
    if (check_imported(record, &record->events[record->event_count - 1], err) == 0)
        return 0;
    return error_set(err, ERR_CONFLICT, "journal_damaged",
                     "event %" PRId64 " of %s is not one that Reprise writes: %s",
                     record->event_count, record->id, err->message);
}
