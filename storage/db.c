#include "storage/db.h"

#include "base/map.h"
#include "base/mem.h"
#include "base/text.h"
#include "storage/space/disk.h"

#include <errno.h>
#include <libgen.h>
#include <sqlite3.h>
#include <stdarg.h>
#include <string.h>

#define BUSY_MS 5000
#define CHECKPOINT_BUSY_MS 100

struct db {
    char *directory;
    sqlite3 *handle;
    struct map statements; /* By their SQL. */
    sqlite3_stmt **prepared;
    size_t prepared_count;
};

static int fail(struct db *db, struct error *err)
{
    int code = sqlite3_errcode(db->handle);
    int cause =
        code == SQLITE_IOERR || code == SQLITE_CANTOPEN ? sqlite3_system_errno(db->handle) : 0;

    /* SQLite does not always keep the errno of a failed write. */
    if (code == SQLITE_IOERR && !cause)
        cause = errno;
    if (code == SQLITE_FULL || cause == ENOSPC || cause == EDQUOT || cause == EFBIG)
        return disk_full(db->directory, err);
    return error_set(err, ERR_INTERNAL, "storage_error", "the database failed: %s%s%s",
                     sqlite3_errmsg(db->handle), cause ? ": " : "", cause ? strerror(cause) : "");
}

static void searchable(sqlite3_context *context, int count, sqlite3_value **values)
{
    const char *text = (const char *)sqlite3_value_text(values[0]);
    scoped_buf struct buf out = {0};

    if (!text)
        return;
    text_add_searchable(&out, text, (size_t)sqlite3_value_bytes(values[0]));
    size_t len = out.len;
    sqlite3_result_text64(context, buf_take(&out), len, free, SQLITE_UTF8);
}

static struct db *open_as(const char *path, const char *name, int flags, struct error *err)
{
    scoped_free char *copy = xstrdup(path);
    struct db *db = xnew(struct db, .directory = xstrdup(dirname(copy)));

    if (sqlite3_open_v2(name, &db->handle, flags | SQLITE_OPEN_NOMUTEX, NULL) != SQLITE_OK) {
        fail(db, err);
        error_set(err, err->kind, err->code, "%s: %s", path, err->message);
        db_close(db);
        return NULL;
    }
    sqlite3_create_function(db->handle, "searchable", 1,
                            SQLITE_UTF8 | SQLITE_DETERMINISTIC | SQLITE_INNOCUOUS, NULL, searchable,
                            NULL, NULL);
    sqlite3_busy_timeout(db->handle, BUSY_MS);
    return db;
}

struct db *db_open(const char *path, bool writable, struct error *err)
{
    return open_as(path, path,
                   writable ? SQLITE_OPEN_READWRITE | SQLITE_OPEN_CREATE : SQLITE_OPEN_READONLY,
                   err);
}

struct db *db_open_untouched(const char *path, bool with_log, struct error *err)
{
    scoped_buf struct buf uri = {0};

    buf_puts(&uri, "file:");
    for (const char *at = path; *at; at++)
        buf_printf(&uri, "%%%02x", (unsigned char)*at);
    buf_puts(&uri, with_log ? "?vfs=unix-none" : "?immutable=1");
    struct db *db = open_as(path, uri.data, SQLITE_OPEN_READONLY | SQLITE_OPEN_URI, err);
    if (!db)
        return NULL;
    sqlite3_db_config(db->handle, SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 1, NULL);
    /* The log's index is then kept in memory. */
    if (db_script(db, "PRAGMA locking_mode = EXCLUSIVE", err) == 0)
        return db;
    db_close(db);
    return NULL;
}

void db_close(struct db *db)
{
    if (!db)
        return;
    for (size_t i = 0; i < db->prepared_count; i++)
        sqlite3_finalize(db->prepared[i]);
    free(db->prepared);
    map_free(&db->statements);
    sqlite3_close(db->handle);
    free(db->directory);
    free(db);
}

static int bind(sqlite3_stmt *stmt, int index, char type, va_list *args)
{
    if (type == 'i')
        return sqlite3_bind_int64(stmt, index, va_arg(*args, int64_t));
    if (type == 's')
        return sqlite3_bind_text(stmt, index, va_arg(*args, const char *), -1, SQLITE_STATIC);
    if (type == 'b') {
        const void *bytes = va_arg(*args, const void *);
        return sqlite3_bind_blob64(stmt, index, bytes ? bytes : "", va_arg(*args, size_t),
                                   SQLITE_STATIC);
    }
    struct json value = va_arg(*args, struct json);
    return sqlite3_bind_text64(stmt, index, value.text, value.len, SQLITE_STATIC, SQLITE_UTF8);
}

static char *in_dialect(const char *sql)
{
    struct buf out = {0};

    for (bool skipping = false; *sql; sql++) {
        if (*sql <= 3 && *sql > 0)
            skipping = *sql == 2;
        else if (!skipping)
            buf_add(&out, sql, 1);
    }
    return buf_take(&out);
}

static sqlite3_stmt *query(struct db *db, struct error *err, const char *sql, const char *types,
                           va_list *args)
{
    sqlite3_stmt *stmt = map_get(&db->statements, sql);

    if (!stmt) {
        scoped_free char *text = in_dialect(sql);
        if (sqlite3_prepare_v3(db->handle, text, -1, SQLITE_PREPARE_PERSISTENT, &stmt, NULL)) {
            fail(db, err);
            return NULL;
        }
        map_put(&db->statements, sql, stmt);
        *array_push(db->prepared, db->prepared_count) = stmt;
    }
    for (int i = 0; types[i]; i++) {
        if (bind(stmt, i + 1, types[i], args) != SQLITE_OK) {
            fail(db, err);
            return NULL;
        }
    }
    return stmt;
}

struct stmt *db_query(struct db *db, struct error *err, const char *sql, const char *types, ...)
{
    va_list args;

    va_start(args, types);
    sqlite3_stmt *stmt = query(db, err, sql, types, &args);
    va_end(args);
    return (struct stmt *)stmt;
}

struct stmt *db_scan(struct db *db, struct error *err, const char *sql, const char *types, ...)
{
    va_list args;

    va_start(args, types);
    sqlite3_stmt *stmt = query(db, err, sql, types, &args);
    va_end(args);
    return (struct stmt *)stmt;
}

int db_step(struct db *db, struct stmt *stmt, struct error *err)
{
    if (!stmt)
        return -1;
    errno = 0;
    int code = sqlite3_step((sqlite3_stmt *)stmt);
    if (code != SQLITE_ROW && code != SQLITE_DONE)
        return fail(db, err);
    return code == SQLITE_ROW;
}

int db_run(struct db *db, struct error *err, const char *sql, const char *types, ...)
{
    va_list args;
    int more;

    va_start(args, types);
    scoped_stmt struct stmt *stmt = (struct stmt *)query(db, err, sql, types, &args);
    va_end(args);
    while ((more = db_step(db, stmt, err)) > 0)
        continue;
    return more;
}

int db_script(struct db *db, const char *sql, struct error *err)
{
    return sqlite3_exec(db->handle, sql, NULL, NULL, NULL) == SQLITE_OK ? 0 : fail(db, err);
}

int db_read_range(struct db *db, const char *table, const char *column, int64_t rowid,
                  size_t offset, size_t len, struct buf *out, struct error *err)
{
    sqlite3_blob *blob = NULL;

    if (sqlite3_blob_open(db->handle, "main", table, column, rowid, 0, &blob) != SQLITE_OK)
        return fail(db, err);
    int status = offset + len <= (size_t)sqlite3_blob_bytes(blob);
    char *to = buf_reserve(out, status ? len : 0);
    if (status && sqlite3_blob_read(blob, to, (int)len, (int)offset) != SQLITE_OK)
        status = fail(db, err);
    buf_end_at(out, status > 0 ? to + len : to);
    sqlite3_blob_close(blob);
    return status;
}

void db_checkpoint(struct db *db, int mode)
{
    sqlite3_busy_timeout(db->handle, CHECKPOINT_BUSY_MS);
    sqlite3_wal_checkpoint_v2(db->handle, NULL, mode, NULL, NULL);
    sqlite3_busy_timeout(db->handle, BUSY_MS);
}

bool db_in_transaction(struct db *db)
{
    return !sqlite3_get_autocommit(db->handle);
}

int64_t db_changes(struct db *db)
{
    return sqlite3_total_changes64(db->handle);
}

int db_check(struct db *db, bool thorough, struct error *err)
{
    scoped_stmt struct stmt *stmt =
        db_query(db, err, thorough ? "PRAGMA integrity_check(1)" : "PRAGMA quick_check(1)", "");

    if (db_step(db, stmt, err) < 0)
        return -1;
    const char *verdict = db_text(stmt, 0), *last_line = strrchr(verdict, '\n');
    if (strcmp(verdict, "ok") == 0)
        return 0;
    return error_set(err, ERR_INTERNAL, "storage_error", "the database is damaged: %s",
                     last_line ? last_line + 1 : verdict);
}

const char *db_text(struct stmt *stmt, int column)
{
    const char *text = (const char *)sqlite3_column_text((sqlite3_stmt *)stmt, column);

    return text ? text : "";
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
    if (*stmt) {
        sqlite3_reset((sqlite3_stmt *)*stmt);
        sqlite3_clear_bindings((sqlite3_stmt *)*stmt);
    }
}

int64_t db_int64(struct stmt *stmt, int column)
{
    return sqlite3_column_int64((sqlite3_stmt *)stmt, column);
}

int db_int(struct stmt *stmt, int column)
{
    return sqlite3_column_int((sqlite3_stmt *)stmt, column);
}

double db_real(struct stmt *stmt, int column)
{
    return sqlite3_column_double((sqlite3_stmt *)stmt, column);
}

bool db_is_null(struct stmt *stmt, int column)
{
    return sqlite3_column_type((sqlite3_stmt *)stmt, column) == SQLITE_NULL;
}

size_t db_size(struct stmt *stmt, int column)
{
    return (size_t)sqlite3_column_bytes((sqlite3_stmt *)stmt, column);
}

const void *db_bytes(struct stmt *stmt, int column)
{
    return db_text(stmt, column);
}

struct db *db_connect(const char *url, struct error *err)
{
    error_set(err, ERR_INTERNAL, "storage_error", "there is no driver for PostgreSQL");
    return NULL;
}

bool db_is_shared(const struct db *db)
{
    return false;
}

void db_set_deadline(struct db *db, int ms)
{
}
