/* One connection, used by one thread at a time. For storage/ alone, which holds all SQL. */
#pragma once

#include "base/error.h"
#include "base/json/json.h"

struct db;
struct stmt;

/*
 * Statements are written once, in the SQL that SQLite 3.37 and PostgreSQL 14 share, with SQLite's
 * parameters (? and ?N). Where they must differ, DIALECT() holds both texts. It does not nest.
 */
#define DIALECT(sqlite, postgres) "\001" sqlite "\002" postgres "\003"
/* SQLite's planner is told which index to use, and in which order to join. */
#define INDEXED_BY(index) DIALECT("INDEXED BY " index, "")
#define THEN_JOIN DIALECT("CROSS JOIN", "JOIN")
/* Joins by one lookup for each row so far, and so in their order, whatever the statistics say. */
#define LOOK_UP(table, alias, on)                                                                  \
    DIALECT(" CROSS JOIN " table " " alias " ON " on " ",                                          \
            " CROSS JOIN LATERAL (SELECT * FROM " table " " alias " WHERE " on " OFFSET 0) " alias \
            " ")
/* A text column that no index is to be chosen for. */
#define UNINDEXED(column) DIALECT("+" column, "(" column " || '')")
/* Text of any length, in the form that its index has. For both sides of an equation. */
#define SHORT(text) DIALECT(text, "short(" text ")")
#define GREATEST DIALECT("max", "greatest")
#define STRPOS DIALECT("instr", "strpos")
/* Begins a query whose columns are all binary data, text or bigint, to have them sent as they are.
 * PostgreSQL otherwise sends two digits for each byte of binary data. */
#define RAW_COLUMNS DIALECT("", "/* raw */ ")
/* Whether this server is to start work in that project. See storage/migrations/postgres/. */
#define HELD(project) DIALECT("1", "held(" project ")")

/* Opens a file of SQLite's. See also storage/drivers/sqlite/connection.h. */
struct db *db_open(const char *path, bool writable, struct error *err);
/*
 * Connects to PostgreSQL, and does so again whenever it must, outside a transaction. There each
 * statement commits by itself, and one that fails with `database_unavailable` may have committed.
 * For a transaction, db_run() "BEGIN", and then "COMMIT" or "ROLLBACK".
 */
struct db *db_connect(const char *url, struct error *err);
void db_close(struct db *db);
/* Whether it is PostgreSQL's. */
bool db_is_shared(const struct db *db);
/* From now on, a wait for PostgreSQL fails after `ms`, even if it is at work. 0 takes that back. */
void db_set_deadline(struct db *db, int ms);

/*
 * A cached statement, bound and ready to step; NULL on failure. Hold it in a `scoped_stmt`.
 * Each letter of `types` takes one argument, borrowed while the statement is held:
 * s a string or NULL, i an int64_t, j a struct json (absent binds NULL).
 * The letter b takes two, for binary data: a pointer, and a size_t.
 */
struct stmt *db_query(struct db *db, struct error *err, const char *sql, const char *types, ...);
/* The same for a statement whose rows may be many or large, or that may be left before its end:
 * rows are fetched as they are needed. db_query() may fetch all at the first step. */
struct stmt *db_scan(struct db *db, struct error *err, const char *sql, const char *types, ...);
/* 1 for a row, 0 at the end, -1 on failure. A NULL statement is a failure already reported. */
int db_step(struct db *db, struct stmt *stmt, struct error *err);
/* Runs one statement to its end. In a job, a failure may be reported only by a later call on the
 * connection, and then fails the job: so no caller may go on after one. */
int db_run(struct db *db, struct error *err, const char *sql, const char *types, ...);
int db_script(struct db *db, const char *sql, struct error *err);
/* Appends `len` bytes of a stored text. SQLite reads no more of it than it must; PostgreSQL reads
 * it all, and sends only those. Returns whether the text has that many; or -1. */
int db_read_range(struct db *db, const char *table, const char *column, int64_t rowid,
                  size_t offset, size_t len, struct buf *out, struct error *err);
bool db_in_transaction(struct db *db);

/* These give 0 for NULL, and 0 or 1 for a boolean. */
int64_t db_int64(struct stmt *stmt, int column);
int db_int(struct stmt *stmt, int column);
double db_real(struct stmt *stmt, int column);
bool db_is_null(struct stmt *stmt, int column);
/* The length of db_text(), in bytes. */
size_t db_size(struct stmt *stmt, int column);
/* "" for NULL. Valid until the next step. */
const char *db_text(struct stmt *stmt, int column);
/* Binary data, of db_size() bytes. Valid until the next step. */
const void *db_bytes(struct stmt *stmt, int column);
/* Validates what is stored, since the file is not ours alone. Fails with `journal_damaged`. */
int db_json(struct stmt *stmt, int column, struct json *out, struct error *err);

#define scoped_stmt __attribute__((cleanup(db_release)))
void db_release(struct stmt **stmt);
