/* Takes the files of one step from a worker's frames into the blob store. Nothing that the worker
 * says is believed, and its paths are only ever text. */
#pragma once

#include "server/journal/record.h"

struct blobs;
struct intake;

/* The frame that had to be waited for has been stored. After an error the intake may only be
 * freed, which this may do. */
typedef void intake_stored(void *arg, const struct error *err);

/* `room` is how many bytes the step's files may have. */
struct intake *intake_new(struct blobs *blobs, const struct record *record, int64_t room,
                          intake_stored *stored, void *arg);
/* At any time. No callback follows. */
void intake_free(struct intake *intake);

/* Takes a `file`, `piece` or `skipped` frame. Returns 1 if nothing more may be given until `stored`
 * has been called, 0 if it may, and -1 if the frame breaks the protocol. */
int intake_take(struct intake *intake, struct json header, const char *body, size_t len);
/* Writes {"artifacts", "skipped_outputs"}. Fails if the worker is in the middle of a file. */
int intake_finish(struct intake *intake, struct buf *out);
