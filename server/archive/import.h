/* Taking in another server's run, with its earlier turns. Nothing is stored until the whole file
 * has passed, and nothing of it is executed. All on the event loop. */
#pragma once

#include "server/journal/seal.h"
#include "storage/blobs.h"

struct importer;
struct store;

struct import_order {
    struct store *store;
    struct blobs *blobs;
    const struct seal_key *key;
    const char *author;  /* Copied. */
    struct buf *bytes;   /* The export, which is taken; or NULL, and then */
    const char *file;    /* the digest of the project's file that holds it. Copied. */
    const char *project; /* Copied. */
};

/* `is_new` is false if the same journals were here already. Besides export_reader.h's errors, there
 * are `run_exists`, `family_is_local`, `family_busy` and `not_found`. */
typedef void import_done(void *arg, const char *run, bool is_new, const struct error *err);

/* `done` runs once, after this has returned, and the importer is then freed. */
struct importer *import_start(const struct import_order *order, import_done *done, void *arg);
/* In place of `done`. A run whose commit has begun is stored all the same. */
void import_cancel(struct importer *importer);
