/* Replies that are read a piece at a time, as fast as the client takes them. Between pieces they
 * hold no thread and no snapshot. An error before the first byte is answered as usual; a later one
 * breaks the connection, so that a client cannot take a part for the whole. */
#pragma once

#include "server/http/request.h"
#include "storage/blobs.h"
#include "storage/store.h"

struct download {
    /* Any text; copied. With a name it is a file, which a browser saves and never shows or runs. */
    const char *name;
    const char *type; /* Outlives the reply. */
    /* Runs in a job of the store. Appends the next piece, which may be empty, and returns whether
     * another follows; or -1. */
    int (*read)(struct db *db, void *source, struct buf *piece, struct error *err);
    void (*free)(void *source);
    void *source;
    bool is_long; /* Its first piece reads a whole journal. */
};

/* Takes the request and the source. */
void download_reply(struct request *request, struct store *store, const struct download *download);
/* The same for a blob, as a file of the type application/octet-stream. */
void download_blob(struct request *request, struct store *store, struct blobs *blobs,
                   const struct blob *blob, const char *name);
