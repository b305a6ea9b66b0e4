/* The key that this server seals journals with. It is kept out of the database, so that someone who
 * can change the database alone cannot sign what they changed. */
#pragma once

#include "server/journal/seal.h"
#include "storage/directory/directory.h"

#include <stdint.h>

struct seal_key *signing_key_open(const char *directory, struct error *err);
/* The public key that the directory's runs should be sealed by, or "" if it has had none yet. */
int signing_key_expected(const struct directory *directory, char public_key[DIGEST_SIZE],
                         struct error *err);
/* Fails with `data_damaged` unless the file holds that key. */
int signing_key_check(const struct directory *directory, struct error *err);
/* After that check. If the database records no key, records the file's, which it makes if need be.
 * Returns whether it did; or -1. */
int signing_key_adopt(struct db *db, const char *directory, struct error *err);

struct resealing {
    char former[DIGEST_SIZE], current[DIGEST_SIZE]; /* Public keys. */
    int64_t sealed;
    int64_t skipped; /* Runs whose seal by the former key does not sign their last event. */
};

/* In a transaction: appends a new key to `pem`, seals with it the runs that `done->former` sealed,
 * and records it. */
int signing_key_reseal(struct db *db, struct buf *pem, struct resealing *done, struct error *err);
/* Makes a new key, and adds its seal to each run that the former one sealed. That one is trusted no
 * more, and need not be at hand. The directory is open alone. After a crash, do it again. */
int signing_key_replace(struct directory *directory, struct resealing *done, struct error *err);
