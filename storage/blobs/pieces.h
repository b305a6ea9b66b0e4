/*
 * Blobs in PostgreSQL, in pieces of BLOB_PIECE_BYTES, through any connection. All of it blocks.
 *
 * Outside a transaction each call is one statement, so a server that freezes holds no lock. Storing
 * may be repeated, by any number of servers at once. What is left unfinished is absent to readers,
 * and the sweep removes it.
 */
#pragma once

#include "storage/blobs.h"

struct db;

/* Stores the part of the file that begins at `*offset`, which is 0 at first, and moves that on.
 * Returns 1 if more is to do, and 0 once the blob is whole. The caller vouches for the digest. */
int blob_pieces_store_part(struct db *db, const struct blob *blob, int fd, int64_t *offset,
                           struct error *err);
/* Stores all of FOLDER/DIGEST, unchecked. Returns its size, or -1. */
int64_t blob_pieces_copy_file(struct db *db, const char *folder, const char *digest,
                              struct error *err);
/* The same, if it matches its digest. Returns its `enum blob_state`, or -1. */
int blob_pieces_store_file(struct db *db, const char *folder, const char *digest,
                           struct error *err);

/* Appends the piece at `offset`, unchecked. Returns the size of the whole blob; or BLOB_ABSENT; or
 * -1. A piece that is missing appends nothing. */
#define BLOB_ABSENT (-2)
int64_t blob_pieces_read(struct db *db, const char *digest, int64_t offset, struct buf *out,
                         struct error *err);
/* Returns the same, and reads no piece. */
int64_t blob_pieces_size(struct db *db, const char *digest, struct error *err);
/* Reads all of it, and returns its `enum blob_state`; or -1. */
int blob_pieces_verify(struct db *db, const char *digest, struct error *err);
