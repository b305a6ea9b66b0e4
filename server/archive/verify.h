/* Checking that what is stored of a run is what this server wrote. */
#pragma once

#include "server/journal/run_blobs.h"
#include "storage/blobs.h"
#include "storage/tables/journal.h"

struct store;
struct verifier;

/* `{0}` before use, and verification_free() whatever the outcome. */
struct verification {
    int64_t events;         /* How many, from the first, follow from one another. */
    char head[DIGEST_SIZE]; /* The hash of the last of those, or "". */
    bool sealed;            /* By this server's key; for a file, by any. */
    struct seal *seals;     /* Those that sign `head`. */
    size_t seal_count;
    int64_t first_bad_event; /* 0 if no one event is at fault. */
    struct error problem;    /* Its `code` is NULL if the run is valid. */
    struct run_blobs blobs;
};

void verification_free(struct verification *found);
/* As docs/export.md shows it. */
void verification_write(struct buf *out, const struct verification *found);

/* Checks the chain, the seal and the index, and lists the blobs without reading them. Call in a
 * store_read() job. `public_key` is this server's. A damaged run is a finding: this fails only with
 * `not_found`, or if the database does. */
int verify_journal(struct db *db, const char *run, const char *public_key,
                   struct verification *found, struct error *err);

/* `found` is NULL with an error, and borrowed until this returns. */
typedef void verify_done(void *arg, const struct verification *found, const struct error *err);

/* On the loop: verify_journal(), and then the blobs. `done` runs once, after this has returned, and
 * the verifier is then freed. */
struct verifier *verify_start(struct store *store, struct blobs *blobs, const char *project,
                              const char *run, const char *public_key, verify_done *done,
                              void *arg);
/* In place of `done`. */
void verify_cancel(struct verifier *verifier);
