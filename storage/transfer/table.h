/* Copying the tables of a data directory to PostgreSQL. They are read from SQLite's catalog, so
 * none can be left out. Memory is bounded by a batch, or by the largest row. All of it blocks. */
#pragma once

#include "base/error.h"

#include <stddef.h>
#include <stdint.h>

struct db;

struct table_transfer {
    struct db *source, *target;
    /* After each batch, with how many rows it had; also for those that an earlier try copied. */
    void (*advance)(void *arg, int64_t rows);
    void *arg;
};

/* Returns how many rows there are to copy; or -1. */
int64_t tables_count(const struct table_transfer *transfer, struct error *err);
/* After target_begin(). Goes on where an earlier try stopped. */
int tables_copy(const struct table_transfer *transfer, struct error *err);
/* Reads both sides again, and fails with `data_damaged` if a table's count or digest differs.
 * Returns how many damaged texts are kept in `transfer_damage`; or -1. */
int64_t tables_verify(const struct table_transfer *transfer, struct error *err);
