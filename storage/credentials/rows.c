#include "storage/credentials/rows.h"

#include "storage/db.h"

#define OR_REPLACE                                                                 \
    " ON CONFLICT (run) DO UPDATE SET encrypted = excluded.encrypted, ended_at = " \
    "excluded.ended_at"

int credentials_store(struct db *db, const char *line, const char *encrypted, int64_t now,
                      struct error *err)
{
    return db_run(db, err,
                  "INSERT INTO credentials SELECT id, ?2, "
                  "CASE WHEN status NOT IN ('queued', 'running', 'waiting') THEN ?3 END "
                  "FROM runs WHERE id = ?1" OR_REPLACE,
                  "ssi", line, encrypted, now);
}

int credentials_find(struct db *db, const char *run, const char *line, int64_t horizon,
                     struct buf *encrypted, struct error *err)
{
    scoped_stmt struct stmt *stmt = db_query(
        db, err,
        "SELECT encrypted FROM credentials WHERE run = ?2 AND coalesce(ended_at > ?3, true) "
        "AND NOT EXISTS (SELECT 1 FROM imports WHERE run = ?1)",
        "ssi", run, line, horizon);
    int found = db_step(db, stmt, err);

    if (found > 0)
        buf_puts(encrypted, db_text(stmt, 0));
    return found < 0 ? -1 : 0;
}

int credentials_set_aside(struct db *db, const char *name, const char *encrypted, int64_t ends_at,
                          struct error *err)
{
    return db_run(db, err, "INSERT INTO credentials VALUES (?, ?, nullif(?, 0))" OR_REPLACE, "ssi",
                  name, encrypted, ends_at);
}

int credentials_remove(struct db *db, const char *name, struct error *err)
{
    return db_run(db, err, "DELETE FROM credentials WHERE run = ?", "s", name);
}

int credentials_note_end(struct db *db, const char *run, int64_t now, struct error *err)
{
    return db_run(db, err, "UPDATE credentials SET ended_at = ? WHERE run = ? AND ended_at IS NULL",
                  "is", now, run);
}

int credentials_first_end(struct db *db, int64_t *ended_at, struct error *err)
{
    scoped_stmt struct stmt *stmt = db_query(
        db, err, "SELECT ended_at FROM credentials WHERE ended_at IS NOT NULL ORDER BY 1 LIMIT 1",
        "");
    int found = db_step(db, stmt, err);

    *ended_at = found > 0 ? db_int64(stmt, 0) : INT64_MAX;
    return found < 0 ? -1 : 0;
}

/* Every server erases, so none waits for a row that another is changing. */
int credentials_erase(struct db *db, int64_t horizon, struct error *err)
{
    return db_run(db, err,
                  "DELETE FROM credentials WHERE run IN "
                  "(SELECT run FROM credentials WHERE ended_at <= ? LIMIT 2000" DIALECT(
                      "", " FOR UPDATE SKIP LOCKED") ")",
                  "i", horizon);
}
