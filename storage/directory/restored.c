#include "storage/directory/restored.h"

#include "storage/db.h"

static int is_backup(struct db *db, struct error *err)
{
    scoped_stmt struct stmt *stmt =
        db_query(db, err, "SELECT 1 FROM meta WHERE name = 'backup'", "");

    return db_step(db, stmt, err);
}

/* Returns whether this is the first to ask since the database was restored; or -1. A restore from a
 * dump makes its tables anew, and any other starts PostgreSQL anew. */
static int claim_restore(struct db *db, struct error *err)
{
    scoped_stmt struct stmt *stmt =
        db_query(db, err,
                 "INSERT INTO meta SELECT 'restored', concat_ws(' ', oid, 'runs'::regclass::oid, "
                 "extract(epoch FROM pg_postmaster_start_time())) "
                 "FROM pg_database WHERE datname = current_database() ON CONFLICT (name) DO UPDATE "
                 "SET value = excluded.value WHERE meta.value != excluded.value RETURNING 1",
                 "");

    return db_step(db, stmt, err);
}

int restored_mark(struct db *db, bool is_copy, struct error *err)
{
    /* Apart, since SQLite would test it once for each run. */
    int is_restored = !is_copy ? is_backup(db, err) : db_is_shared(db) ? claim_restore(db, err) : 1;

    if (is_restored <= 0)
        return is_restored;
    if (db_run(db, err,
               "INSERT INTO restored_runs SELECT id FROM runs WHERE true ON CONFLICT DO NOTHING",
               "") < 0 ||
        /* Their times since the copy was made may have had runs. */
        db_run(
            db, err,
            "UPDATE schedules SET paused_by = '(restore)', due_at = NULL WHERE paused_by IS NULL",
            "") < 0)
        return -1;
    return db_run(db, err, "DELETE FROM meta WHERE name = 'backup'", "");
}

int restored_count(struct db *db, struct restored_runs *count, struct error *err)
{
    scoped_stmt struct stmt *stmt = db_query(
        db, err,
        "SELECT (SELECT count(*) FROM restored_runs), "
        "CASE WHEN EXISTS (SELECT 1 FROM restored_runs) THEN (SELECT count(*) FROM runs " THEN_JOIN
        " restored_runs ON run = id WHERE status IN ('queued', 'running', 'waiting')) END",
        "");

    if (db_step(db, stmt, err) < 0)
        return -1;
    *count = (struct restored_runs){db_int64(stmt, 0), db_int64(stmt, 1)};
    return 0;
}

int restored_last_cleared(struct db *db, char digest[DIGEST_SIZE], struct error *err)
{
    scoped_stmt struct stmt *stmt =
        db_query(db, err,
                 "SELECT (SELECT value FROM meta WHERE name = 'restored') "
                 "WHERE NOT EXISTS (SELECT 1 FROM restored_runs)",
                 "");
    int found = db_step(db, stmt, err);

    *digest = '\0';
    if (found > 0)
        sha256_hex(db_text(stmt, 0) ?: "", db_size(stmt, 0), digest);
    return found < 0 ? -1 : 0;
}

int restored_has(struct db *db, const char *run, bool *marked, struct error *err)
{
    scoped_stmt struct stmt *stmt =
        db_query(db, err, "SELECT EXISTS (SELECT 1 FROM restored_runs WHERE run = ?)", "s", run);

    if (db_step(db, stmt, err) < 0)
        return -1;
    *marked = db_int(stmt, 0);
    return 0;
}

int restored_clear(struct db *db, struct error *err)
{
    return db_run(db, err, "DELETE FROM restored_runs", "");
}
