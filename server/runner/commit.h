/* A record's new events and its rows in the indexes, taken on the loop and stored off it. */
#pragma once

#include "server/journal/record.h"
#include "server/journal/seal.h"
#include "storage/tables/journal.h"

struct commit;

/* Takes the events numbered above `after`; with 0, the run is new. Borrows their data, so the
 * record, or a later turn's, must outlive the commit. It may grow meanwhile. An ended run is sealed
 * with `key`. */
struct commit *commit_new(const struct record *record, int64_t after, const struct seal_key *key);
/* Call in a store_write() job. Only a new run needs its `project`. */
int commit_store(struct db *db, const char *project, const struct commit *commit,
                 struct error *err);
/* When the run is due, as these events leave it; or 0. */
int64_t commit_wake_at(const struct commit *commit);
void commit_free(struct commit *commit);
