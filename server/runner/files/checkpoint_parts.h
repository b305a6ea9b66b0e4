/* Takes the parts of one checkpoint from a worker's frames into the blob store, unread. A part that
 * cannot be stored is left out, which costs the checkpoint and nothing else. */
#pragma once

#include "base/json/json.h"

struct blobs;
struct checkpoint_parts;

/* `room` is how many bytes they may have. `stored` ends the wait for a frame. */
struct checkpoint_parts *checkpoint_parts_new(struct blobs *blobs, const char *project,
                                              int64_t room, void (*stored)(void *arg), void *arg);
/* At any time, and accepts NULL. No callback follows. */
void checkpoint_parts_free(struct checkpoint_parts *parts);

/* Takes a `part` or `piece` frame. Returns as output_files_take() does. */
int checkpoint_parts_take(struct checkpoint_parts *parts, struct json header, const char *body,
                          size_t len);
/* Writes an array of those that are durable, each with its `digest` and `size`. */
void checkpoint_parts_list(const struct checkpoint_parts *parts, struct buf *out);
