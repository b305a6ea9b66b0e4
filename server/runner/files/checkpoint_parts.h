/* Takes the parts of one checkpoint from a worker's frames into the blob store, unread. A part
 * waits for room. One that cannot be stored for another cause is left out, which costs the
 * checkpoint and nothing else. */
#pragma once

#include "base/error.h"
#include "base/json/json.h"

struct blob_writer;
struct blobs;
struct checkpoint_parts;

/* Ends the wait for a frame; or with an error, says that the writer is blocked. */
typedef void checkpoint_parts_stored(void *arg, const struct error *err);

/* `room` is how many bytes they may have. */
struct checkpoint_parts *checkpoint_parts_new(struct blobs *blobs, const char *project,
                                              int64_t room, checkpoint_parts_stored *stored,
                                              void *arg);
/* At any time, and accepts NULL. No callback follows. */
void checkpoint_parts_free(struct checkpoint_parts *parts);

/* Takes a `part` or `piece` frame. Returns as output_files_take() does. */
int checkpoint_parts_take(struct checkpoint_parts *parts, struct json header, const char *body,
                          size_t len);
/* Of the part that is coming, or NULL. */
struct blob_writer *checkpoint_parts_writer(const struct checkpoint_parts *parts);
/* Writes an array of those that are durable, each with its `digest` and `size`. */
void checkpoint_parts_list(const struct checkpoint_parts *parts, struct buf *out);
