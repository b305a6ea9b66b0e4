#include "storage/index/callbacks.h"

#include "base/json/write.h"
#include "storage/db.h"

#include <stdio.h>

#define EXTRACTED "iif(json_valid(data), json_extract(data, '$.digest'), NULL)"
#define DIGEST DIALECT(EXTRACTED, "callback_digest(data)")
#define OPENINGS "events " INDEXED_BY("events_by_callback") LOOK_UP("runs", "runs", "id = run")

int callbacks_find(struct db *db, const char *digest, struct callback_target *target,
                   struct error *err)
{
    /* Only in the family that had it first, since an imported journal can claim any. */
    scoped_stmt struct stmt *stmt =
        db_query(db, err,
                 "WITH openers AS (SELECT id, project, family, status, number, data FROM " OPENINGS
                 "WHERE type = 'callback.opened' AND kind != 'replay' AND " DIGEST " = ?) "
                 "SELECT id, project, data FROM openers "
                 "WHERE family = (SELECT family FROM openers ORDER BY number LIMIT 1) "
                 "ORDER BY status IN ('queued', 'running', 'waiting') DESC, number DESC "
                 "LIMIT 1",
                 "s", digest);
    int found = db_step(db, stmt, err);
    struct json data;

    if (found == 0)
        return error_set(err, ERR_NOT_FOUND, "not_found", "there is no such callback");
    if (found < 0 || db_json(stmt, 2, &data, err) < 0)
        return -1;
    snprintf(target->run, sizeof(target->run), "%s", db_text(stmt, 0));
    snprintf(target->project, sizeof(target->project), "%s", db_text(stmt, 1));
    json_put(&target->name, NULL, json_get(data, "name"));
    target->keep_equal = json_true(json_get(data, "keep_equal"));
    return 0;
}
