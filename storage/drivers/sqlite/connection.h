/* What only SQLite has. Each `db` here is from db_open() or db_open_untouched(). */
#pragma once

#include "storage/db.h"

/* Reads with no lock, and creates and changes no file. So nobody else may be writing. */
struct db *db_open_untouched(const char *path, bool with_log, struct error *err);
/* A copy of `from` in a file of `folder` that has no name, so not even a kill leaves it behind. It
 * has no journal. From then on, all SQLite's temporary files go there: call with no other thread.
 */
struct db *db_open_scratch_copy(struct db *from, const char *folder, struct error *err);
/* Copies the log into the database, as far as readers soon allow. `mode` is SQLite's. */
void db_checkpoint(struct db *db, int mode);
/* How many rows the connection has changed, including those that were rolled back. */
int64_t db_changes(struct db *db);
/* Reads every page, and fails with the first fault. If `thorough`, also compares the indexes. */
int db_check(struct db *db, bool thorough, struct error *err);
