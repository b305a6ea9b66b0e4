/* Making a stored conversation acceptable to a provider, whichever one wrote it. */
#pragma once

#include "base/map.h"
#include "server/model/provider.h"

/* What every provider allows in a name or an id. */
#define PLAIN_BYTES "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-"

/* Providers refuse some ids of calls. This remembers their replacements while one request is
 * written. Set `quirks`, and leave the rest zero. */
struct call_ids {
    unsigned quirks;
    struct map latest, used;
    char **all;
    size_t count;
};

#define scoped_call_ids __attribute__((cleanup(call_ids_free)))
void call_ids_free(struct call_ids *ids);
/* The id to send for a call, and for the result of the latest call that had this id. */
const char *call_ids_assign(struct call_ids *ids, struct json id);
const char *call_ids_find(struct call_ids *ids, struct json id);

/* The call's arguments if they are a JSON object, else {}. The result may borrow `scratch`. */
struct json history_arguments(struct json call, struct buf *scratch);
