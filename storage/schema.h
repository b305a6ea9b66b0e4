/* The database's version, and the steps between versions. SQLite's is `PRAGMA user_version`.
 * PostgreSQL's is counted apart. */
#pragma once

#include "base/error.h"

struct db;

/* The version that this Reprise writes to SQLite. */
int schema_version(void);
/* Only reads. Returns the database's version, which is 0 for a new one. Fails with `data_too_new`,
 * or `data_foreign` for another program's database. */
int schema_inspect(struct db *db, struct error *err);
/* Brings the database to this version, in one transaction. */
int schema_migrate(struct db *db, struct error *err);
