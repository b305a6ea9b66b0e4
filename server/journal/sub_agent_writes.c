#include "server/journal/sub_agent_writes.h"

#include "base/json/write.h"
#include "base/mem.h"
#include "server/journal/cause.h"

#define MAX_DESCRIBED 1024

static struct json reported(const struct call *call, const char *key)
{
    return json_get(*call->sub_agent ? call->outcome : (struct json){0}, key);
}

static void add_effects(struct buf *out, const struct record *record)
{
    for (int i = 0; i < record->call_count; i++) {
        const struct call *call = record->calls[i];
        struct json nested = reported(call, "effects");
        if (*call->effect_id)
            json_put_str(out, NULL, call->effect_id);
        json_each (effect, nested)
            json_put(out, NULL, effect);
    }
}

static void add_once(struct buf *out, struct map *seen, struct json target)
{
    scoped_free char *name = json_strdup(target);

    if (name && map_count_up(seen, name) == 1)
        json_put(out, NULL, target);
}

static void add_targets(struct buf *out, struct map *seen, const struct call *call)
{
    struct json nested = reported(call, "targets");

    if (call_may_have_written(call))
        add_once(out, seen, call->target);
    json_each (target, nested)
        add_once(out, seen, target);
}

void sub_agent_put_inheritance(struct buf *out, const struct record *parent)
{
    json_put_bool(out, "guarded", parent->guard.text != NULL);
    json_put(out, "writes", json_get(parent->guard, "writes"));
    if (record_in_retry(parent))
        json_put_bool(out, "retry", true);
    json_open(out, "ancestors", '[');
    json_each (run, parent->ancestors)
        json_put(out, NULL, run);
    if (!parent->ancestors.text)
        json_put_optional(out, NULL, json_get(parent->parent, "run"));
    json_put_str(out, NULL, parent->id);
    json_close(out, ']');
}

static void put_targets(struct buf *out, const char *key, const struct record *record)
{
    scoped_map struct map seen = {0};

    json_open(out, key, '[');
    for (int i = 0; i < record->call_count; i++)
        add_targets(out, &seen, record->calls[i]);
    json_close(out, ']');
}

void sub_agent_put_writes(struct buf *out, const struct record *record)
{
    bool in_doubt = false;
    struct cause cause;

    json_open(out, "effects", '[');
    add_effects(out, record);
    json_close(out, ']');
    put_targets(out, "targets", record);
    for (int i = 0; i < record->call_count; i++) {
        const struct call *call = record->calls[i];
        in_doubt |= call->status == CALL_SENT || call->status == CALL_UNKNOWN ||
                    json_true(reported(call, "in_doubt"));
    }
    json_put_bool(out, "in_doubt", in_doubt);
    if (cause_find(record, &cause)) {
        json_put_str(out, "cause", cause.text);
        json_put_optional(out, "lost_write", cause.lost_write);
    }
}

void sub_agent_describe_writes(struct buf *out, const struct record *record)
{
    scoped_buf struct buf targets = {0};
    const char *separator = ". It had already written to: ";
    size_t start = out->len;

    put_targets(&targets, NULL, record);
    json_each (target, json_of(&targets)) {
        buf_puts(out, separator);
        if (out->len - start > MAX_DESCRIBED) {
            buf_puts(out, "and more");
            return;
        }
        json_decode(target, out);
        separator = ", ";
    }
}
