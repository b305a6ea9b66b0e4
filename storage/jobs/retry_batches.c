#include "storage/jobs/retry_batches.h"

#include "storage/db.h"

#include <stdio.h>

#define BATCHES                                                                                    \
    "SELECT id, project, author, status, request, at, ended_at, cancelled_by, next_us, settings, " \
    "retry_body FROM retry_batches "

const char *const item_state_names[] = {"pending", "running",   "waiting", "succeeded",
                                        "failed",  "cancelled", "skipped", NULL};

int retry_batches_insert(struct db *db, const struct retry_batch *batch, struct error *err)
{
    return db_run(db, err,
                  "INSERT INTO retry_batches (id, project, author, status, request, at, settings, "
                  "retry_body) VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
                  "sssssijj", batch->id, batch->project, batch->author, batch->status,
                  batch->request, batch->at, batch->settings, batch->order);
}

int retry_batches_add(struct db *db, const char *batch, int64_t position, const char *run,
                      bool will_ask, struct json error, struct error *err)
{
    return db_run(db, err,
                  "INSERT INTO retry_items SELECT ?1, ?2, id, ?4, NULL, ?5 FROM runs WHERE id = ?3",
                  "sisij", batch, position, run, (int64_t)will_ask, error);
}

int retry_batches_find(struct db *db, const char *project, const char *request, bool only_running,
                       char id[ID_SIZE], struct error *err)
{
    scoped_stmt struct stmt *stmt =
        db_query(db, err,
                 "SELECT id FROM retry_batches WHERE project = ? AND request = ? AND "
                 "(status = 'running' OR NOT ?) ORDER BY id DESC LIMIT 1",
                 "ssi", project, request, (int64_t)only_running);
    int found = db_step(db, stmt, err);

    if (found > 0)
        snprintf(id, ID_SIZE, "%s", db_text(stmt, 0));
    return found;
}

/* Takes the statement. Returns whether there was any; or -1. */
static int visit_batches(struct db *db, struct stmt *query, retry_batch_visitor *visit, void *arg,
                         struct error *err)
{
    scoped_stmt struct stmt *stmt = query;
    int found, any = 0;

    while ((found = db_step(db, stmt, err)) > 0) {
        struct retry_batch batch = {db_text(stmt, 0),  db_text(stmt, 1), db_text(stmt, 2),
                                    db_text(stmt, 3),  db_text(stmt, 4), db_int64(stmt, 5),
                                    db_int64(stmt, 6), db_text(stmt, 7), db_int64(stmt, 8)};
        if (db_json(stmt, 9, &batch.settings, err) < 0 || db_json(stmt, 10, &batch.order, err) < 0)
            return -1;
        int verdict = visit(arg, &batch, err);
        if (verdict)
            return verdict;
        any = 1;
    }
    return found < 0 ? -1 : any;
}

int retry_batches_get(struct db *db, const char *project, const char *id,
                      retry_batch_visitor *visit, void *arg, struct error *err)
{
    int found = visit_batches(
        db, db_query(db, err, BATCHES "WHERE id = ? AND project = ?", "ss", id, project), visit,
        arg, err);

    if (!found)
        return error_set(err, ERR_NOT_FOUND, "not_found", "there is no batch %.80s", id);
    return found < 0 ? -1 : 0;
}

static int ignore_batch(void *arg, const struct retry_batch *batch, struct error *err)
{
    return 0;
}

int retry_batches_check_project(struct db *db, const char *project, const char *id,
                                struct error *err)
{
    return retry_batches_get(db, project, id, ignore_batch, NULL, err);
}

int retry_batches_list(struct db *db, const char *project, const char *before,
                       retry_batch_visitor *visit, void *arg, struct error *err)
{
    struct stmt *stmt = db_query(db, err, BATCHES "WHERE project = ? AND id < ? ORDER BY id DESC",
                                 "ss", project, before ? before : "~");

    return visit_batches(db, stmt, visit, arg, err) < 0 ? -1 : 0;
}

int retry_batches_running(struct db *db, retry_batch_visitor *visit, void *arg, struct error *err)
{
    struct stmt *stmt = db_query(db, err, BATCHES "WHERE status = 'running' ORDER BY id", "");

    return visit_batches(db, stmt, visit, arg, err) < 0 ? -1 : 0;
}

/* The retry `r` and its sub-agents, as `m`. */
#define RETRY_LINE                                                                         \
    "runs m INDEXED BY runs_by_family WHERE m.family = r.family AND m.id >= r.id AND "     \
    "(m.id = r.id OR (m.kind = 'child' AND EXISTS (SELECT 1 FROM events WHERE run = m.id " \
    "AND seq = 1 AND json_extract(data, '$.parent.ancestors[0]') = r.id)))"

int retry_batches_items(struct db *db, const char *batch, int64_t after, bool with_departures,
                        retry_item_visitor *visit, void *arg, struct error *err)
{
    scoped_stmt struct stmt *stmt = db_query(
        db, err,
        "SELECT position, i.run, retry, CASE WHEN error IS NOT NULL THEN 6 WHEN retry IS NULL "
        "THEN 0 WHEN r.status = 'cancelled' THEN 5 WHEN r.status = 'failed' OR "
        "now.cause IS NOT NULL THEN 4 WHEN r.status = 'succeeded' THEN 3 "
        "WHEN EXISTS (SELECT 1 FROM " RETRY_LINE
        " AND m.status = 'waiting' AND m.awaited_model IS NULL) THEN 2 ELSE 1 END, "
        "now.cause = (SELECT cause FROM run_results WHERE run = i.run), "
        "iif(?3 AND NOT will_ask, EXISTS (SELECT 1 FROM " RETRY_LINE
        " AND EXISTS (SELECT 1 FROM events WHERE run = m.id AND type = 'run.waiting' AND "
        "(json_extract(data, '$.cause') IS NOT NULL OR "
        "json_extract(data, '$.reason') = 'credential'))), 0), error, "
        "(SELECT concurrency_key FROM runs WHERE id = i.run) "
        "FROM retry_items i LEFT JOIN runs r ON r.id = retry "
        "LEFT JOIN run_results now ON now.run = retry "
        "WHERE batch = ?1 AND position > ?2 ORDER BY position",
        "sii", batch, after, (int64_t)with_departures);
    int found;

    while ((found = db_step(db, stmt, err)) > 0) {
        struct retry_item item = {
            db_int64(stmt, 0), db_text(stmt, 1), db_text(stmt, 2), (enum item_state)db_int(stmt, 3),
            db_int(stmt, 4),   db_int(stmt, 5),  db_text(stmt, 7)};
        if (item.state == ITEM_SKIPPED && db_json(stmt, 6, &item.error, err) < 0)
            return -1;
        int verdict = visit(arg, &item, err);
        if (verdict)
            return verdict < 0 ? -1 : 0;
    }
    return found;
}

int retry_batches_note(struct db *db, const char *batch, int64_t position, const char *retry,
                       struct json error, struct error *err)
{
    return db_run(db, err,
                  "UPDATE retry_items SET retry = ?, error = ? WHERE batch = ? AND position = ?",
                  "sjsi", retry, error, batch, position);
}

int retry_batches_set_next(struct db *db, const char *batch, int64_t next_us, struct error *err)
{
    return db_run(db, err, "UPDATE retry_batches SET next_us = ? WHERE id = ?", "is", next_us,
                  batch);
}

int retry_batches_end(struct db *db, const char *batch, const char *status, const char *author,
                      int64_t at, struct error *err)
{
    return db_run(db, err,
                  "UPDATE retry_batches SET status = ?, cancelled_by = ?, ended_at = ? "
                  "WHERE id = ? AND status = 'running'",
                  "ssis", status, author, at, batch);
}
