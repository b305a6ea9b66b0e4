#include "storage/index/wake_times.h"

#include "storage/db.h"

#include <stdio.h>

#define OF_PROJECT                                                                            \
    "SELECT wake_at, number, id FROM runs INDEXED BY runs_by_wake_at WHERE project = ?1 AND " \
    "sign(priority) = ?4 AND "

int wake_times_after(struct db *db, const char *project, int band, struct wake_place after,
                     struct wake_time *found, int most, struct error *err)
{
    /* In two parts, since a row value would not search by `number` among runs of the same time. */
    scoped_stmt struct stmt *stmt =
        db_query(db, err,
                 OF_PROJECT "wake_at = ?2 AND number > ?3 UNION ALL " OF_PROJECT
                            "wake_at > ?2 ORDER BY 1, 2",
                 "siii", project, after.at, after.number, (int64_t)band);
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
    scoped_stmt struct stmt *stmt = db_query(
        db, err,
        "WITH RECURSIVE projects (name) AS (SELECT '' UNION ALL SELECT (SELECT min(project) "
        "FROM runs INDEXED BY runs_by_wake_at WHERE project > name AND wake_at IS NOT NULL) "
        "FROM projects WHERE name IS NOT NULL) SELECT name FROM projects WHERE name != ''",
        "");
    int more;

    while ((more = db_step(db, stmt, err)) > 0)
        visit(arg, db_text(stmt, 0));
    return more;
}
