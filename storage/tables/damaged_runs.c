#include "storage/tables/damaged_runs.h"

#include "base/json/fields.h"
#include "base/json/write.h"
#include "storage/db.h"
#include "storage/tables/failures.h"
#include "storage/tables/runs.h"

#include <stdio.h>

#define OURS HELD("project")
#define BY_FAMILY "runs " INDEXED_BY("runs_by_family")
#define UNFINISHED "status IN ('queued', 'running', 'waiting')"

/* Absent if the head is damaged too. */
static struct json head_member(struct stmt *stmt, int column, const char *name)
{
    struct json head;

    return db_json(stmt, column, &head, IGNORE_ERROR) == 0 ? json_get(head, name)
                                                           : (struct json){0};
}

int damaged_runs_check_end(struct db *db, const struct record *record, struct error *err)
{
    int64_t known = 0;

    for (int i = record->earlier.calls; i < record->call_count; i++)
        known += *record->calls[i]->effect_id || *record->calls[i]->sub_agent;
    scoped_stmt struct stmt *stmt =
        db_query(db, err,
                 "SELECT count(*) > ?3 FROM run_calls "
                 "WHERE run = ?1 AND number > ?2 AND (effect_id != '' OR sub_agent != '')",
                 "sii", record->id, (int64_t)record->earlier.calls, known);
    if (db_step(db, stmt, err) < 0)
        return -1;
    return db_int(stmt, 0) ? event_damaged(record->id, record->event_count + 1, "is missing", err)
                           : 0;
}

/* The row may be damaged too. */
static int fail_in_index(struct db *db, const char *run, const struct error *why, int64_t now,
                         struct error *err)
{
    scoped_stmt struct stmt *stmt =
        db_query(db, err,
                 "SELECT state, kind NOT IN ('child', 'replay'), head "
                 "FROM runs LEFT JOIN run_heads ON run = id WHERE id = ? AND " UNFINISHED,
                 "s", run);
    scoped_buf struct buf state = {0};
    struct json old;
    int found = db_step(db, stmt, err);

    if (found <= 0)
        return found;
    json_open(&state, NULL, '{');
    if (db_json(stmt, 0, &old, IGNORE_ERROR) == 0)
        json_put_members(&state, old,
                         FIELDS("status", "error", "waiting", "sandbox_delay", "finished_at"));
    json_put_str(&state, "status", "failed");
    json_put_null(&state, "waiting");
    json_put_time(&state, "finished_at", now);
    json_open(&state, "error", '{');
    json_put_str(&state, "code", why->code);
    json_put_str(&state, "message", why->message);
    json_put_null(&state, "step");
    json_close(&state, '}');
    json_close(&state, '}');
    struct run_result result = {.ended_at = now};
    /* As run_result_of() has it, which needs the journal. */
    result.counted = result.failure =
        db_int(stmt, 1) && !json_present(head_member(stmt, 2, "trial"));
    snprintf(result.run, sizeof(result.run), "%s", run);
    snprintf(result.cause, sizeof(result.cause), "%s", why->code);
    db_release(&stmt);
    if (runs_update(db, &(struct run_row){.id = run, .status = "failed", .state = json_of(&state)},
                    err) < 0)
        return -1;
    return failures_add_result(db, &result, err);
}

static int find_parent(struct db *db, const char *run, const char *family, char parent[ID_SIZE],
                       struct error *err)
{
    scoped_stmt struct stmt *head =
        db_query(db, err, "SELECT head FROM run_heads WHERE run = ?", "s", run);
    char named[ID_SIZE];
    int found = db_step(db, head, err);

    *parent = '\0';
    if (found <= 0)
        return found;
    scoped_stmt struct stmt *stmt =
        db_query(db, err, "SELECT id FROM runs WHERE id = ? AND family = ? AND " UNFINISHED, "ss",
                 json_copy(head_member(head, 0, "parent"), named, sizeof(named)), family);
    found = db_step(db, stmt, err);
    snprintf(parent, ID_SIZE, "%s", found > 0 ? db_text(stmt, 0) : "");
    return found < 0 ? -1 : 0;
}

int damaged_runs_add(struct db *db, const char *run, const struct error *why, int64_t now,
                     char parent[ID_SIZE], struct error *err)
{
    struct run_brief brief;

    if (runs_brief(db, run, &brief, err) < 0 || fail_in_index(db, run, why, now, err) < 0 ||
        db_run(db, err, "INSERT INTO damaged_runs VALUES (?, ?) ON CONFLICT DO NOTHING", "ss", run,
               brief.family) < 0 ||
        db_run(db, err, "DELETE FROM credentials WHERE run = ?", "s", run) < 0 ||
        db_run(db, err, "DELETE FROM ledger_waits WHERE run = ?", "s", run) < 0 ||
        db_run(db, err, "UPDATE ledger SET flight_run = NULL WHERE family = ? AND flight_run = ?",
               "ss", brief.family, run) < 0)
        return -1;
    return find_parent(db, run, brief.family, parent, err);
}

int damaged_runs_find_orphans(struct db *db,
                              void (*visit)(void *arg, const char *run, const char *parent),
                              void *arg, struct error *err)
{
    scoped_stmt struct stmt *stmt = db_scan(
        db, err,
        "SELECT id, d.run, head FROM damaged_runs d " THEN_JOIN " " BY_FAMILY
        " USING (family) " THEN_JOIN " run_heads h ON h.run = id WHERE " UNFINISHED " AND " OURS,
        "");
    int found;

    while ((found = db_step(db, stmt, err)) > 0)
        if (json_is(head_member(stmt, 2, "parent"), db_text(stmt, 1)))
            visit(arg, db_text(stmt, 0), db_text(stmt, 1));
    return found;
}
