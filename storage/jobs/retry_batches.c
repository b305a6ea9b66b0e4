#include "storage/jobs/retry_batches.h"

#include "storage/db.h"

#include <stdio.h>
#include <string.h>

#define OURS HELD("project")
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
                 "(status = 'running' OR ? = 0) ORDER BY id DESC LIMIT 1",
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
    struct stmt *stmt = db_scan(db, err, BATCHES "WHERE project = ? AND id < ? ORDER BY id DESC",
                                "ss", project, before ? before : "~");

    return visit_batches(db, stmt, visit, arg, err) < 0 ? -1 : 0;
}

int retry_batches_running(struct db *db, retry_batch_visitor *visit, void *arg, struct error *err)
{
    struct stmt *stmt =
        db_query(db, err, BATCHES "WHERE status = 'running' AND " OURS " ORDER BY id", "");

    return visit_batches(db, stmt, visit, arg, err) < 0 ? -1 : 0;
}

/* The retry `r` and its family's later sub-agents, as `m`. Their journals say whose those are. */
#define LATER_KIN "runs m " INDEXED_BY("runs_by_family")
#define IS_LATER_KIN "m.family = r.family AND m.id >= r.id AND (m.id = r.id OR m.kind = 'child')"
#define WAITS "m.status = 'waiting' AND m.awaited_model IS NULL"

/* Whether the run is the retry, or a sub-agent under it; or -1. */
static int is_in_line(struct db *db, const char *run, const char *retry, struct error *err)
{
    struct json created;

    if (strcmp(run, retry) == 0)
        return 1;
    scoped_stmt struct stmt *stmt =
        db_query(db, err, "SELECT data FROM events WHERE run = ? AND seq = 1", "s", run);
    int found = db_step(db, stmt, err);
    if (found <= 0)
        return found;
    return db_json(stmt, 0, &created, IGNORE_ERROR) == 0 &&
           json_is(json_at(json_get(json_get(created, "parent"), "ancestors"), 0), retry);
}

static int line_waits(struct db *db, const char *retry, struct error *err)
{
    scoped_stmt struct stmt *stmt = db_query(db, err,
                                             "SELECT m.id FROM runs r " THEN_JOIN " " LATER_KIN
                                             " ON " IS_LATER_KIN " WHERE r.id = ? AND " WAITS,
                                             "s", retry);
    int found;

    while ((found = db_step(db, stmt, err)) > 0)
        if ((found = is_in_line(db, db_text(stmt, 0), retry, err)) != 0)
            break;
    return found;
}

static bool is_departure(struct stmt *stmt, int column)
{
    struct json wait;

    return db_json(stmt, column, &wait, IGNORE_ERROR) == 0 &&
           (json_present(json_get(wait, "cause")) ||
            json_is(json_get(wait, "reason"), "credential"));
}

static int line_departed(struct db *db, const char *retry, struct error *err)
{
    scoped_stmt struct stmt *stmt =
        db_scan(db, err,
                "SELECT m.id, e.data FROM runs r " THEN_JOIN " " LATER_KIN " ON " IS_LATER_KIN
                " " THEN_JOIN " events e ON e.run = m.id WHERE r.id = ? AND e.type = 'run.waiting'",
                "s", retry);
    int found;

    while ((found = db_step(db, stmt, err)) > 0)
        if (is_departure(stmt, 1) && (found = is_in_line(db, db_text(stmt, 0), retry, err)) != 0)
            break;
    return found;
}

/* The row says only that the retry's line may wait, or may have departed. */
static int read_item(struct db *db, struct stmt *stmt, struct retry_item *item, struct error *err)
{
    *item = (struct retry_item){db_int64(stmt, 0), db_text(stmt, 1),
                                db_text(stmt, 2),  (enum item_state)db_int(stmt, 3),
                                db_int(stmt, 4),   .key = db_text(stmt, 7)};
    int waits = item->state == ITEM_WAITING ? line_waits(db, item->retry, err) : 0;
    int departed = waits >= 0 && db_int(stmt, 5) ? line_departed(db, item->retry, err) : 0;

    if (waits < 0 || departed < 0)
        return -1;
    if (item->state == ITEM_WAITING && !waits)
        item->state = ITEM_RUNNING;
    item->departed = departed;
    return item->state == ITEM_SKIPPED ? db_json(stmt, 6, &item->error, err) : 0;
}

int retry_batches_items(struct db *db, const char *batch, int64_t after, bool with_departures,
                        retry_item_visitor *visit, void *arg, struct error *err)
{
    scoped_stmt struct stmt *stmt = db_scan(
        db, err,
        "SELECT position, i.run, retry, CASE WHEN error IS NOT NULL THEN 6 WHEN retry IS NULL "
        "THEN 0 WHEN r.status = 'cancelled' THEN 5 WHEN r.status = 'failed' OR "
        "now.cause IS NOT NULL THEN 4 WHEN r.status = 'succeeded' THEN 3 "
        "WHEN EXISTS (SELECT 1 FROM " LATER_KIN " WHERE " IS_LATER_KIN " AND " WAITS
        ") THEN 2 ELSE 1 END, "
        "now.cause = (SELECT cause FROM run_results WHERE run = i.run), "
        "CASE WHEN ?3 != 0 AND will_ask = 0 THEN EXISTS (SELECT 1 FROM " LATER_KIN
        " WHERE " IS_LATER_KIN
        " AND EXISTS (SELECT 1 FROM events WHERE run = m.id AND type = 'run.waiting')) END, "
        "error, (SELECT concurrency_key FROM runs WHERE id = i.run) "
        "FROM retry_items i LEFT JOIN runs r ON r.id = retry "
        "LEFT JOIN run_results now ON now.run = retry "
        "WHERE batch = ?1 AND position > ?2 ORDER BY position",
        "sii", batch, after, (int64_t)with_departures);
    int found;

    while ((found = db_step(db, stmt, err)) > 0) {
        struct retry_item item;
        int verdict = read_item(db, stmt, &item, err) < 0 ? -1 : visit(arg, &item, err);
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
