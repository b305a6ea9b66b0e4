#include "storage/drivers/sqlite/connection.h"

#include "base/map.h"
#include "base/mem.h"
#include "base/text.h"
#include "storage/drivers/dialect.h"
#include "storage/drivers/driver.h"
#include "storage/space/disk.h"

#include <assert.h>
#include <errno.h>
#include <libgen.h>
#include <sqlite3.h>
#include <string.h>
#include <unistd.h>

#define BUSY_MS 5000
#define CHECKPOINT_BUSY_MS 100

struct statement {
    struct stmt stmt;
    sqlite3_stmt *handle;
};

struct connection {
    struct db db;
    char *directory;
    sqlite3 *handle;
    struct map statements; /* By their SQL. */
};

static const struct db_driver driver;

static sqlite3 *handle_of(struct db *db)
{
    assert(db->driver == &driver);
    return ((struct connection *)db)->handle;
}

static sqlite3_stmt *prepared(struct stmt *stmt)
{
    return ((struct statement *)stmt)->handle;
}

static int fail(struct db *db, struct error *err)
{
    int code = sqlite3_errcode(handle_of(db));
    int cause =
        code == SQLITE_IOERR || code == SQLITE_CANTOPEN ? sqlite3_system_errno(handle_of(db)) : 0;

    /* SQLite does not always keep the errno of a failed write. */
    if (code == SQLITE_IOERR && !cause)
        cause = errno;
    if (code == SQLITE_FULL || cause == ENOSPC || cause == EDQUOT || cause == EFBIG)
        return disk_full(((struct connection *)db)->directory, err);
    return error_set(err, ERR_INTERNAL, "storage_error", "the database failed: %s%s%s",
                     sqlite3_errmsg(handle_of(db)), cause ? ": " : "",
                     cause ? strerror(cause) : "");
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
    struct connection *connection = xnew(struct connection, {&driver}, xstrdup(dirname(copy)));
    struct db *db = &connection->db;

    if (sqlite3_open_v2(name, &connection->handle, flags | SQLITE_OPEN_NOMUTEX, NULL) !=
        SQLITE_OK) {
        fail(db, err);
        error_set(err, err->kind, err->code, "%s: %s", path, err->message);
        db_close(db);
        return NULL;
    }
    sqlite3_create_function(handle_of(db), "searchable", 1,
                            SQLITE_UTF8 | SQLITE_DETERMINISTIC | SQLITE_INNOCUOUS, NULL, searchable,
                            NULL, NULL);
    sqlite3_busy_timeout(handle_of(db), BUSY_MS);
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
    sqlite3_db_config(handle_of(db), SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 1, NULL);
    /* The log's index is then kept in memory. */
    if (db_script(db, "PRAGMA locking_mode = EXCLUSIVE", err) == 0)
        return db;
    db_close(db);
    return NULL;
}

static int copy_pages(struct db *from, struct db *to, struct error *err)
{
    sqlite3_backup *backup = sqlite3_backup_init(handle_of(to), "main", handle_of(from), "main");

    if (backup)
        sqlite3_backup_step(backup, -1);
    return backup && sqlite3_backup_finish(backup) == SQLITE_OK ? 0 : fail(to, err);
}

struct db *db_open_scratch_copy(struct db *from, const char *folder, struct error *err)
{
    scoped_free char *place = xprintf("%s/.", folder);

    /* SQLite would choose another folder, and not say so. */
    if (access(place, W_OK | X_OK) < 0) {
        error_errno(err, "cannot make a file in %s", folder);
        return NULL;
    }
    sqlite3_free(sqlite3_temp_directory);
    sqlite3_temp_directory = sqlite3_mprintf("%s", folder);
    struct db *db = open_as(place, "", SQLITE_OPEN_READWRITE | SQLITE_OPEN_CREATE, err);
    if (db && db_script(db, "PRAGMA journal_mode = OFF", err) == 0 &&
        copy_pages(from, db, err) == 0)
        return db;
    db_close(db);
    return NULL;
}

static void finalize(void *arg, const char *sql, void *stmt)
{
    sqlite3_finalize(prepared(stmt));
}

static void close_connection(struct db *db)
{
    struct connection *connection = (struct connection *)db;

    map_each(&connection->statements, finalize, NULL);
    map_free_with_values(&connection->statements);
    sqlite3_close(connection->handle);
    free(connection->directory);
    free(connection);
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

static struct stmt *query(struct db *db, struct error *err, bool scans, const char *sql,
                          const char *types, va_list *args)
{
    struct map *statements = &((struct connection *)db)->statements;
    struct statement *statement = map_get(statements, sql);

    if (!statement) {
        scoped_free char *text = dialect_sqlite(sql);
        sqlite3_stmt *handle;
        if (sqlite3_prepare_v3(handle_of(db), text, -1, SQLITE_PREPARE_PERSISTENT, &handle, NULL)) {
            fail(db, err);
            return NULL;
        }
        statement = xnew(struct statement, {&driver}, handle);
        map_put(statements, sql, statement);
    }
    for (int i = 0; types[i]; i++) {
        if (bind(statement->handle, i + 1, types[i], args) != SQLITE_OK) {
            fail(db, err);
            return NULL;
        }
    }
    return &statement->stmt;
}

static int step(struct db *db, struct stmt *stmt, struct error *err)
{
    errno = 0;
    int code = sqlite3_step(prepared(stmt));
    if (code != SQLITE_ROW && code != SQLITE_DONE)
        return fail(db, err);
    return code == SQLITE_ROW;
}

static int run(struct db *db, struct error *err, const char *sql, const char *types, va_list *args)
{
    scoped_stmt struct stmt *stmt = query(db, err, false, sql, types, args);
    int more;

    while ((more = db_step(db, stmt, err)) > 0)
        continue;
    return more;
}

static int script(struct db *db, const char *sql, struct error *err)
{
    return sqlite3_exec(handle_of(db), sql, NULL, NULL, NULL) == SQLITE_OK ? 0 : fail(db, err);
}

static int read_range(struct db *db, const char *table, const char *column, int64_t rowid,
                      size_t offset, size_t len, struct buf *out, struct error *err)
{
    sqlite3_blob *blob = NULL;

    if (sqlite3_blob_open(handle_of(db), "main", table, column, rowid, 0, &blob) != SQLITE_OK)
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
    sqlite3_busy_timeout(handle_of(db), CHECKPOINT_BUSY_MS);
    sqlite3_wal_checkpoint_v2(handle_of(db), NULL, mode, NULL, NULL);
    sqlite3_busy_timeout(handle_of(db), BUSY_MS);
}

static bool in_transaction(struct db *db)
{
    return !sqlite3_get_autocommit(handle_of(db));
}

int64_t db_changes(struct db *db)
{
    return sqlite3_total_changes64(handle_of(db));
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

static int64_t column_int64(struct stmt *stmt, int column)
{
    return sqlite3_column_int64(prepared(stmt), column);
}

static double column_real(struct stmt *stmt, int column)
{
    return sqlite3_column_double(prepared(stmt), column);
}

static bool column_is_null(struct stmt *stmt, int column)
{
    return sqlite3_column_type(prepared(stmt), column) == SQLITE_NULL;
}

static size_t column_size(struct stmt *stmt, int column)
{
    return (size_t)sqlite3_column_bytes(prepared(stmt), column);
}

static const char *column_text(struct stmt *stmt, int column)
{
    return (const char *)sqlite3_column_text(prepared(stmt), column);
}

static void release(struct stmt *stmt)
{
    sqlite3_reset(prepared(stmt));
    sqlite3_clear_bindings(prepared(stmt));
}

static const struct db_driver driver = {
    .close = close_connection,
    .query = query,
    .step = step,
    .run = run,
    .script = script,
    .read_range = read_range,
    .in_transaction = in_transaction,
    .int64 = column_int64,
    .real = column_real,
    .is_null = column_is_null,
    .size = column_size,
    .text = column_text,
    .release = release,
};
