#include "storage/tables/removal.h"

#include "base/mem.h"
#include "storage/db.h"
#include "storage/tables/journal.h"

#include <stdio.h>
#include <string.h>

#define OURS HELD("project")
#define MEMBERS "(SELECT id FROM runs WHERE family = ?1)"
#define BY_FAMILY "runs " INDEXED_BY("runs_by_family")
#define UNFINISHED "status IN ('queued', 'running', 'waiting')"
/* A damaged run ended when that was found, which its events do not show. */
#define LAST_CHANGE                                                                        \
    DIALECT("max", "greatest")                                                             \
    "(coalesce((SELECT at FROM events WHERE run = runs.id ORDER BY seq DESC LIMIT 1), 0)," \
    " coalesce((SELECT at FROM imports WHERE run = runs.id), 0),"                          \
    " coalesce((SELECT ended_at FROM damaged_runs " THEN_JOIN " run_results USING (run)"   \
    "           WHERE run = runs.id), 0))"

/* Every table with a column `run`. test_retention.py holds this to the schema. */
static const char *const run_tables[] = {
    "events",           "seals",
    "idempotency_keys", "promotions",
    "findings",         "imports",
    "run_heads",        "run_blobs",
    "run_labels",       "outbox",
    "run_steps",        "run_calls",
    "outlines",         "unindexed",
    "ledger_waits",     "restored_runs",
    "run_turns",        "run_earlier_events",
    "damaged_runs",     "run_results",
    "run_tags",         "dismissals",
    "retry_items",      "credentials",
    "schedule_history", "mcp_calls",
    "e2b_sandboxes",    "chats",
};

int removal_note_blobs(struct db *db, const char *run, const char *type, struct json data,
                       struct error *err)
{
    bool created = strcmp(type, "run.created") == 0;

    if (!created && strcmp(type, "step.finished") != 0)
        return 0;
    struct json items = json_get(data, created ? "inputs" : "artifacts");
    for (struct json item = {0}; json_next(items, NULL, &item);) {
        scoped_free char *digest = json_strdup(json_get(item, "digest"));
        if (digest && db_run(db, err, "INSERT INTO run_blobs VALUES (?, ?) ON CONFLICT DO NOTHING",
                             "ss", run, digest) < 0)
            return -1;
    }
    return 0;
}

int removal_require_ended(struct db *db, const char *family, struct error *err)
{
    scoped_stmt struct stmt *stmt = db_query(
        db, err,
        "SELECT id FROM " BY_FAMILY " WHERE family = ? AND " UNFINISHED " ORDER BY id LIMIT 1", "s",
        family);
    int found = db_step(db, stmt, err);

    return found <= 0 ? found
                      : error_set(err, ERR_CONFLICT, "family_busy",
                                  "%s has not ended; cancel it, or wait", db_text(stmt, 0));
}

int removal_require_known(struct db *db, const char *family, struct error *err)
{
    scoped_buf struct buf sql = {0};
    int found;

    buf_puts(&sql, "SELECT DISTINCT run FROM events WHERE run IN " MEMBERS " AND (type NOT IN (''");
    for (const char *const *name = event_type_names; *name; name++)
        buf_printf(&sql, ", '%s'", *name);
    buf_puts(&sql, ") OR (substr(data, 1, 10) = '{\"format\":' AND substr(data, 11, 2) != '1,'))");
    scoped_stmt struct stmt *stmt = db_query(db, err, sql.data, "s", family);
    while ((found = db_step(db, stmt, err)) > 0) {
        scoped_record struct record *record = journal_load_lean(db, db_text(stmt, 0), err);
        if (!record && (error_is_too_new(err) || error_is_ours(err)))
            return -1;
    }
    return found;
}

static int check_members(struct db *db, const struct removal *removal, run_id_visitor *visit,
                         void *arg, struct error *err)
{
    scoped_stmt struct stmt *stmt =
        db_query(db, err, "SELECT id, " LAST_CHANGE " FROM runs WHERE family = ? ORDER BY id", "s",
                 removal->family);
    int found, count = 0;

    for (; (found = db_step(db, stmt, err)) > 0; count++) {
        if (removal->before_ms && db_int64(stmt, 1) >= removal->before_ms)
            return error_set(err, ERR_CONFLICT, "family_busy", "%s is too recent",
                             db_text(stmt, 0));
        visit(arg, db_text(stmt, 0));
    }
    if (found < 0)
        return -1;
    if (count == 0)
        return error_set(err, ERR_NOT_FOUND, "not_found", "the run has been deleted");
    if (count > 1 && removal->only_alone)
        return error_set(err, ERR_CONFLICT, "has_family",
                         "the run is one of a family of %d, which can only be deleted whole; to do "
                         "that, give ?family=true (or --family)",
                         count);
    return 0;
}

int removal_delete(struct db *db, const struct removal *removal, run_id_visitor *visit, void *arg,
                   struct error *err)
{
    if (removal_require_ended(db, removal->family, err) < 0 ||
        check_members(db, removal, visit, arg, err) < 0)
        return -1;
    for (size_t i = 0; i < countof(run_tables); i++) {
        scoped_free char *sql = xprintf("DELETE FROM %s WHERE run IN " MEMBERS, run_tables[i]);
        if (db_run(db, err, sql, "s", removal->family) < 0)
            return -1;
    }
    if (db_is_shared(db) &&
        (db_run(db, err, "DELETE FROM late_writes WHERE family = ?", "s", removal->family) < 0 ||
         db_run(db, err, "DELETE FROM transfer_damage WHERE owner = ?1 OR owner IN " MEMBERS, "s",
                removal->family) < 0))
        return -1;
    if (db_run(db, err, "DELETE FROM checkpoints WHERE family = ?", "s", removal->family) < 0 ||
        db_run(db, err, "DELETE FROM ledger WHERE family = ?", "s", removal->family) < 0 ||
        db_run(db, err, "DELETE FROM ledger_holds WHERE line IN " MEMBERS, "s", removal->family) <
            0 ||
        db_run(db, err,
               "DELETE FROM run_search WHERE rowid IN (SELECT number FROM runs WHERE family = ?)",
               "s", removal->family) < 0)
        return -1;
    return db_run(db, err, "DELETE FROM runs WHERE family = ?", "s", removal->family);
}

int removal_find_expired(struct db *db, int64_t before_ms, char cursor[ID_SIZE],
                         run_id_visitor *visit, void *arg, struct error *err)
{
    scoped_free char *after = xstrdup(cursor);
    scoped_stmt struct stmt *stmt = db_query(
        db, err,
        "SELECT family, count(*) FILTER (WHERE " UNFINISHED " OR " LAST_CHANGE " >= ?) "
        "FROM runs WHERE family > ? AND " OURS " GROUP BY family ORDER BY family LIMIT 256",
        "is", before_ms, after);
    int found, count = 0;

    for (; (found = db_step(db, stmt, err)) > 0; count++) {
        snprintf(cursor, ID_SIZE, "%s", db_text(stmt, 0));
        if (!db_int(stmt, 1))
            visit(arg, cursor);
    }
    return found < 0 ? -1 : count;
}

int removal_blob_use(struct db *db, const char *digest, struct error *err)
{
    scoped_stmt struct stmt *stmt =
        db_query(db, err,
                 "SELECT EXISTS (SELECT 1 FROM run_blobs WHERE digest = ?1) OR"
                 "       EXISTS (SELECT 1 FROM schedule_files WHERE digest = ?1) OR"
                 "       EXISTS (SELECT 1 FROM checkpoint_parts WHERE digest = ?1),"
                 "       EXISTS (SELECT 1 FROM files WHERE digest = ?1),"
                 "       EXISTS (SELECT 1 FROM released_blobs WHERE digest = ?1)",
                 "s", digest);

    if (db_step(db, stmt, err) < 0)
        return -1;
    if (db_int(stmt, 0))
        return BLOB_NAMED;
    if (db_int(stmt, 1))
        return BLOB_UPLOADED;
    return db_int(stmt, 2) ? BLOB_RELEASED : BLOB_STRAY;
}

int removal_forget_upload(struct db *db, const char *digest, struct error *err)
{
    return db_run(db, err, "DELETE FROM files WHERE digest = ?", "s", digest);
}

int removal_forget_release(struct db *db, const char *digest, struct error *err)
{
    return db_run(db, err, "DELETE FROM released_blobs WHERE digest = ?", "s", digest);
}
