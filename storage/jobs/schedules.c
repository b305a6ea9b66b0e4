#include "storage/jobs/schedules.h"

#include "base/mem.h"
#include "storage/db.h"
#include "storage/tables/files.h"

#define IS_REVOKED                                                                        \
    "EXISTS (SELECT 1 FROM keys WHERE (keys.project, keys.name) = (s.project, s.author) " \
    "AND revoked_at IS NOT NULL)"
#define SELECT_ROWS                                                                           \
    "SELECT project, name, author, handled_at, created_at, updated_at, revision, paused_by, " \
    "(SELECT CASE WHEN status IN ('queued', 'running', 'waiting') THEN id END FROM runs "     \
    "WHERE id = last_run), " IS_REVOKED ", definition, error FROM schedules s "
#define NAMED "project = ?1 AND name = ?2"
#define OURS HELD("project")
#define BY_DUE_TIME "schedules " INDEXED_BY("schedules_due")
#define ROW_KEY DIALECT("rowid", "project, name")
#define NEW_REVISION DIALECT("random()", "(random() * 9e18)::bigint")

/* Damage to one schedule must not stop the others. */
static struct json json_if_sound(struct stmt *stmt, int column)
{
    struct json value = {0};

    return *db_text(stmt, column) && db_json(stmt, column, &value, IGNORE_ERROR) == 0
               ? value
               : (struct json){0};
}

/* Returns how many it visited; or -1. */
static int visit_rows(struct db *db, struct stmt *stmt, schedule_visitor *visit, void *arg,
                      struct error *err)
{
    int more, count = 0;

    while ((more = db_step(db, stmt, err)) > 0) {
        const struct schedule_row row = {.project = db_text(stmt, 0),
                                         .name = db_text(stmt, 1),
                                         .author = db_text(stmt, 2),
                                         .handled_at = db_int64(stmt, 3),
                                         .created_at = db_int64(stmt, 4),
                                         .updated_at = db_int64(stmt, 5),
                                         .revision = db_int64(stmt, 6),
                                         .paused_by = db_text(stmt, 7),
                                         .unfinished_run = db_text(stmt, 8),
                                         .is_revoked = db_int(stmt, 9),
                                         .definition = json_if_sound(stmt, 10),
                                         .error = json_if_sound(stmt, 11)};
        int verdict = visit ? visit(arg, &row, err) : 0;
        count++;
        if (verdict)
            return verdict < 0 ? -1 : count;
    }
    return more < 0 ? -1 : count;
}

int schedules_get(struct db *db, const char *project, const char *name, schedule_visitor *visit,
                  void *arg, struct error *err)
{
    scoped_stmt struct stmt *stmt =
        db_query(db, err, SELECT_ROWS "WHERE " NAMED, "ss", project, name);
    int count = visit_rows(db, stmt, visit, arg, err);

    if (count == 0)
        return error_set(err, ERR_NOT_FOUND, "not_found", "there is no schedule called %.80s",
                         name);
    return count < 0 ? -1 : 0;
}

int schedules_check_project(struct db *db, const char *project, const char *name, struct error *err)
{
    return schedules_get(db, project, name, NULL, NULL, err);
}

int schedules_list(struct db *db, const char *project, const char *after, schedule_visitor *visit,
                   void *arg, struct error *err)
{
    scoped_stmt struct stmt *stmt =
        db_scan(db, err, SELECT_ROWS "WHERE project = ? AND name > ? ORDER BY name", "ss", project,
                after ? after : "");

    return visit_rows(db, stmt, visit, arg, err) < 0 ? -1 : 0;
}

int schedules_due(struct db *db, int64_t now, schedule_visitor *visit, void *arg, struct error *err)
{
    scoped_stmt struct stmt *stmt = db_query(
        db, err,
        SELECT_ROWS
        "WHERE (" ROW_KEY ") IN (SELECT " ROW_KEY " FROM " BY_DUE_TIME " WHERE " OURS
        " AND due_at <= ? ORDER BY row_number() OVER (PARTITION BY project ORDER BY due_at), "
        "due_at LIMIT 32)",
        "i", now);

    return visit_rows(db, stmt, visit, arg, err) < 0 ? -1 : 0;
}

int schedules_first_due(struct db *db, int64_t *due_at, struct error *err)
{
    scoped_stmt struct stmt *stmt = db_query(
        db, err,
        "SELECT due_at FROM schedules WHERE due_at IS NOT NULL AND " OURS " ORDER BY 1 LIMIT 1",
        "");
    int found = db_step(db, stmt, err);

    *due_at = found > 0 ? db_int64(stmt, 0) : INT64_MAX;
    return found < 0 ? -1 : 0;
}

int64_t schedules_count_failing(struct db *db, const char *project, struct error *err)
{
    scoped_stmt struct stmt *stmt =
        db_query(db, err,
                 "SELECT count(*) FROM schedules s WHERE project = coalesce(?, project) AND "
                 "paused_by IS NULL AND (error IS NOT NULL OR " IS_REVOKED ")",
                 "s", project);

    return db_step(db, stmt, err) < 0 ? -1 : db_int64(stmt, 0);
}

static int check_room(struct db *db, const struct schedule_row *row, struct error *err)
{
    scoped_stmt struct stmt *stmt =
        db_query(db, err, "SELECT count(*) FROM schedules WHERE project = ? AND name != ?", "ss",
                 row->project, row->name);

    if (db_step(db, stmt, err) < 0)
        return -1;
    return db_int(stmt, 0) < MAX_SCHEDULES
               ? 0
               : error_set(err, ERR_CONFLICT, "too_many_schedules",
                           "a project may have %d schedules; delete one first", MAX_SCHEDULES);
}

static int keep_files(struct db *db, const struct schedule_row *row, struct error *err)
{
    struct json inputs = json_get(json_get(row->definition, "run"), "inputs");

    if (db_run(db, err, "DELETE FROM schedule_files WHERE " NAMED, "ss", row->project, row->name) <
        0)
        return -1;
    json_each (input, inputs) {
        scoped_free char *digest = json_strdup(json_get(input, "file"));
        struct blob blob;
        if (digest &&
            (files_get(db, row->project, digest, &blob, err) < 0 ||
             db_run(db, err, "INSERT INTO schedule_files VALUES (?, ?, ?) ON CONFLICT DO NOTHING",
                    "sss", row->project, row->name, digest) < 0))
            return -1;
    }
    return 0;
}

int schedules_put(struct db *db, const struct schedule_row *row, int64_t now, struct error *err)
{
    if (check_room(db, row, err) < 0 || keep_files(db, row, err) < 0)
        return -1;
    return db_run(
        db, err,
        "INSERT INTO schedules VALUES (?1, ?2, ?3, ?6, ?6, " NEW_REVISION
        ", NULL, ?5, 0, NULL, NULL, ?4) "
        "ON CONFLICT (project, name) DO UPDATE SET author = ?3, definition = ?4, handled_at = ?5, "
        "updated_at = ?6, revision = excluded.revision, error = NULL, "
        "due_at = CASE WHEN schedules.paused_by IS NULL THEN 0 END",
        "sssjii", row->project, row->name, row->author, row->definition, row->handled_at, now);
}

int schedules_set_paused(struct db *db, const char *project, const char *name, const char *by,
                         int64_t now, struct error *err)
{
    return db_run(
        db, err,
        "UPDATE schedules SET paused_by = ?3, due_at = CASE WHEN ?3 IS NULL THEN 0 END, "
        "handled_at = CASE WHEN ?3 IS NULL AND ?4 > handled_at THEN ?4 ELSE handled_at END, "
        "revision = " NEW_REVISION " WHERE " NAMED " AND (paused_by IS NULL) != (?3 IS NULL)",
        "sssi", project, name, by, now);
}

int schedules_delete(struct db *db, const char *project, const char *name, struct error *err)
{
    return db_run(db, err, "DELETE FROM schedules WHERE " NAMED, "ss", project, name);
}

char *schedule_credentials_row(const char *project, const char *name)
{
    return xprintf("schedule %s %s", project, name);
}

int schedules_note(struct db *db, const char *project, const char *name,
                   const struct schedule_entry *entry, struct error *err)
{
    if (db_run(db, err,
               "INSERT INTO schedule_history (project, name, at, through, outcome, run, asker, "
               "error) VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
               "ssiisssj", project, name, entry->at, entry->through, entry->outcome, entry->run,
               entry->asker, entry->error) < 0 ||
        db_run(db, err,
               "DELETE FROM schedule_history WHERE " NAMED " AND number <= (SELECT number "
               "FROM schedule_history WHERE " NAMED " ORDER BY number DESC LIMIT 1 OFFSET ?3)",
               "ssi", project, name, (int64_t)SCHEDULE_HISTORY) < 0)
        return -1;
    if (!entry->run && !entry->error.text)
        return 0;
    return db_run(db, err,
                  "UPDATE schedules SET last_run = coalesce(?3, last_run), error = ?4 WHERE " NAMED,
                  "sssj", project, name, entry->run, entry->error);
}

int schedules_advance(struct db *db, const char *project, const char *name, int64_t handled_at,
                      int64_t due_at, struct json error, struct error *err)
{
    return db_run(db, err,
                  "UPDATE schedules SET handled_at = ?3, due_at = nullif(?4, 0), "
                  "error = coalesce(?5, error) WHERE " NAMED,
                  "ssiij", project, name, handled_at, due_at, error);
}

int schedules_history(struct db *db, const char *project, const char *name, int most,
                      void (*visit)(void *arg, const struct schedule_entry *entry), void *arg,
                      struct error *err)
{
    scoped_stmt struct stmt *stmt =
        db_query(db, err,
                 "SELECT at, through, outcome, run, asker, error FROM schedule_history "
                 "WHERE " NAMED " ORDER BY number DESC LIMIT ?3",
                 "ssi", project, name, (int64_t)most);
    int more;

    while ((more = db_step(db, stmt, err)) > 0)
        visit(arg, &(struct schedule_entry){db_int64(stmt, 0), db_int64(stmt, 1), db_text(stmt, 2),
                                            *db_text(stmt, 3) ? db_text(stmt, 3) : NULL,
                                            *db_text(stmt, 4) ? db_text(stmt, 4) : NULL,
                                            json_if_sound(stmt, 5)});
    return more;
}
