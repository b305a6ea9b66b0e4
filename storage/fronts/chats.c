#include "storage/fronts/chats.h"

#include "storage/db.h"

#include <stdio.h>

/* For so long after its run has ended, a reply waits to be asked for again. An SDK that never sees
 * its connection end retries only at its own timeout, which is ten minutes unless set. */
#define KEPT_MS ((int64_t)3600 * 1000)

int chats_add(struct db *db, const char *run, const char *identity, const char *server,
              struct error *err)
{
    return db_run(db, err, "INSERT INTO chats VALUES (?, ?, ?, 0)", "sss", run, identity, server);
}

int chats_take(struct db *db, const char *identity, const char *server, bool is_retry, int64_t now,
               char run[ID_SIZE], struct error *err)
{
    /* Of equal requests that were cut off together, each retry gets a run of its own. Failing one
     * such, it is taken for the retry of the request that came or left last. */
    scoped_stmt struct stmt *stmt = db_query(
        db, err,
        "UPDATE chats SET server = ?2 WHERE run = (SELECT run FROM chats JOIN runs ON id = run "
        "LEFT JOIN run_results USING (run) WHERE identity = ?1 AND coalesce(ended_at, ?4) > ?5 "
        "AND (?3 != 0 OR (server != ?2 AND client_left = 0)) "
        "ORDER BY server = ?2 OR client_left != 0, "
        "CASE client_left WHEN 0 THEN runs.at ELSE coalesce(ended_at, ?4) END DESC LIMIT 1) "
        "RETURNING run",
        "ssiii", identity, server, (int64_t)is_retry, now, now - KEPT_MS);
    int found = db_step(db, stmt, err);

    if (found > 0)
        snprintf(run, ID_SIZE, "%s", db_text(stmt, 0));
    return found;
}

int chats_release(struct db *db, const char *run, bool client_left, struct error *err)
{
    return db_run(db, err, "UPDATE chats SET server = '', client_left = ? WHERE run = ?", "is",
                  (int64_t)client_left, run);
}

int chats_delete(struct db *db, const char *run, struct error *err)
{
    return db_run(db, err, "DELETE FROM chats WHERE run = ?", "s", run);
}
