/*
 * Writing and reading blobs from the event loop, a piece at a time. Each writer or reader has one
 * operation under way at most, and the caller starts the next when it is ready: that is the back
 * pressure. No callback runs before its call returns, or after the writer or reader is freed, which
 * may be done at any time. After an error, freeing is all that may be done, unless the writer is
 * blocked. `project` is as in offload_run().
 */
#pragma once

#include "storage/blobs.h"

struct blob_reader;
struct blob_writer;

/* `blob` is NULL but for a successful blob_writer_finish(). */
typedef void blob_written(void *arg, const struct blob *blob, const struct error *err);

struct blob_writer *blob_writer_new(struct blobs *blobs, const char *project);
/* As blob_draft_expect(). The writer then keeps the bytes of a write that blocks it. */
void blob_writer_expect(struct blob_writer *writer, int64_t size);
/* Takes the buffer's bytes, and leaves it empty. */
void blob_write(struct blob_writer *writer, struct buf *bytes, blob_written *done, void *arg);
/* Whether the last blob_write() found the disk full, and so has added nothing; or a writer that
 * expects a size could not finish, as the database was full or away. Accepts NULL. */
bool blob_writer_blocked(const struct blob_writer *writer);
/* How much room a writer that expects a size has yet to get. */
int64_t blob_writer_wanted(const struct blob_writer *writer);
/* Repeats the call that blocked such a writer, with the same callback. */
void blob_writer_retry(struct blob_writer *writer);
/* The blob is durable when `done` has no error. */
void blob_writer_finish(struct blob_writer *writer, blob_written *done, void *arg);
/* Discards what was written, unless it was finished. */
void blob_writer_free(struct blob_writer *writer);

/* `piece` is empty at the end, NULL with an error, and borrowed until this returns. */
typedef void blob_piece(void *arg, const struct buf *piece, const struct error *err);

/* The digest is checked on the way, as by blob_source_read(). */
struct blob_reader *blob_reader_new(struct blobs *blobs, const char *project,
                                    const struct blob *blob);
void blob_read(struct blob_reader *reader, blob_piece *done, void *arg);
void blob_reader_free(struct blob_reader *reader);
