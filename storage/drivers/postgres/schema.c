#include "storage/drivers/postgres/schema.h"

#include "base/embedded.h"
#include "storage/db.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

/* Version N is all of its files whose names begin with that number, in order of name. */
#define FOLDER "storage/migrations/postgres/"
#define MIGRATION_LOCK "1380995667" /* "RPRS" */

/* A file may begin with this, and the oldest version whose servers can go on running after it. */
#define OLDEST_MARK "-- Oldest: "

/* 0 for any other file. */
static int version_of(const struct embedded *file)
{
    if (strncmp(file->path, FOLDER, strlen(FOLDER)) != 0)
        return 0;
    return (int)strtol(file->path + strlen(FOLDER), NULL, 10);
}

static int oldest_beside(const struct embedded *file)
{
    if (strncmp(file->text, OLDEST_MARK, strlen(OLDEST_MARK)) != 0)
        return version_of(file);
    return (int)strtol(file->text + strlen(OLDEST_MARK), NULL, 10);
}

int pg_schema_version(void)
{
    int version = 0;

    for (const struct embedded *file = embedded_files; file->path; file++)
        if (version_of(file))
            version = version_of(file);
    return version;
}

static int read_version(struct db *db, struct error *err)
{
    scoped_stmt struct stmt *stmt =
        db_query(db, err, "SELECT max(version), max(oldest) FROM reprise_schema", "");

    if (db_step(db, stmt, err) < 0)
        return -1;
    if (db_int64(stmt, 0) < 1)
        return error_set(err, ERR_CONFLICT, "data_damaged",
                         "the database's table reprise_schema has lost its version");
    if (db_int64(stmt, 1) > pg_schema_version())
        return error_set(err, ERR_CONFLICT, "data_too_new",
                         "the database has version %s, from a newer Reprise; this one reads up to "
                         "version %d, and has not changed it. Upgrade Reprise",
                         db_text(stmt, 0), pg_schema_version());
    return db_int(stmt, 0);
}

int pg_schema_inspect(struct db *db, struct error *err)
{
    /* A table that belongs to an extension is no sign of another program. */
    scoped_stmt struct stmt *stmt =
        db_query(db, err,
                 "SELECT current_setting('server_encoding'), current_schema(), "
                 "bool_or(relname = 'reprise_schema'), min(relname::text) FROM pg_class c "
                 "JOIN pg_namespace n ON n.oid = relnamespace WHERE nspname = current_schema() AND "
                 "relkind IN ('r', 'p') AND NOT EXISTS (SELECT FROM pg_depend "
                 "WHERE classid = 'pg_class'::regclass AND objid = c.oid AND deptype = 'e')",
                 "");

    if (db_step(db, stmt, err) < 0)
        return -1;
    if (strcmp(db_text(stmt, 0), "UTF8") != 0)
        return error_set(err, ERR_CONFLICT, "data_foreign",
                         "the database's encoding is %s; create one with ENCODING 'UTF8'",
                         db_text(stmt, 0));
    if (db_is_null(stmt, 1))
        return error_set(err, ERR_CONFLICT, "data_foreign",
                         "the database has no schema in its search_path that this user may use");
    if (db_int(stmt, 2))
        return read_version(db, err);
    if (db_is_null(stmt, 3))
        return 0;
    return error_set(err, ERR_CONFLICT, "data_foreign",
                     "the database was not made by Reprise: its schema %s has the table %s. Choose "
                     "an empty database or schema",
                     db_text(stmt, 1), db_text(stmt, 3));
}

/* One whose lease has run out is deposed, since there may be nobody else to do that. */
static int require_none_older(struct db *db, int oldest, struct error *err)
{
    if (db_run(db, err,
               "SELECT depose(epoch, false) FROM present_servers "
               "WHERE schema_version < ? AND expires_at < clock_timestamp()",
               "i", (int64_t)oldest) < 0)
        return -1;
    scoped_stmt struct stmt *stmt = db_query(
        db, err, "SELECT epoch, url FROM present_servers WHERE schema_version < ? ORDER BY epoch",
        "i", (int64_t)oldest);
    int found = db_step(db, stmt, err);
    if (found <= 0)
        return found;
    return error_set(err, ERR_CONFLICT, "data_locked",
                     "server %s (%s) is too old to run beside this release's schema. Nothing was "
                     "changed. First stop it, or upgrade it to a release with schema version %d",
                     db_text(stmt, 0), db_text(stmt, 1), oldest);
}

static int migrate_locked(struct db *db, struct error *err)
{
    /* A server that freezes here must not keep the lock. */
    if (db_script(db,
                  "SET LOCAL idle_in_transaction_session_timeout = '60s';"
                  "SET LOCAL enable_seqscan = on; SET LOCAL enable_hashjoin = on;"
                  "SELECT pg_advisory_xact_lock(" MIGRATION_LOCK ")",
                  err) < 0)
        return -1;
    int version = pg_schema_inspect(db, err), oldest = 1;
    if (version < 0 || version >= pg_schema_version())
        return version < 0 ? -1 : 0;
    for (const struct embedded *file = embedded_files; file->path; file++)
        if (version_of(file) > version)
            oldest = MAX(oldest, oldest_beside(file));
    if ((version
             ? require_none_older(db, oldest, err)
             : db_script(
                   db,
                   "CREATE TABLE reprise_schema (version bigint NOT NULL, oldest bigint NOT NULL);"
                   "INSERT INTO reprise_schema VALUES (0, 0)",
                   err)) < 0)
        return -1;
    for (const struct embedded *file = embedded_files; file->path; file++)
        if (version_of(file) > version && db_script(db, file->text, err) < 0)
            return error_set(err, err->kind, err->code, "cannot apply %s: %s",
                             file->path + strlen(FOLDER), err->message);
    return db_run(db, err, "UPDATE reprise_schema SET version = ?, oldest = greatest(oldest, ?)",
                  "ii", (int64_t)pg_schema_version(), (int64_t)oldest);
}

int pg_schema_migrate(struct db *db, struct error *err)
{
    int version = pg_schema_inspect(db, err);

    if (version < 0 || version >= pg_schema_version())
        return version < 0 ? -1 : 0;
    if (db_in_transaction(db))
        return migrate_locked(db, err);
    if (db_run(db, err, "BEGIN", "") == 0 && migrate_locked(db, err) == 0)
        return db_run(db, err, "COMMIT", "");
    db_run(db, IGNORE_ERROR, "ROLLBACK", "");
    return -1;
}
