/* A whole database at one moment, of any version that this one can migrate. All of it blocks. */
#pragma once

#include "storage/directory/directory.h"

#include <stdint.h>

/* Between these, the directory's database shows one moment. */
int snapshot_begin(const struct directory *directory, struct error *err);
void snapshot_end(const struct directory *directory);
/* Writes one moment of the database, compact, into the directory `to`. */
int snapshot_copy(const struct directory *directory, const char *to, struct error *err);
/* Marks that copy as a backup, with the fingerprint of its damage, erases runs' credentials from
 * it, and makes it durable. */
int snapshot_finish_copy(const char *to, const char *fingerprint, struct error *err);

/* Checks every page, and every index against its table. Fails with the first fault. PostgreSQL's
 * are left to its own tools. */
int snapshot_check(struct db *db, struct error *err);
/* Returns whether the indexes of the journal are there and of this version; or -1. */
int snapshot_is_indexed(struct db *db, struct error *err);

/* What loses by a blob's absence, from the least to the most. */
enum blob_need {
    NEEDED_BY_NOBODY, /* A checkpoint's part, or an upload that may have expired. */
    NEEDED_BY_UPLOAD,
    NEEDED_BY_RUN,
};

typedef int snapshot_blob_visitor(void *arg, const char *digest, enum blob_need need,
                                  struct error *err);
typedef int snapshot_run_visitor(void *arg, const char *run, bool has_ended, struct error *err);

/* Each visits in order, once, and stops when the visitor returns -1. */
int snapshot_each_blob(struct db *db, snapshot_blob_visitor *visit, void *arg, struct error *err);
int snapshot_each_run(struct db *db, snapshot_run_visitor *visit, void *arg, struct error *err);
