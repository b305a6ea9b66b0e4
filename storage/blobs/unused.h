/* Finding and removing the blobs of a shared store that nothing names.
 * server/archive/shared_sweep.h has the reasoning. Times are the database's, in Unix microseconds.
 */
#pragma once

#include "base/crypto.h"
#include "base/error.h"
#include "base/json/json.h"

#include <stdint.h>

struct db;

/* As in the table blob_horizons. */
struct blob_horizon {
    int64_t made_before, stored_before;
};

struct blob_outlook {
    int64_t now;
    int64_t last_doomed;         /* Or 0. */
    bool awaits_horizon;         /* This server's is old, or a doomed blob waits for it. */
    struct blob_horizon slowest; /* Of the servers that can commit; 0 until each has given one. */
};

int unused_outlook(struct db *db, struct blob_outlook *outlook, struct error *err);
/* For a store_write() job, so that it follows this server's earlier commits. `corpus_digests` is an
 * array of the blobs to keep while this server lives; or absent, once it has been given. */
int unused_set_horizon(struct db *db, const struct blob_horizon *horizon,
                       struct json corpus_digests, struct error *err);

/* These take a connection outside a transaction, deal with a batch of the blobs after `cursor`, and
 * move it on. They return 0 if none was left to look at. Servers may call them at once. */

/* Forgets the uploads that have expired, and dooms the old blobs that nothing names. */
int unused_doom(struct db *db, const struct blob_horizon *slowest, char cursor[DIGEST_SIZE],
                struct error *err);
/* Removes those that were doomed before the horizon, and that are still unnamed. Strays wait for
 * TRASH_DAYS. */
int unused_remove(struct db *db, const struct blob_horizon *slowest, char cursor[DIGEST_SIZE],
                  struct error *err);
