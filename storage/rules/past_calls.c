#include "storage/rules/past_calls.h"

#include "storage/db.h"

#include <string.h>

/* Keeps the run.created of the run that was last visited. */
struct last_run {
    struct buf id, created;
};

static int load_run(struct db *db, const char *id, struct last_run *last, struct error *err)
{
    struct json data;

    if (strcmp(buf_str(&last->id), id) == 0)
        return 0;
    scoped_stmt struct stmt *stmt =
        db_query(db, err, "SELECT data FROM events WHERE run = ? AND seq = 1", "s", id);
    int found = db_step(db, stmt, err);
    if (found <= 0)
        return found < 0 ? -1 : event_damaged(id, 1, "is missing", err);
    if (db_json(stmt, 0, &data, err) < 0)
        return -1;
    buf_truncate(&last->id, 0);
    buf_puts(&last->id, id);
    buf_truncate(&last->created, 0);
    buf_add(&last->created, data.text, data.len);
    return 0;
}

static int visit_row(struct db *db, struct stmt *row, struct last_run *last,
                     past_call_visitor *visit, void *arg, struct error *err)
{
    struct past_call call = {
        .rowid = db_int64(row, 0),
        .run = db_text(row, 1),
        .family = db_text(row, 2),
        .status = (enum call_status)((unsigned)db_int(row, 3) % (CALL_CANCELLED + 1)),
        .refused = db_int(row, 4),
    };
    scoped_stmt struct stmt *stmt = db_query(
        db, err,
        "SELECT at, data, (SELECT data FROM events WHERE run = ?1 AND seq = ?2) FROM events "
        "WHERE run = ?1 AND seq = ?3",
        "sii", call.run, call.status == CALL_SUCCEEDED ? 0 : db_int64(row, 5), db_int64(row, 6));

    if (load_run(db, call.run, last, err) < 0 || db_step(db, stmt, err) < 0 ||
        db_json(stmt, 1, &call.request, err) < 0 ||
        (!db_is_null(stmt, 2) && db_json(stmt, 2, &call.outcome, err) < 0))
        return -1;
    call.at = db_int64(stmt, 0);
    call.created = json_of(&last->created);
    return visit(arg, &call, err);
}

int past_calls_visit(struct db *db, const char *project, int64_t runs, int64_t most,
                     past_call_visitor *visit, void *arg, struct error *err)
{
    scoped_stmt struct stmt *stmt = db_scan(
        db, err,
        "SELECT * FROM (SELECT e.rowid AS place, r.id, r.family, c.status, "
        "c.write != 0 AND c.write_outcome = ?4, c.outcome, c.request FROM (SELECT id, family "
        "FROM runs WHERE project = ?1 AND kind != 'replay' AND "
        "NOT EXISTS (SELECT 1 FROM imports WHERE run = id) ORDER BY at DESC, id DESC LIMIT ?2) "
        "r " THEN_JOIN " run_calls c ON c.run = r.id " THEN_JOIN
        " events e ON e.run = r.id AND e.seq = c.request "
        "WHERE c.from_journal = 0 AND c.sub_agent = '' ORDER BY place DESC LIMIT ?3) latest "
        "ORDER BY place",
        "siii", project, runs, most, (int64_t)WRITE_REFUSED);
    struct last_run last = {0};
    int found;

    while ((found = db_step(db, stmt, err)) > 0)
        if ((found = visit_row(db, stmt, &last, visit, arg, err)) < 0)
            break;
    buf_free(&last.id);
    buf_free(&last.created);
    return found;
}
