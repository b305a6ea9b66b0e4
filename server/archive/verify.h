/* Checking that what is stored of a run is what this server wrote. */
#pragma once

#include "server/journal/files/run_blobs.h"
#include "storage/blobs.h"
#include "storage/tables/journal.h"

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
/* Forgets an earlier turn's events and seals, and keeps its blobs and its problem. */
void verification_next_turn(struct verification *found);
/* As docs/reference/runs/export.md shows it. */
void verification_write(struct buf *out, const struct verification *found);

struct verify_terms {
    const char *public_key; /* This server's. */
    bool skips_indexes;     /* For a database that has not been migrated. */
};

/* Checks the chain, the seal and the index of the run and its earlier turns, and lists the blobs
 * without reading them. Call in a store_read() job. A damaged run is a finding: this fails only
 * with `not_found`, with `journal_too_new` if the chain and seal of such a run hold, or if the
 * database does. */
int verify_journal(struct db *db, const char *run, const struct verify_terms *terms,
                   struct verification *found, struct error *err);

struct verifier *verifier_new(struct blobs *blobs, const char *run, const char *public_key);
/* Does verify_journal(), and then reads a piece of a blob each time. Returns 1 until it has
 * appended the verification to `out`, and then 0; or -1. Fails with `not_found` if the run is
 * deleted meanwhile. */
int verifier_read(struct db *db, void *verifier, struct buf *out, struct error *err);
void verifier_free(void *verifier);
