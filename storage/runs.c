#include "storage/runs.h"

#include "base/mem.h"
#include "storage/db.h"
#include "storage/search.h"

#include <stdio.h>
#include <string.h>

#define COLUMNS "id, family, kind, status, wake_at, head, state"
#define WITH_HEADS "CROSS JOIN run_heads ON run = id"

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
    scoped_stmt sqlite3_stmt *stmt =
        db_query(db, err, "SELECT " COLUMNS " FROM runs " WITH_HEADS " WHERE id = ?", "s", id);

    return step_to_run(db, stmt, id, err) < 0 || visit_row(stmt, visit, arg, err) < 0 ? -1 : 0;
}

/* Only fixed text goes into the statement, so there are few of them to cache. */
static char *list_sql(const struct run_filter *filter)
{
    struct buf sql = {0};

    buf_puts(&sql, "SELECT " COLUMNS " FROM ");
    if (filter->search)
        buf_puts(&sql, "run_search CROSS JOIN runs ON number = run_search.rowid " WITH_HEADS
                       " WHERE run_search MATCH ?1 AND run_search.rowid < "
                       "ifnull((SELECT number FROM runs WHERE id = ?5), 1 << 62)");
    else
        buf_puts(&sql, "runs " WITH_HEADS " WHERE id < ?5");
    /* A leading + keeps the planner off an index that narrows less than the one before it. */
    if (filter->family)
        buf_puts(&sql, " AND family = ?2");
    if (filter->status)
        buf_puts(&sql, filter->family ? " AND +status = ?3" : " AND status = ?3");
    if (filter->kind)
        buf_puts(&sql, filter->family ? " AND +kind = ?4" : " AND kind = ?4");
    buf_puts(&sql, filter->search ? " ORDER BY run_search.rowid DESC" : " ORDER BY id DESC");
    return buf_take(&sql);
}

int runs_list(struct db *db, const struct run_filter *filter, run_visitor *visit, void *arg,
              struct error *err)
{
    scoped_free char *match = filter->search ? search_query(filter->search, err) : NULL;
    scoped_free char *sql = list_sql(filter);

    if (filter->search && !match)
        return -1;
    scoped_stmt sqlite3_stmt *stmt =
        db_query(db, err, sql, "sssss", match, filter->family, filter->status, filter->kind,
                 filter->before ? filter->before : "~");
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
