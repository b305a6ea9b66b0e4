#include "storage/fronts/mcp_calls.h"

#include "storage/db.h"

#include <stdio.h>

int mcp_calls_find(struct db *db, const char *identity, struct mcp_call_row *row, struct error *err)
{
    scoped_stmt struct stmt *stmt =
        db_query(db, err, "SELECT arguments, run, step, after FROM mcp_calls WHERE identity = ?",
                 "s", identity);
    int found = db_step(db, stmt, err);

    if (found <= 0)
        return found;
    snprintf(row->identity, DIGEST_SIZE, "%s", identity);
    snprintf(row->arguments, DIGEST_SIZE, "%s", db_text(stmt, 0));
    snprintf(row->run, ID_SIZE, "%s", db_text(stmt, 1));
    row->step = db_int(stmt, 2);
    row->after = db_int64(stmt, 3);
    return 1;
}

int mcp_calls_put(struct db *db, const struct mcp_call_row *row, struct error *err)
{
    return db_run(db, err,
                  "INSERT INTO mcp_calls VALUES (?1, ?2, ?3, ?4, ?5) ON CONFLICT (identity) "
                  "DO UPDATE SET arguments = ?2, run = ?3, step = ?4, after = ?5",
                  "sssii", row->identity, row->arguments, row->run, (int64_t)row->step, row->after);
}

int mcp_calls_delete(struct db *db, const struct mcp_call_row *row, struct error *err)
{
    return db_run(db, err, "DELETE FROM mcp_calls WHERE (identity, run, step) = (?, ?, ?)", "ssi",
                  row->identity, row->run, (int64_t)row->step);
}
