#include "storage/tables/findings.h"

#include "base/mem.h"
#include "storage/db.h"
#include "storage/index/search.h"

static int count_of_run(struct db *db, const char *run, struct error *err)
{
    scoped_stmt struct stmt *stmt =
        db_query(db, err, "SELECT count(*) FROM findings WHERE run = ?", "s", run);

    return db_step(db, stmt, err) < 0 ? -1 : db_int(stmt, 0);
}

int findings_insert(struct db *db, const struct finding *finding, int most, struct error *err)
{
    int count = count_of_run(db, finding->run, err);

    if (count >= most)
        return error_set(err, ERR_CONFLICT, "too_many_findings", "a run can have %d findings",
                         most);
    if (count < 0 ||
        db_run(db, err,
               "INSERT INTO findings (id, run, step, author, at, text, project) "
               "SELECT ?1, ?2, nullif(?3, 0), ?4, ?5, ?6, project FROM runs WHERE id = ?2",
               "ssisis", finding->id, finding->run, finding->step, finding->author, finding->at,
               finding->text) < 0)
        return -1;
    return search_add_finding(db, finding->id, finding->text, err) < 0
               ? -1
               : search_refresh_findings(db, finding->run, err);
}

#define IN_PROJECT UNINDEXED("project") " = ?4"
#define PAGE_START NUMBER_OF("findings WHERE id = ?3 AND " IN_PROJECT)
#define ITS_FINDING LOOK_UP("findings", "findings", "number = found.rowid")

int findings_list(struct db *db, const struct finding_filter *filter, finding_visitor *visit,
                  void *arg, struct error *err)
{
    scoped_free char *match = filter->search ? search_query(db, filter->search, err) : NULL;
    const char *order = match ? "found.rowid" : "number";
    scoped_free char *sql =
        xprintf("SELECT id, run, step, author, at, findings.text FROM %s WHERE %s < " PAGE_START
                " AND %s ORDER BY %s DESC",
                match ? MATCHING_FINDINGS ITS_FINDING : "findings", order,
                filter->run ? "run = ?1 AND " IN_PROJECT : "project = ?4", order);
    int more;

    if (filter->search && !match)
        return -1;
    scoped_stmt struct stmt *stmt =
        db_scan(db, err, sql, "ssss", filter->run, match, filter->before, filter->project);
    while ((more = db_step(db, stmt, err)) > 0)
        if (visit(arg, &(struct finding){db_text(stmt, 0), db_text(stmt, 1), db_int64(stmt, 2),
                                         db_text(stmt, 3), db_int64(stmt, 4), db_text(stmt, 5)}))
            return 0;
    return more;
}
