/* The strings, numbers and booleans at the top of a run's metadata, by which runs are listed. */
#pragma once

#include "base/error.h"
#include "base/json/json.h"

struct db;

int labels_add(struct db *db, const char *project, int64_t at, const char *run,
               struct json metadata, struct error *err);

/* Writes the object `metadata` as labels are stored, which is safe for json_each().
 * Writes nothing if it is empty. */
void labels_put_wanted(struct buf *out, struct json metadata);

/* SQL: the run of the project ?1 has each label of `wanted`, which has json_each()'s columns. */
#define HAS_LABELS(wanted, at, run)                                                          \
    "NOT EXISTS (SELECT 1 FROM " wanted " AS wanted WHERE (SELECT 1 FROM run_labels AS has " \
    "WHERE has.project = ?1 AND " SAME_NAME " AND " SAME_VALUE " AND has.at = " at           \
    " AND has.run = " run ") IS NULL)"
#define SAME_NAME SHORT("has.name") " = " SHORT("wanted.key")
#define SAME_VALUE SHORT("has.value") " = " SHORT("wanted.value")
