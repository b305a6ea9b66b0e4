#include "storage/db.h"

#include "storage/drivers/driver.h"

void db_close(struct db *db)
{
    if (db)
        db->driver->close(db);
}

bool db_is_shared(const struct db *db)
{
    return db->driver->is_shared;
}

void db_set_deadline(struct db *db, int ms)
{
    if (db->driver->set_deadline)
        db->driver->set_deadline(db, ms);
}

struct stmt *db_query(struct db *db, struct error *err, const char *sql, const char *types, ...)
{
    va_list args;

    va_start(args, types);
    struct stmt *stmt = db->driver->query(db, err, false, sql, types, &args);
    va_end(args);
    return stmt;
}

struct stmt *db_scan(struct db *db, struct error *err, const char *sql, const char *types, ...)
{
    va_list args;

    va_start(args, types);
    struct stmt *stmt = db->driver->query(db, err, true, sql, types, &args);
    va_end(args);
    return stmt;
}

int db_step(struct db *db, struct stmt *stmt, struct error *err)
{
    return stmt ? db->driver->step(db, stmt, err) : -1;
}

int db_run(struct db *db, struct error *err, const char *sql, const char *types, ...)
{
    va_list args;

    va_start(args, types);
    int status = db->driver->run(db, err, sql, types, &args);
    va_end(args);
    return status;
}

int db_script(struct db *db, const char *sql, struct error *err)
{
    return db->driver->script(db, sql, err);
}

int db_read_range(struct db *db, const char *table, const char *column, int64_t rowid,
                  size_t offset, size_t len, struct buf *out, struct error *err)
{
    return db->driver->read_range(db, table, column, rowid, offset, len, out, err);
}

bool db_in_transaction(struct db *db)
{
    return db->driver->in_transaction(db);
}

int64_t db_int64(struct stmt *stmt, int column)
{
    return stmt->driver->int64(stmt, column);
}

int db_int(struct stmt *stmt, int column)
{
    return (int)db_int64(stmt, column);
}

double db_real(struct stmt *stmt, int column)
{
    return stmt->driver->real(stmt, column);
}

bool db_is_null(struct stmt *stmt, int column)
{
    return stmt->driver->is_null(stmt, column);
}

size_t db_size(struct stmt *stmt, int column)
{
    return stmt->driver->size(stmt, column);
}

const char *db_text(struct stmt *stmt, int column)
{
    const char *text = stmt->driver->text(stmt, column);

    return text ? text : "";
}

const void *db_bytes(struct stmt *stmt, int column)
{
    return db_text(stmt, column);
}

int db_json(struct stmt *stmt, int column, struct json *out, struct error *err)
{
    const char *text = db_text(stmt, column);

    if (json_parse_wrapped(text, db_size(stmt, column), out, err) < 0)
        return error_set(err, ERR_CONFLICT, "journal_damaged", "the stored record is damaged: %s",
                         err->message);
    return 0;
}

void db_release(struct stmt **stmt)
{
    if (*stmt)
        (*stmt)->driver->release(*stmt);
    *stmt = NULL;
}
