/* Statements that give rows: the functions of `struct db_driver` for them. */
#pragma once

#include "storage/drivers/driver.h"

/* Types, as pg_type numbers them. */
enum {
    PG_BOOL = 16,
    PG_BYTEA = 17,
    PG_INT8 = 20,
    PG_TEXT = 25,
    PG_FLOAT4 = 700,
    PG_FLOAT8 = 701,
};

struct stmt *pg_query(struct db *db, struct error *err, bool scans, const char *sql,
                      const char *types, va_list *args);
int pg_step(struct db *db, struct stmt *stmt, struct error *err);
int64_t pg_column_int64(struct stmt *stmt, int column);
double pg_column_real(struct stmt *stmt, int column);
bool pg_column_is_null(struct stmt *stmt, int column);
size_t pg_column_size(struct stmt *stmt, int column);
const char *pg_column_text(struct stmt *stmt, int column);
void pg_release(struct stmt *stmt);
