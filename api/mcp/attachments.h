/* A run's files and images as MCP content and resources. Call these in a store job. */
#pragma once

#include "base/json/json.h"

struct blobs;
struct db;

/* Set the first two, and leave the rest zero. */
struct mcp_attachments {
    const struct blobs *blobs;
    const char *url;    /* Of the run's page. */
    struct buf content; /* An array of content blocks, left open. */
    struct buf notes;   /* Lines for the model, on each file and on what was left out. */
    size_t image_bytes;
    int files, images_left_out;
};

#define scoped_attachments __attribute__((cleanup(mcp_attachments_free)))
void mcp_attachments_free(struct mcp_attachments *set);

/* `urls` is a step's "images". */
void mcp_attach_images(struct mcp_attachments *set, struct json urls);
/* The latest of each path that the steps from `first` to `last` left in /outputs. */
int mcp_attach_files(struct mcp_attachments *set, struct db *db, const char *run, int first,
                     int last, struct error *err);
/* Closes `content`, which is then an array, and completes `notes`. */
void mcp_attachments_end(struct mcp_attachments *set);

/* Adds the "contents" of a resources/read result. Fails with `not_found` or `too_large`. */
int mcp_put_resource(struct db *db, const struct blobs *blobs, const char *project, const char *uri,
                     struct buf *out, struct error *err);
