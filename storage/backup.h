/* A consistent copy of a data directory, which a server may be using; and serving from one. */
#pragma once

#include "base/error.h"

#include <stdbool.h>
#include <stdint.h>

struct db;

struct backup_report {
    int64_t runs;
    int64_t unfinished; /* Of those runs. */
    int64_t blobs;
    int64_t missing; /* Blobs that the database names, and the data directory lacks. */
};

/* `target` must be absent or an empty directory. It appears whole and durable, or not at all.
 * Blocks. */
int backup_take(const char *directory, const char *target, struct backup_report *report,
                struct error *err);

/* The runs that came from a backup. They and their forks ask before they write. */
struct restored_runs {
    int64_t runs;
    int64_t unfinished; /* Of those. */
};

/* Before any run is taken up. Lists every run as restored, if the database is a backup that has not
 * been served yet, or if `is_copy`. */
int restored_mark(struct db *db, bool is_copy, struct error *err);
int restored_count(struct db *db, struct restored_runs *count, struct error *err);
int restored_clear(struct db *db, struct error *err);
