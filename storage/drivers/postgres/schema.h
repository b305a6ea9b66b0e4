/* storage/schema.h for PostgreSQL, where the version is the one row of `reprise_schema`. */
#pragma once

#include "base/error.h"

struct db;

int pg_schema_version(void);
int pg_schema_inspect(struct db *db, struct error *err);
/* Servers that start together take turns. Joins the caller's transaction, if there is one. */
int pg_schema_migrate(struct db *db, struct error *err);
