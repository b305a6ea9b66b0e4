/* The blobs that a journal names: its inputs and its steps' artifacts. No I/O. */
#pragma once

#include "server/journal/files/manifest.h"
#include "server/journal/record.h"

/* Each digest once, in the order first named. `{0}` is empty. */
struct run_blobs {
    struct run_blob {
        struct blob blob;
        int64_t seq;       /* The event that first names it. */
        char run[ID_SIZE]; /* Whose event that is. */
    } * *items;
    size_t count;
    struct map by_digest;
};

/* Adds those that one valid event names. Fails with `journal_damaged` for an item that is not a
 * path, a digest and a size, or that gives a known digest another size. */
int run_blobs_add(struct run_blobs *list, const struct stored_event *event, struct error *err);
void run_blobs_free(struct run_blobs *list);
