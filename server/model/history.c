#include "server/model/history.h"

#include "base/mem.h"

#include <string.h>

#define ID_MAX 40
#define SHORT_ID_LEN 9
/* Odd, so that its multiples go through every id. */
#define STRIDE 0x9E3779B1U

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
    if (ids->quirks & QUIRK_STRICT_TURNS && (strlen(id) != SHORT_ID_LEN || strpbrk(id, "_-")))
        return false;
    return !(ids->quirks & (QUIRK_PLAIN_IDS | QUIRK_STRICT_TURNS)) ||
           (!id[strspn(id, PLAIN_BYTES)] && !map_get(&ids->used, id));
}

const char *call_ids_assign(struct call_ids *ids, struct json id)
{
    scoped_buf struct buf stored = {0};

    json_decode(id, &stored);
    char *sent = xstrdup(buf_str(&stored));
    /* By position, so that a longer conversation keeps the cached prefix. */
    for (uint32_t tries = 0; !acceptable(ids, sent); tries++) {
        free(sent);
        sent = xprintf("c%08x", (uint32_t)ids->count + tries * STRIDE);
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
