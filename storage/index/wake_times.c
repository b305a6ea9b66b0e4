#include "storage/index/wake_times.h"

#include "storage/db.h"

#include <stdio.h>

#define BY_WAKE_TIME "runs " INDEXED_BY("runs_by_wake_at")
#define OF_PROJECT                                  \
    "SELECT wake_at, number, id FROM " BY_WAKE_TIME \
    " WHERE project = ?1 AND sign(priority) = ?4 AND "

/* In two parts, since with a row value SQLite would not search by `number` among runs of the same
 * time. */
static const char in_two_parts[] = OF_PROJECT "wake_at = ?2 AND number > ?3 UNION ALL " OF_PROJECT
                                              "wake_at > ?2 ORDER BY 1, 2 LIMIT ?5";
static const char by_row_value[] =
    OF_PROJECT "wake_at >= ?2 AND (wake_at, number) > (?2, ?3) ORDER BY 1, 2 LIMIT ?5";

int wake_times_after(struct db *db, const char *project, int band, struct wake_place after,
                     struct wake_time *found, int most, struct error *err)
{
    scoped_stmt struct stmt *stmt =
        db_query(db, err, db_is_shared(db) ? by_row_value : in_two_parts, "siiii", project,
                 after.at, after.number, (int64_t)band, (int64_t)most);
    int count = 0, more = 0;

    for (; count < most && (more = db_step(db, stmt, err)) > 0; count++) {
        found[count].place = (struct wake_place){db_int64(stmt, 0), db_int64(stmt, 1)};
        snprintf(found[count].run, ID_SIZE, "%s", db_text(stmt, 2));
    }
    return more < 0 ? -1 : count;
}

int wake_times_projects(struct db *db, void (*visit)(void *arg, const char *project), void *arg,
                        struct error *err)
{
    scoped_stmt struct stmt *stmt =
        db_query(db, err,
                 "WITH RECURSIVE projects (name) AS (SELECT min(project) FROM " BY_WAKE_TIME
                 " WHERE wake_at IS NOT NULL "
                 "UNION ALL SELECT (SELECT min(project) FROM " BY_WAKE_TIME
                 " WHERE project > name AND wake_at IS NOT NULL) "
                 "FROM projects WHERE name IS NOT NULL) SELECT name FROM projects WHERE name != ''",
                 "");
    int more;

    while ((more = db_step(db, stmt, err)) > 0)
        visit(arg, db_text(stmt, 0));
    return more;
}
