#include "server/journal/files/run_blobs.h"

#include "base/mem.h"
#include "server/journal/files/manifest.h"

#include <inttypes.h>
#include <stdio.h>

static bool add_item(struct run_blobs *list, struct json item, const struct stored_event *event)
{
    struct blob blob = manifest_blob(item);
    struct run_blob *known = map_get(&list->by_digest, blob.digest);

    if (known)
        return known->blob.size == blob.size;
    known = xalloc(sizeof(*known));
    *known = (struct run_blob){blob, event->seq};
    snprintf(known->run, ID_SIZE, "%s", event->run);
    *array_push(list->items, list->count) = known;
    map_put(&list->by_digest, blob.digest, known);
    return true;
}

int run_blobs_add(struct run_blobs *list, const struct stored_event *event, struct error *err)
{
    int type = event_type_of(event->type);

    if (type != EVENT_RUN_CREATED && type != EVENT_STEP_FINISHED)
        return 0;
    const char *key = type == EVENT_RUN_CREATED ? "inputs" : "artifacts";
    struct json items = json_get((struct json){event->data, event->data_len}, key);
    bool fits = type == EVENT_RUN_CREATED ? manifest_inputs_valid(items) : manifest_valid(items);
    for (struct json item = {0}; fits && json_next(items, NULL, &item);)
        fits = add_item(list, item, event);
    if (fits)
        return 0;
    return error_set(err, ERR_CONFLICT, "journal_damaged",
                     "event %" PRId64
                     " of %s has %s that are not files with a safe path, a digest and "
                     "one size",
                     event->seq, event->run, key);
}

void run_blobs_free(struct run_blobs *list)
{
    for (size_t i = 0; i < list->count; i++)
        free(list->items[i]);
    free(list->items);
    map_free(&list->by_digest);
    *list = (struct run_blobs){0};
}
