/* Replies that are files: read a piece at a time, as fast as the client takes them. A browser saves
 * them, and never shows or runs them. */
#pragma once

#include "server/http/request.h"
#include "storage/blob_stream.h"

struct download {
    const char *name; /* For the saved file: any text. Copied. */
    const char *type; /* Outlives the reply. */
    int64_t size;     /* -1 if it is not known. */
    /* As blob_read() and blob_reader_free(). */
    void (*read)(void *source, blob_piece *done, void *arg);
    void (*free)(void *source);
    void *source;
};

/* Takes the request and the source. An error in the first read is answered as usual; a later one
 * breaks the connection, so that a client cannot take a part for the whole. */
void download_reply(struct request *request, const struct download *download);
/* The same for a blob, as application/octet-stream. */
void download_blob(struct request *request, struct blobs *blobs, const struct blob *blob,
                   const char *name);
