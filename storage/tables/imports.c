#include "storage/tables/imports.h"

#include "storage/db.h"

#include <stdio.h>

int imports_add(struct db *db, const struct import_row *row, struct error *err)
{
    return db_run(db, err, "INSERT INTO imports VALUES (?, ?, ?, ?)", "ssis", row->run, row->author,
                  row->at, row->public_key);
}

int imports_set_head(struct db *db, const char *run, struct json head, struct error *err)
{
    return db_run(db, err, "UPDATE run_heads SET head = ? WHERE run = ?", "js", head, run);
}

int imports_origin(struct db *db, const char *run, struct seal *origin, struct error *err)
{
    scoped_stmt struct stmt *stmt =
        db_query(db, err, "SELECT public_key FROM imports WHERE run = ?", "s", run);
    int found = db_step(db, stmt, err);

    snprintf(origin->public_key, sizeof(origin->public_key), "%s",
             found > 0 ? db_text(stmt, 0) : "");
    return found < 0 ? -1 : 0;
}

int imports_census(struct db *db, const char *family, struct family_census *census,
                   struct error *err)
{
    scoped_stmt struct stmt *stmt =
        db_query(db, err,
                 "SELECT count(*) FILTER (WHERE kind != 'replay' AND imports.run IS NULL) > 0, "
                 "count(*) FILTER (WHERE status IN ('queued', 'running', 'waiting')) > 0 "
                 "FROM runs LEFT JOIN imports ON imports.run = id WHERE family = ?",
                 "s", family);

    if (db_step(db, stmt, err) < 0)
        return -1;
    *census = (struct family_census){db_int(stmt, 0), db_int(stmt, 1)};
    return 0;
}
