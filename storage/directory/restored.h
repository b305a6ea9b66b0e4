/* The runs that came from a backup. They and their forks ask before they write. */
#pragma once

#include "base/crypto.h"
#include "base/error.h"

#include <stdbool.h>
#include <stdint.h>

struct db;

struct restored_runs {
    int64_t runs;
    int64_t unfinished; /* Of those. */
};

/* Before any run is taken up. Lists every run as restored, if the database is a backup that has not
 * been served yet, or if `is_copy`. On a shared store only the first server to say that does. */
int restored_mark(struct db *db, bool is_copy, struct error *err);
int restored_count(struct db *db, struct restored_runs *count, struct error *err);
int restored_has(struct db *db, const char *run, bool *marked, struct error *err);
int restored_clear(struct db *db, struct error *err);
/* Gives "" while any run is marked, and otherwise a digest that differs after each restore. */
int restored_last_cleared(struct db *db, char digest[DIGEST_SIZE], struct error *err);
