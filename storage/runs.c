#include "storage/runs.h"

#include "storage/db.h"

#include <stdio.h>
#include <string.h>

#define SELECT_ROWS                                                                                \
    "SELECT id, family, kind, status, wake_at, head, state FROM runs CROSS JOIN run_heads ON run " \
    "= id "

int runs_insert(struct db *db, const struct run_row *row, struct error *err)
{
    if (db_run(db, err,
               "INSERT INTO runs (id, family, kind, status, wake_at, state) "
               "VALUES (?, ?, ?, ?, nullif(?, 0), ?)",
               "ssssij", row->id, row->family, row->kind, row->status, row->wake_at,
               row->state) < 0)
        return -1;
    return db_run(db, err, "INSERT INTO run_heads VALUES (?, ?)", "sj", row->id, row->head);
}

int runs_update(struct db *db, const struct run_row *row, struct error *err)
{
    return db_run(db, err,
                  "UPDATE runs SET status = ?, wake_at = nullif(?, 0), state = ? WHERE id = ?",
                  "sijs", row->status, row->wake_at, row->state, row->id);
}

static int visit_row(sqlite3_stmt *stmt, run_visitor *visit, void *arg, struct error *err)
{
    struct run_row row = {db_text(stmt, 0), db_text(stmt, 1), db_text(stmt, 2), db_text(stmt, 3),
                          sqlite3_column_int64(stmt, 4)};

    if (db_json(stmt, 5, &row.head, err) < 0 || db_json(stmt, 6, &row.state, err) < 0)
        return -1;
    return visit(arg, &row, err);
}

static int step_to_run(struct db *db, sqlite3_stmt *stmt, const char *id, struct error *err)
{
    int found = db_step(db, stmt, err);

    if (found == 0)
        return error_set(err, ERR_NOT_FOUND, "not_found", "there is no run %.80s", id);
    return found < 0 ? -1 : 0;
}

int runs_get(struct db *db, const char *id, run_visitor *visit, void *arg, struct error *err)
{
    scoped_stmt sqlite3_stmt *stmt = db_query(db, err, SELECT_ROWS "WHERE id = ?", "s", id);

    return step_to_run(db, stmt, id, err) < 0 || visit_row(stmt, visit, arg, err) < 0 ? -1 : 0;
}

int runs_list(struct db *db, const char *status, const char *before, run_visitor *visit, void *arg,
              struct error *err)
{
    const char *sql = status ? SELECT_ROWS "WHERE status = ?1 AND id < ?2 ORDER BY id DESC"
                             : SELECT_ROWS "WHERE id < ?2 ORDER BY id DESC";
    scoped_stmt sqlite3_stmt *stmt = db_query(db, err, sql, "ss", status, before ? before : "~");
    int more;

    while ((more = db_step(db, stmt, err)) > 0) {
        int verdict = visit_row(stmt, visit, arg, err);
        if (verdict)
            return verdict < 0 ? -1 : 0;
    }
    return more;
}

int runs_brief(struct db *db, const char *id, struct run_brief *brief, struct error *err)
{
    scoped_stmt sqlite3_stmt *stmt =
        db_query(db, err, "SELECT family, status FROM runs WHERE id = ?", "s", id);

    if (step_to_run(db, stmt, id, err) < 0)
        return -1;
    snprintf(brief->id, sizeof(brief->id), "%s", id);
    snprintf(brief->family, sizeof(brief->family), "%s", db_text(stmt, 0));
    snprintf(brief->status, sizeof(brief->status), "%s", db_text(stmt, 1));
    return 0;
}

static int visit_ids(struct db *db, sqlite3_stmt *stmt, run_id_visitor *visit, void *arg,
                     struct error *err)
{
    int more;

    while ((more = db_step(db, stmt, err)) > 0)
        visit(arg, db_text(stmt, 0));
    return more;
}

int runs_with_status(struct db *db, const char *status, run_id_visitor *visit, void *arg,
                     struct error *err)
{
    scoped_stmt sqlite3_stmt *stmt =
        db_query(db, err, "SELECT id FROM runs WHERE status = ? ORDER BY id", "s", status);

    return visit_ids(db, stmt, visit, arg, err);
}

int runs_due(struct db *db, int64_t now, run_id_visitor *visit, void *arg, struct error *err)
{
    scoped_stmt sqlite3_stmt *stmt =
        db_query(db, err, "SELECT id FROM runs WHERE wake_at <= ? LIMIT 256", "i", now);

    return visit_ids(db, stmt, visit, arg, err);
}

int runs_claim_key(struct db *db, const char *author, const char *key, const char *request,
                   char run[ID_SIZE], struct error *err)
{
    scoped_stmt sqlite3_stmt *stmt =
        db_query(db, err, "SELECT request, run FROM idempotency_keys WHERE author = ? AND key = ?",
                 "ss", author, key);
    int found = db_step(db, stmt, err);

    if (found < 0)
        return -1;
    if (!found)
        return db_run(db, err, "INSERT INTO idempotency_keys VALUES (?, ?, ?, ?)", "ssss", author,
                      key, request, run);
    if (strcmp(db_text(stmt, 0), request) != 0)
        return error_set(err, ERR_UNPROCESSABLE, "idempotency_key_reused",
                         "this Idempotency-Key was used for a different request");
    snprintf(run, ID_SIZE, "%s", db_text(stmt, 1));
    return 0;
}
