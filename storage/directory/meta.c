#include "storage/directory/meta.h"

#include "storage/db.h"

#include <stdio.h>

int meta_get(struct db *db, const char *name, char value[DIGEST_SIZE], struct error *err)
{
    scoped_stmt struct stmt *stmt =
        db_query(db, err, "SELECT value FROM meta WHERE name = ?", "s", name);
    int found = db_step(db, stmt, err);

    snprintf(value, DIGEST_SIZE, "%s", found > 0 ? db_text(stmt, 0) : "");
    return found;
}

int meta_set(struct db *db, const char *name, const char *value, struct error *err)
{
    if (!value)
        return db_run(db, err, "DELETE FROM meta WHERE name = ?", "s", name);
    return db_run(db, err,
                  "INSERT INTO meta VALUES (?1, ?2) "
                  "ON CONFLICT DO UPDATE SET value = ?2 WHERE value != ?2",
                  "ss", name, value);
}

static int64_t read_count(struct db *db, const char *name, struct error *err)
{
    scoped_stmt struct stmt *stmt =
        db_query(db, err, "SELECT max(value + 0, 0) FROM meta WHERE name = ?", "s", name);
    int found = db_step(db, stmt, err);

    return found > 0 ? db_int64(stmt, 0) : found;
}

int64_t meta_revisions(struct db *db, struct error *err)
{
    return read_count(db, "revisions", err);
}

int64_t meta_commits(struct db *db, struct error *err)
{
    return read_count(db, "commits", err);
}

int meta_count_commit(struct db *db, struct error *err)
{
    return db_run(db, err, "UPDATE meta SET value = value + 1 WHERE name = 'commits'", "");
}
