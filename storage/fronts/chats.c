#include "storage/fronts/chats.h"

#include "storage/db.h"

#include <stdio.h>

/* For so long after its run has ended, a reply waits to be asked for again. An SDK that never sees
 * its connection end retries only at its own timeout, which is ten minutes unless set. */
#define KEPT_MS ((int64_t)3600 * 1000)

int chats_add(struct db *db, const char *run, const char *identity, const char *server,
              struct error *err)
{
    return db_run(db, err, "INSERT INTO chats VALUES (?, ?, ?, 0, 0)", "sss", run, identity,
                  server);
}

int chats_take(struct db *db, const char *identity, const char *server, bool is_retry, int64_t now,
               struct chat_hold *hold, struct error *err)
{
    /* Of equal requests that were cut off together, each retry gets a run of its own. Failing one
     * such, it is taken for the retry of the request that came or left last. */
    scoped_stmt struct stmt *stmt = db_query(
        db, err,
        "UPDATE chats SET server = ?2, epoch = epoch + 1 WHERE run = (SELECT run FROM chats "
        "JOIN runs ON id = run LEFT JOIN run_results USING (run) WHERE identity = ?1 AND "
        "(?3 != 0 OR (server != ?2 AND left_at = 0)) AND coalesce(ended_at > ?4, true) "
        "ORDER BY server = ?2 OR left_at != 0, "
        "CASE left_at WHEN 0 THEN runs.at ELSE left_at END DESC LIMIT 1) RETURNING run, epoch",
        "ssii", identity, server, (int64_t)is_retry, now - KEPT_MS);
    int found = db_step(db, stmt, err);

    if (found > 0) {
        snprintf(hold->run, ID_SIZE, "%s", db_text(stmt, 0));
        hold->epoch = db_int64(stmt, 1);
    }
    return found;
}

int chats_release(struct db *db, const struct chat_hold *hold, int64_t left_at, struct error *err)
{
    return db_run(db, err, "UPDATE chats SET server = '', left_at = ? WHERE run = ? AND epoch = ?",
                  "isi", left_at, hold->run, hold->epoch);
}

int chats_delete(struct db *db, const struct chat_hold *hold, struct error *err)
{
    return db_run(db, err, "DELETE FROM chats WHERE run = ? AND epoch = ?", "si", hold->run,
                  hold->epoch);
}
