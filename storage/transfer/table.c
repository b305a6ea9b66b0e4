#include "storage/transfer/table.h"

#include "base/crypto.h"
#include "base/json/write.h"
#include "base/mem.h"
#include "storage/db.h"
#include "storage/index/stems.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <unistr.h>

#define BATCH_BYTES (2 * MIB)
#define DIGEST_BATCH_ROWS 1024
#define REPLACEMENT "\uFFFD"
#define ROW_START_BYTES 200

enum column_type {
    COLUMN_INTEGER,
    COLUMN_REAL,
    COLUMN_TEXT,
    COLUMN_WORDS, /* Of a full-text index: text in SQLite, and stems in PostgreSQL. */
};

struct table {
    const struct table_transfer *transfer;
    const char *name;
    enum column_type *types;
    int count;
    int owner;              /* The column that names a row's run, or else its family; or -1. */
    struct buf columns;     /* As both databases take them. */
    struct buf definitions; /* Of a batch's members, which are named by their numbers. */
};

/* The same for the same rows, in any order. */
struct table_digest {
    int64_t rows;
    uint64_t sums[2];
};

typedef int64_t table_visitor(const struct table *table, struct error *err);

static void add_column(struct table *table, const char *name, enum column_type type)
{
    static const char *const names[] = {"bigint", "float8", "text", "text"};
    const char *comma = table->count ? ", " : "";

    if (strcmp(name, "run") == 0 || (strcmp(name, "family") == 0 && table->owner < 0))
        table->owner = table->count;
    buf_printf(&table->columns, "%s\"%s\"", comma, name);
    buf_printf(&table->definitions, "%s\"%d\" %s", comma, table->count, names[type]);
    *array_push(table->types, table->count) = type;
}

/* PostgreSQL has a column `rowid` wherever SQLite's matters. */
static int add_rowid(struct table *table, struct error *err)
{
    struct db *db = table->transfer->target;
    scoped_stmt struct stmt *stmt =
        db_query(db, err,
                 "SELECT 1 FROM pg_attribute WHERE attrelid = quote_ident(?)::regclass AND "
                 "attname = 'rowid'",
                 "s", table->name);
    int found = db_step(db, stmt, err);

    if (found > 0)
        add_column(table, "rowid", COLUMN_INTEGER);
    return found;
}

static int describe(struct table *table, bool is_search, struct error *err)
{
    struct db *db = table->transfer->source;
    scoped_stmt struct stmt *stmt =
        db_query(db, err, "SELECT name, type FROM pragma_table_info(?)", "s", table->name);
    int more;

    while ((more = db_step(db, stmt, err)) > 0) {
        const char *name = db_text(stmt, 0), *type = db_text(stmt, 1);
        if (is_search || strcmp(type, "TEXT") == 0)
            add_column(table, name, is_search ? COLUMN_WORDS : COLUMN_TEXT);
        else if (strcmp(type, "INTEGER") == 0 || strcmp(type, "REAL") == 0)
            add_column(table, name, *type == 'I' ? COLUMN_INTEGER : COLUMN_REAL);
        else
            return error_set(err, ERR_CONFLICT, "data_foreign",
                             "the column %s has a type that Reprise does not use", name);
    }
    return more < 0 ? -1 : add_rowid(table, err);
}

/* Returns the sum of what `visit` does; or -1. target_begin() has copied `meta`. */
static int64_t each_table(const struct table_transfer *transfer, table_visitor *visit,
                          struct error *err)
{
    scoped_stmt struct stmt *stmt = db_query(
        transfer->source, err,
        "SELECT name, type = 'virtual' FROM pragma_table_list WHERE schema = 'main' AND "
        "type IN ('table', 'virtual') AND name != 'meta' AND name NOT GLOB 'sqlite_*' ORDER BY 1",
        "");
    int64_t sum = 0;
    int more;

    while ((more = db_step(transfer->source, stmt, err)) > 0) {
        struct table table = {transfer, db_text(stmt, 0), .owner = -1};
        int64_t result = describe(&table, db_int(stmt, 1), err) < 0 ? -1 : visit(&table, err);
        free(table.types);
        buf_free(&table.columns);
        buf_free(&table.definitions);
        if (result < 0)
            return error_set(err, err->kind, err->code, "the table %s: %s", table.name,
                             err->message);
        sum += result;
    }
    return more < 0 ? -1 : sum;
}

/* Takes the statement. */
static int64_t read_number(struct db *db, struct stmt *query, struct error *err)
{
    scoped_stmt struct stmt *stmt = query;
    int found = db_step(db, stmt, err);

    return found > 0 ? db_int64(stmt, 0) : found;
}

static int64_t count_rows(const struct table *table, struct error *err)
{
    struct db *db = table->transfer->source;
    scoped_free char *sql = xprintf("SELECT count(*) FROM \"%s\"", table->name);

    return read_number(db, db_query(db, err, sql, ""), err);
}

int64_t tables_count(const struct table_transfer *transfer, struct error *err)
{
    return each_table(transfer, count_rows, err);
}

/* In the order in which they are stored, which is the same at each try. */
static struct stmt *scan_source(const struct table *table, int64_t skipped, struct error *err)
{
    scoped_free char *sql = xprintf("SELECT %s FROM \"%s\" NOT INDEXED LIMIT -1 OFFSET ?",
                                    table->columns.data, table->name);

    return db_scan(table->transfer->source, err, sql, "i", skipped);
}

/* Appends what PostgreSQL can hold of the text, and returns whether that is all of it. */
static bool add_text(struct buf *out, const char *text, size_t len)
{
    for (bool is_whole = true;; is_whole = false) {
        size_t good = strnlen(text, len);
        const char *bad = (const char *)u8_check((const uint8_t *)text, good);
        good = bad ? (size_t)(bad - text) : good;
        buf_add(out, text, good);
        if (good == len)
            return is_whole;
        buf_puts(out, REPLACEMENT);
        text += good + 1;
        len -= good + 1;
    }
}

enum value_state {
    VALUE_NULL,
    VALUE_WHOLE,
    VALUE_DAMAGED,
};

/* Makes `out` the value as PostgreSQL is to hold it. Returns its `enum value_state`; or -1. */
static int read_value(struct stmt *stmt, int column, enum column_type type, struct buf *out,
                      struct error *err)
{
    buf_truncate(out, 0);
    if (db_is_null(stmt, column))
        return type == COLUMN_WORDS ? VALUE_WHOLE : VALUE_NULL;
    if (type == COLUMN_INTEGER) {
        buf_printf(out, "%" PRId64, db_int64(stmt, column));
    } else if (type == COLUMN_REAL) {
        buf_printf(out, "%.17g", db_real(stmt, column));
    } else {
        const char *text = db_text(stmt, column);
        if (type == COLUMN_TEXT)
            return add_text(out, text, db_size(stmt, column)) ? VALUE_WHOLE : VALUE_DAMAGED;
        buf_putc(out, ' ');
        if (stems_add(out, text, db_size(stmt, column), ' ', err) < 0)
            return -1;
    }
    return VALUE_WHOLE;
}

static int keep_damaged(const struct table *table, struct stmt *stmt, int column, struct error *err)
{
    scoped_buf struct buf start = {0}, owner = {0};

    if (table->owner >= 0)
        add_text(&owner, db_text(stmt, table->owner), db_size(stmt, table->owner));
    for (int i = 0; i < 2 && i < table->count; i++) {
        const char *text = db_text(stmt, i);
        buf_puts(&start, i ? " " : "");
        add_text(&start, text, strnlen(text, ROW_START_BYTES));
    }
    return db_run(table->transfer->target, err,
                  "INSERT INTO transfer_damage "
                  "VALUES (?, btrim(split_part(?, ', ', ?::int), '\"'), ?, ?, nullif(?, ''))",
                  "ssisbs", table->name, table->columns.data, (int64_t)column + 1, buf_str(&start),
                  db_text(stmt, column), db_size(stmt, column), buf_str(&owner));
}

/* Each value is a JSON string, so a text that is itself JSON keeps every byte. */
static int add_row(const struct table *table, struct stmt *stmt, struct buf *batch,
                   struct error *err)
{
    scoped_buf struct buf value = {0};
    char name[16];

    json_open(batch, NULL, '{');
    for (int i = 0; i < table->count; i++) {
        int state = read_value(stmt, i, table->types[i], &value, err);
        if (state < 0 || (state == VALUE_DAMAGED && keep_damaged(table, stmt, i, err) < 0))
            return -1;
        snprintf(name, sizeof(name), "%d", i);
        if (state != VALUE_NULL)
            json_put_buf(batch, name, &value);
    }
    json_close(batch, '}');
    return 0;
}

static int store_batch(const struct table *table, const struct buf *batch, int64_t before,
                       int64_t rows, struct error *err)
{
    struct db *db = table->transfer->target;
    scoped_free char *sql =
        xprintf("INSERT INTO \"%s\" (%s) SELECT * FROM json_to_recordset(?::json) AS batch (%s)",
                table->name, table->columns.data, table->definitions.data);
    /* A commit of a try that was cut off may have arrived late. */
    int64_t is_next = read_number(db,
                                  db_query(db, err,
                                           "UPDATE transfer_progress SET copied = copied + ? "
                                           "WHERE name = ? AND copied = ? RETURNING 1",
                                           "isi", rows, table->name, before),
                                  err);

    if (is_next == 0)
        error_set(err, ERR_UNAVAILABLE, "database_unavailable", "another try has written to it");
    if (is_next <= 0 || db_run(db, err, sql, "j", json_of(batch)) < 0)
        return -1;
    return db_run(db, err, "COMMIT", "");
}

/* Returns how many rows it stored, in one transaction; or -1. The first is the statement's current
 * one. `*more` becomes what the last step returned. */
static int64_t copy_batch(const struct table *table, struct stmt *stmt, int64_t before, int *more,
                          struct error *err)
{
    scoped_buf struct buf batch = {0};
    int64_t rows = 0;

    if (db_run(table->transfer->target, err, "BEGIN", "") < 0)
        return -1;
    json_open(&batch, NULL, '[');
    for (; *more > 0 && batch.len < BATCH_BYTES; rows++) {
        if (add_row(table, stmt, &batch, err) < 0)
            return -1;
        *more = db_step(table->transfer->source, stmt, err);
    }
    json_close(&batch, ']');
    return *more < 0 || store_batch(table, &batch, before, rows, err) < 0 ? -1 : rows;
}

static int64_t copy_table(const struct table *table, struct error *err)
{
    const struct table_transfer *transfer = table->transfer;
    struct db *db = transfer->target;
    int64_t copied =
        read_number(db,
                    db_query(db, err,
                             "INSERT INTO transfer_progress VALUES (?) ON CONFLICT (name) DO "
                             "UPDATE SET name = excluded.name RETURNING copied",
                             "s", table->name),
                    err);

    if (copied < 0)
        return -1;
    transfer->advance(transfer->arg, copied);
    scoped_stmt struct stmt *stmt = scan_source(table, copied, err);
    int more = db_step(transfer->source, stmt, err);
    while (more > 0) {
        int64_t rows = copy_batch(table, stmt, copied, &more, err);
        if (rows < 0)
            return -1;
        copied += rows;
        transfer->advance(transfer->arg, rows);
    }
    /* Or the first plans would be made for an empty table. */
    scoped_free char *analyze = xprintf("ANALYZE \"%s\"", table->name);
    return more < 0 ? -1 : copied ? db_script(db, analyze, err) : 0;
}

int tables_copy(const struct table_transfer *transfer, struct error *err)
{
    return each_table(transfer, copy_table, err) < 0 ? -1 : 0;
}

static int digest_row(const struct table *table, struct stmt *stmt, bool is_target,
                      struct sha256 *hash, struct table_digest *digest, struct error *err)
{
    scoped_buf struct buf value = {0};
    char hex[DIGEST_SIZE];

    sha256_restart(hash);
    for (int i = 0; i < table->count; i++) {
        enum column_type type = table->types[i];
        int state = read_value(stmt, i, is_target && type == COLUMN_WORDS ? COLUMN_TEXT : type,
                               &value, err);
        if (state < 0)
            return -1;
        size_t len = state == VALUE_NULL ? SIZE_MAX : value.len;
        sha256_add(hash, &len, sizeof(len));
        sha256_add(hash, buf_str(&value), value.len);
    }
    sha256_end(hash, hex);
    hex[16] = '\0';
    digest->sums[0] += strtoull(hex, NULL, 16);
    digest->sums[1] += strtoull(hex + 48, NULL, 16);
    digest->rows++;
    return 0;
}

/* Takes the statement. Each side's rows count as half of the progress. */
static int digest_rows(const struct table *table, struct db *db, struct stmt *scan,
                       struct table_digest *digest, struct error *err)
{
    const struct table_transfer *transfer = table->transfer;
    scoped_stmt struct stmt *stmt = scan;
    struct sha256 *hash = sha256_new();
    bool is_target = db == transfer->target;
    int more;

    while ((more = db_step(db, stmt, err)) > 0 &&
           (more = digest_row(table, stmt, is_target, hash, digest, err)) == 0)
        if (digest->rows % DIGEST_BATCH_ROWS == 0)
            transfer->advance(transfer->arg, DIGEST_BATCH_ROWS / 2);
    sha256_free(hash);
    transfer->advance(transfer->arg, (digest->rows % DIGEST_BATCH_ROWS + is_target) / 2);
    return more;
}

static int64_t verify_table(const struct table *table, struct error *err)
{
    struct db *source = table->transfer->source, *target = table->transfer->target;
    scoped_free char *sql = xprintf("SELECT %s FROM \"%s\"", table->columns.data, table->name);
    struct table_digest wanted = {0}, found = {0};

    if (digest_rows(table, source, scan_source(table, 0, err), &wanted, err) < 0 ||
        db_run(target, err, "BEGIN", "") < 0 ||
        digest_rows(table, target, db_scan(target, err, sql, ""), &found, err) < 0 ||
        db_run(target, err, "ROLLBACK", "") < 0)
        return -1;
    if (wanted.rows != found.rows)
        return error_set(err, ERR_CONFLICT, "data_damaged",
                         "the directory has %" PRId64 " rows, and the database %" PRId64,
                         wanted.rows, found.rows);
    if (memcmp(wanted.sums, found.sums, sizeof(found.sums)) != 0)
        return error_set(err, ERR_CONFLICT, "data_damaged",
                         "the database's rows differ from the directory's");
    return 0;
}

int64_t tables_verify(const struct table_transfer *transfer, struct error *err)
{
    struct db *db = transfer->target;

    if (each_table(transfer, verify_table, err) < 0)
        return -1;
    return read_number(db, db_query(db, err, "SELECT count(*) FROM transfer_damage", ""), err);
}
