/*
 * Files kept by their SHA-256: under DIR/blobs, or in a shared store's database. A blob is written
 * as a draft, and appears whole and durable or not at all. Drafts and sources block, so they are
 * for a job on blobs_pool(); on the event loop, use storage/blob_stream.h.
 */
#pragma once

#include "base/buf.h"
#include "base/crypto.h"
#include "base/io/offload.h"
#include "base/mem.h"
#include "server/journal/files/manifest.h"

#include <stdbool.h>
#include <stdint.h>

/* What one read gives at most. A multiple of 3, so that pieces in base64 need no padding. A
 * shared store keeps pieces of this size, so changing it takes a migration. */
#define BLOB_PIECE_BYTES (192 * KIB)

struct blobs;
struct blob_draft;
struct blob_source;
struct db;
struct reserve;
struct store;

/* Removes the drafts that a crash left. The caller holds the data directory's lock. Drafts
 * yield to the `reserve`, which must outlive them. So must `shared`, the store that is to hold the
 * blobs, or NULL. While that is away, publishing and reading fail with ERR_UNAVAILABLE. */
struct blobs *blobs_open(struct event_base *base, const char *directory, struct reserve *reserve,
                         struct store *shared, struct error *err);
/* Finishes every queued job and its completion first. */
void blobs_close(struct blobs *blobs);
/* The threads for work on files. */
struct offload *blobs_pool(const struct blobs *blobs);

bool blobs_are_shared(const struct blobs *blobs);
/* For shared blobs: runs the job on one of their connections, outside any transaction. Blocks. The
 * job is run again if the connection had broken, so that must do no harm. Returns what it does. */
int blobs_with_connection(const struct blobs *blobs,
                          int (*job)(struct db *db, void *arg, struct error *err), void *arg,
                          struct error *err);

/* Whether a draft that has been published is not yet freed, so that its row may be still to come.
 */
bool blobs_are_publishing(const struct blobs *blobs);

/* Takes flock()'s `mode` on the data directory's blobs, and returns their directory's descriptor,
 * which holds it. Whoever removes a blob has it alone. Fails with ERR_NOT_FOUND if there is no such
 * directory, and with LOCK_NB may fail with ERR_CONFLICT. */
int blobs_lock(const char *directory, int mode, struct error *err);

/* Does no I/O yet. With NULL it never does, and only gives the digest. After a failure, a draft may
 * as a rule only be freed. */
struct blob_draft *blob_draft_new(const struct blobs *blobs);
/* The first addition then takes room for all of `size`, or none. */
void blob_draft_expect(struct blob_draft *draft, int64_t size);
/* Fails with `too_large` past BLOB_MAX_BYTES. After `disk_full` it may be tried again. */
int blob_draft_add(struct blob_draft *draft, const void *bytes, size_t len, struct error *err);
/* Ends the draft, which then holds no descriptor. */
int blob_draft_end(struct blob_draft *draft, struct blob *blob, struct error *err);
/* Puts an ended draft in its place, durably. With shared blobs, it may be tried again. */
int blob_draft_publish(struct blob_draft *draft, struct error *err);
/* The same in short calls. Returns 1 until it is done. */
int blob_draft_publish_part(struct blob_draft *draft, struct error *err);
/* Removes the draft's file unless it was published. */
void blob_draft_free(struct blob_draft *draft);

/* Does no I/O yet. */
struct blob_source *blob_source_new(const struct blobs *blobs, const struct blob *blob);
/* Appends the next piece. Returns 1 if it did, and 0 at the end. Fails with `blob_damaged` if the
 * file is missing or has another size, and in place of the last piece if it has another digest. */
int blob_source_read(struct blob_source *source, struct buf *out, struct error *err);
void blob_source_free(struct blob_source *source);
