/* Making a stored conversation acceptable to a provider, whichever one wrote it. */
#pragma once

#include "base/map.h"
#include "server/model/provider.h"

/* Providers refuse some ids of calls. This remembers their replacements while one request is
 * written. Set `strict`, and leave the rest zero. */
struct call_ids {
    bool strict; /* Only letters, digits, "_" and "-", and no id twice in a conversation. */
    struct map latest, used;
    char **all;
    size_t count;
};

#define scoped_call_ids __attribute__((cleanup(call_ids_free)))
void call_ids_free(struct call_ids *ids);
/* The id to send for a call, and for the result of the latest call that had this id. */
const char *call_ids_assign(struct call_ids *ids, struct json id);
const char *call_ids_find(struct call_ids *ids, struct json id);

/* Writes the member "name": the call's, less what no provider allows in a name. */
void history_put_name(struct buf *out, struct json call);
/* The call's arguments if they are a JSON object, else {}. The result may borrow `scratch`. */
struct json history_arguments(struct json call, struct buf *scratch);
/* The message's echo, or absent if another provider made it. */
struct json history_echo(const struct model *model, struct json message);
/* Writes a tool's name, description and, under `schema_key`, parameters. */
void tool_put_members(struct buf *out, struct json tool, const char *schema_key);
