#include "storage/tables/files.h"

#include "storage/db.h"

#include <stdio.h>

int files_add(struct db *db, const char *project, const struct blob *blob, const char *author,
              int64_t at, struct error *err)
{
    return db_run(db, err, "INSERT INTO files VALUES (?, ?, ?, ?, ?) ON CONFLICT DO NOTHING",
                  "ssisi", blob->digest, project, blob->size, author, at);
}

int files_get(struct db *db, const char *project, const char *digest, struct blob *blob,
              struct error *err)
{
    scoped_stmt struct stmt *stmt = db_query(
        db, err, "SELECT size FROM files WHERE digest = ? AND project = ?", "ss", digest, project);
    int found = db_step(db, stmt, err);

    if (found < 0)
        return -1;
    if (!found)
        return error_set(err, ERR_NOT_FOUND, "not_found", "no uploaded file has the digest %.80s",
                         digest);
    snprintf(blob->digest, sizeof(blob->digest), "%s", digest);
    blob->size = db_int64(stmt, 0);
    return 0;
}
