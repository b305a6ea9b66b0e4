#include "storage/fronts/e2b_sandboxes.h"

#include "storage/db.h"

#include <stdio.h>

#define OURS HELD("project")
#define COLUMNS "run, project, template, author, ends_at, "
/* In the words of the index e2b_sandboxes_ending. */
#define WILL_END DIALECT("NOT paused AND NOT auto_pause", "paused = 0 AND auto_pause = 0")
/* Takes the time and the project. */
#define SELECT_ALIVE                                                                              \
    "SELECT " COLUMNS "paused != 0 OR ends_at <= ?1, auto_pause FROM e2b_sandboxes "              \
    "WHERE project = ?2 AND (paused != 0 OR auto_pause != 0 OR ends_at > ?1) AND (SELECT status " \
    "FROM runs WHERE id = e2b_sandboxes.run) IN ('queued', 'running', 'waiting') AND "

int e2b_sandboxes_put(struct db *db, const struct e2b_sandbox *sandbox, struct error *err)
{
    return db_run(db, err,
                  "INSERT INTO e2b_sandboxes VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7) "
                  "ON CONFLICT (run) DO UPDATE SET project = ?2, template = ?3, author = ?4, "
                  "ends_at = ?5, paused = ?6, auto_pause = ?7",
                  "ssssiii", sandbox->run, sandbox->project, sandbox->template, sandbox->author,
                  sandbox->ends_at, (int64_t)sandbox->paused, (int64_t)sandbox->auto_pause);
}

int e2b_sandboxes_delete(struct db *db, const char *run, struct error *err)
{
    return db_run(db, err, "DELETE FROM e2b_sandboxes WHERE run = ?", "s", run);
}

/* Returns whether the visitor stopped; or -1. */
static int visit_rows(struct db *db, struct stmt *stmt, e2b_sandbox_visitor *visit, void *arg,
                      struct error *err)
{
    int status;

    while ((status = db_step(db, stmt, err)) > 0) {
        struct e2b_sandbox row = {
            .ends_at = db_int64(stmt, 4), .paused = db_int(stmt, 5), .auto_pause = db_int(stmt, 6)};
        snprintf(row.run, sizeof(row.run), "%s", db_text(stmt, 0));
        snprintf(row.project, sizeof(row.project), "%s", db_text(stmt, 1));
        snprintf(row.template, sizeof(row.template), "%s", db_text(stmt, 2));
        snprintf(row.author, sizeof(row.author), "%s", db_text(stmt, 3));
        status = visit(arg, &row, err);
        if (status != 0)
            break;
    }
    return status;
}

static int copy_row(void *arg, const struct e2b_sandbox *sandbox, struct error *err)
{
    *(struct e2b_sandbox *)arg = *sandbox;
    return 1;
}

int e2b_sandboxes_get(struct db *db, const char *project, const char *run, int64_t now,
                      struct e2b_sandbox *sandbox, struct error *err)
{
    scoped_stmt struct stmt *stmt =
        db_query(db, err, SELECT_ALIVE "run = ?3", "iss", now, project, run);
    int found = visit_rows(db, stmt, copy_row, sandbox, err);

    if (found == 0)
        return error_set(err, ERR_NOT_FOUND, "sandbox_not_found", "The sandbox %.80s was not found",
                         run);
    return found < 0 ? -1 : 0;
}

int e2b_sandboxes_list(struct db *db, const char *project, const char *after, bool oldest_first,
                       int64_t now, e2b_sandbox_visitor *visit, void *arg, struct error *err)
{
    scoped_stmt struct stmt *stmt =
        db_scan(db, err,
                oldest_first ? SELECT_ALIVE "run > coalesce(?3, '') ORDER BY run"
                             : SELECT_ALIVE "run < coalesce(?3, '~') ORDER BY run DESC",
                "iss", now, project, after);

    return visit_rows(db, stmt, visit, arg, err) < 0 ? -1 : 0;
}

int e2b_sandboxes_ending(struct db *db, e2b_sandbox_visitor *visit, void *arg, struct error *err)
{
    scoped_stmt struct stmt *stmt =
        db_scan(db, err,
                "SELECT " COLUMNS "paused, auto_pause FROM e2b_sandboxes "
                "WHERE " WILL_END " AND " OURS " ORDER BY ends_at, run",
                "");

    return visit_rows(db, stmt, visit, arg, err) < 0 ? -1 : 0;
}
