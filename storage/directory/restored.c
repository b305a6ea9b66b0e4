#include "storage/directory/restored.h"

#include "storage/db.h"

#define IS_RESTORED "(? OR EXISTS (SELECT 1 FROM meta WHERE name = 'backup'))"

int restored_mark(struct db *db, bool is_copy, struct error *err)
{
    if (db_run(db, err,
               "INSERT OR IGNORE INTO restored_runs SELECT id FROM runs WHERE " IS_RESTORED, "i",
               (int64_t)is_copy) < 0 ||
        /* Their times since the copy was made may have had runs. */
        db_run(db, err,
               "UPDATE schedules SET paused_by = '(restore)', due_at = NULL "
               "WHERE paused_by IS NULL AND " IS_RESTORED,
               "i", (int64_t)is_copy) < 0)
        return -1;
    return db_run(db, err, "DELETE FROM meta WHERE name = 'backup'", "");
}

int restored_count(struct db *db, struct restored_runs *count, struct error *err)
{
    scoped_stmt sqlite3_stmt *stmt =
        db_query(db, err,
                 "SELECT (SELECT count(*) FROM restored_runs), "
                 "iif(EXISTS (SELECT 1 FROM restored_runs), (SELECT count(*) FROM runs CROSS JOIN "
                 "restored_runs ON run = id WHERE status IN ('queued', 'running', 'waiting')), 0)",
                 "");

    if (db_step(db, stmt, err) < 0)
        return -1;
    *count = (struct restored_runs){sqlite3_column_int64(stmt, 0), sqlite3_column_int64(stmt, 1)};
    return 0;
}

int restored_clear(struct db *db, struct error *err)
{
    return db_run(db, err, "DELETE FROM restored_runs", "");
}
