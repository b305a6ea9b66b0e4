/*
 * The space that the database's files take. For store.c alone, on the thread of its one writing
 * connection. A page gets its room in the main file before it is committed to the log, so a full
 * disk never keeps the log from being emptied and used again.
 */
#pragma once

#include "base/error.h"

#include <stdbool.h>
#include <stdint.h>

struct db;
struct db_file;
struct reserve;

/* Before anything is written to a new database. Keeps the reserve in step with the file's size. */
struct db_file *db_file_open(struct db *db, const char *path, struct reserve *reserve,
                             struct error *err);
/* After every connection, since closing a descriptor drops all of a process's locks on the file.
 * Accepts NULL. */
void db_file_close(struct db_file *file);

/* `tight` says that the reserve has been lent. */
int db_file_begin(struct db_file *file, bool tight, struct error *err);
int db_file_commit(struct db_file *file, struct error *err);
/* After a failure of either, or of anything between. */
void db_file_roll_back(struct db_file *file, const struct error *why);

/* Gives some free pages back to the disk. Returns 1 if there are more, 0 if not, or -1. */
int db_file_shrink(struct db_file *file, bool tight, struct error *err);
/* Rewrites a database of version 1's layout, which cannot shrink. Failure is only logged. */
void db_file_make_shrinkable(struct db_file *file);
