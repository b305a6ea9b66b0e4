/* DIR/blobs/trash, where blobs wait that nothing names, though nothing is known to have let them
 * go. A file's time is when it came. Each path is that of a data directory. All of it blocks. */
#pragma once

#include "base/error.h"
#include "storage/directory/directory.h"

#define TRASH_FOLDER BLOBS_FOLDER "/trash"
#define TRASH_DAYS 7

/* The caller has blobs_lock() alone. */
int trash_put(const char *path, const char *digest, struct error *err);
/* Moves back every blob that the database names. Returns how many, or -1. */
int trash_recover(struct db *db, const char *path, struct error *err);
/* Removes those that have waited their time, and that it does not name. Returns how many, or -1. */
int trash_expire(struct db *db, const char *path, struct error *err);
