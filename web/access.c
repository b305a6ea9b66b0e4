#include "web/access.h"

#include "storage/tables/journal.h"
#include "storage/tables/runs.h"

int access_run(struct db *db, const struct caller *caller, const char *id, struct error *err)
{
    return runs_check_project(db, caller->project, id, err);
}

struct record *access_record(struct db *db, const struct caller *caller, const char *id,
                             struct error *err)
{
    return access_run(db, caller, id, err) < 0 ? NULL : journal_load(db, id, err);
}

int access_view(struct db *db, const struct caller *caller, view_function *view,
                struct view_query query, struct buf *out, struct error *err)
{
    query.author = caller->name;
    query.project = caller->project;
    if (query.run && access_run(db, caller, query.run, err) < 0)
        return -1;
    return view(db, &query, out, err);
}
