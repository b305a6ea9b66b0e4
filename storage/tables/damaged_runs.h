/* The runs whose journals could not be read when they were needed. */
#pragma once

#include "server/journal/record.h"

struct db;

/* Fails with `journal_damaged` if the index knows of writes or sub-agents that the record lacks, as
 * when its last events are gone, which no hash shows. */
int damaged_runs_check_end(struct db *db, const struct record *record, struct error *err);
/* Adds the run, ends its waits and its writes' flights, and fails it with `why` in the indexes
 * unless it has ended. `parent` becomes the run that awaits it, or "". Fails with `not_found`. */
int damaged_runs_add(struct db *db, const char *run, const struct error *why, int64_t now,
                     char parent[ID_SIZE], struct error *err);
/* Visits their sub-agents that have not ended. */
int damaged_runs_find_orphans(struct db *db,
                              void (*visit)(void *arg, const char *run, const char *parent),
                              void *arg, struct error *err);
