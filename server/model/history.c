#include "server/model/history.h"

#include "base/json/write.h"
#include "base/mem.h"

#include <string.h>

#define ID_MAX 40
#define TOOL_NAME_MAX 64
#define PLAIN "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-"

void call_ids_free(struct call_ids *ids)
{
    for (size_t i = 0; i < ids->count; i++)
        free(ids->all[i]);
    free(ids->all);
    map_free(&ids->latest);
    map_free(&ids->used);
}

static bool acceptable(const struct call_ids *ids, const char *id)
{
    if (!*id || strlen(id) > ID_MAX)
        return false;
    return !ids->strict || (!id[strspn(id, PLAIN)] && !map_get(&ids->used, id));
}

const char *call_ids_assign(struct call_ids *ids, struct json id)
{
    scoped_buf struct buf stored = {0};

    json_decode(id, &stored);
    char *sent = xstrdup(buf_str(&stored));
    /* By position, so that a longer conversation keeps the cached prefix. */
    for (int tries = 0; !acceptable(ids, sent); tries++) {
        free(sent);
        sent = xprintf("reprise_%zu_%d", ids->count, tries);
    }
    *array_push(ids->all, ids->count) = sent;
    map_put(&ids->used, sent, sent);
    map_put(&ids->latest, buf_str(&stored), sent);
    return sent;
}

const char *call_ids_find(struct call_ids *ids, struct json id)
{
    scoped_buf struct buf stored = {0};

    json_decode(id, &stored);
    const char *sent = map_get(&ids->latest, buf_str(&stored));
    return sent ? sent : call_ids_assign(ids, id);
}

void history_put_name(struct buf *out, struct json call)
{
    char name[TOOL_NAME_MAX + 1];

    for (char *at = json_copy(json_get(call, "name"), name, sizeof(name)); *at; at++)
        if (!strchr(PLAIN, *at))
            *at = '_';
    json_put_str(out, "name", *name ? name : "unnamed");
}

struct json history_arguments(struct json call, struct buf *scratch)
{
    struct json parsed;
    struct error err;

    json_decode(json_get(call, "arguments"), scratch);
    if (json_parse(buf_str(scratch), scratch->len, &parsed, &err) < 0 ||
        json_type(parsed) != JSON_OBJECT)
        return JSON_LITERAL("{}");
    return parsed;
}

struct json history_echo(const struct model *model, struct json message)
{
    struct json echo = json_get(message, "echo");

    return json_is(json_get(echo, "provider"), model->provider->name) ? echo : (struct json){0};
}

void tool_put_members(struct buf *out, struct json tool, const char *schema_key)
{
    struct json description = json_get(tool, "description"), schema = json_get(tool, "parameters");

    json_put(out, "name", json_get(tool, "name"));
    if (json_has_text(description))
        json_put(out, "description", description);
    /* JSON Schema lets these two be left out, and providers do not. */
    json_put_merged(out, schema_key, JSON_LITERAL("{\"type\":\"object\",\"properties\":{}}"),
                    json_type(schema) == JSON_OBJECT ? schema : JSON_LITERAL("{}"));
}
