#include "storage/tables/agents.h"

#include "storage/db.h"

#define COLUMNS "name, version, author, at, definition"

int agents_put(struct db *db, const char *project, const struct agent_row *row, struct error *err)
{
    return db_run(
        db, err,
        "INSERT INTO agents (project, " COLUMNS ") SELECT ?5, ?1, "
        "coalesce((SELECT max(version) FROM agents WHERE project = ?5 AND name = ?1), 0) + 1, "
        "?2, ?3, ?4 WHERE ?4 != coalesce((SELECT definition FROM agents "
        "WHERE project = ?5 AND name = ?1 ORDER BY version DESC LIMIT 1), '')",
        "ssijs", row->name, row->author, row->at, row->definition, project);
}

/* Returns how many rows were visited. */
static int visit_rows(struct db *db, struct stmt *stmt, agent_visitor *visit, void *arg,
                      struct error *err)
{
    int more, count = 0;

    while ((more = db_step(db, stmt, err)) > 0) {
        struct agent_row row = {db_text(stmt, 0), db_int64(stmt, 1), db_text(stmt, 2),
                                db_int64(stmt, 3)};
        if (db_json(stmt, 4, &row.definition, err) < 0)
            return -1;
        count++;
        if (visit(arg, &row))
            break;
    }
    return more < 0 ? -1 : count;
}

int agents_get(struct db *db, const char *project, const char *name, int64_t version,
               agent_visitor *visit, void *arg, struct error *err)
{
    scoped_stmt struct stmt *stmt =
        db_query(db, err,
                 "SELECT " COLUMNS " FROM agents WHERE project = ?3 AND name = ?1 AND ?2 IN (0, "
                 "version) ORDER BY version DESC LIMIT 1",
                 "sis", name, version, project);
    int count = visit_rows(db, stmt, visit, arg, err);

    if (count == 0)
        return error_set(err, ERR_NOT_FOUND, "not_found", "there is no stored agent \"%.100s\"%s",
                         name, version ? " of that version" : "");
    return count < 0 ? -1 : 0;
}

int agents_list(struct db *db, const char *project, const char *after, agent_visitor *visit,
                void *arg, struct error *err)
{
    scoped_stmt struct stmt *stmt = db_scan(
        db, err,
        "SELECT " COLUMNS " FROM agents a WHERE project = ?1 AND name > ?2 AND NOT EXISTS "
        "(SELECT 1 FROM agents WHERE project = ?1 AND name = a.name AND version > a.version) "
        "ORDER BY name",
        "ss", project, after ? after : "");

    return visit_rows(db, stmt, visit, arg, err) < 0 ? -1 : 0;
}

int agents_delete(struct db *db, const char *project, const char *name, struct error *err)
{
    return db_run(db, err, "DELETE FROM agents WHERE project = ? AND name = ?", "ss", project,
                  name);
}
