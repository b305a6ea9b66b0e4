#include "storage/directory/meta.h"

#include "storage/db.h"

#include <stdio.h>
#include <stdlib.h>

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
                  "ON CONFLICT (name) DO UPDATE SET value = ?2 WHERE meta.value != ?2",
                  "ss", name, value);
}

static int64_t read_count(struct db *db, const char *name, struct error *err)
{
    char value[DIGEST_SIZE];

    if (meta_get(db, name, value, err) < 0)
        return -1;
    int64_t count = strtoll(value, NULL, 10);
    return count > 0 ? count : 0;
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
    return db_run(db, err,
                  "UPDATE meta SET value = CAST(value AS BIGINT) + 1 WHERE name = 'commits'", "");
}
