/* Takes the files of one step from a worker's frames into the blob store. Nothing that the worker
 * says is believed, and its paths are only ever text. */
#pragma once

#include "server/journal/record.h"

struct blob_writer;
struct blobs;
struct output_files;

/* The frame that had to be waited for has been stored. After an error the output_files may only be
 * freed, which this may do; or its writer retried, if that is blocked. */
typedef void output_files_stored(void *arg, const struct error *err);

/* `room` is how many bytes the step's files may have. */
struct output_files *output_files_new(struct blobs *blobs, const char *project,
                                      const struct record *record, int64_t room,
                                      output_files_stored *stored, void *arg);
/* At any time. No callback follows. */
void output_files_free(struct output_files *output_files);

/* Takes a `file`, `piece` or `skipped` frame. Returns 1 if nothing more may be given until `stored`
 * has been called, 0 if it may, and -1 if the frame breaks the protocol. */
int output_files_take(struct output_files *output_files, struct json header, const char *body,
                      size_t len);
/* Of the file that is coming, or NULL. */
struct blob_writer *output_files_writer(const struct output_files *output_files);
/* Writes {"artifacts", "skipped_outputs"}. Fails if the worker is in the middle of a file. */
int output_files_finish(struct output_files *output_files, struct buf *out);
