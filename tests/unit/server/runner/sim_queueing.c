#include "tests/unit/server/runner/sim_queueing.h"

#include "base/json/write.h"
#include "storage/db.h"
#include "tests/unit/check.h"

/* Each family is one run and its sub-agents. `key` is what its caller asked for. */
#define HOLDS                                                                                   \
    "WITH holds AS MATERIALIZED (SELECT family, project, min(events.rowid) AS created, "        \
    "min(iif(type = 'run.started', events.rowid, NULL)) AS began, max(events.rowid) AS ended, " \
    "max(iif(seq = 1, json_extract(data, '$.concurrency_key'), NULL)) AS key "                  \
    "FROM runs JOIN events ON run = id GROUP BY family) "                                       \
    "SELECT count(*) FROM holds a JOIN holds b USING (project, key) WHERE a.began < b.began AND "

void sim_add_queueing(struct sim *sim, struct buf *request)
{
    buf_truncate(request, request->len - 1);
    json_put_int(request, "priority", (int64_t)sim_chance(sim, 3) - 1);
    if (sim_chance(sim, 4) == 0)
        json_put_time(request, "start_at", sim->now + sim_chance(sim, 3000));
    if (sim_chance(sim, 2) == 0)
        json_put_str(request, "concurrency_key", sim_chance(sim, 4) ? "ann" : "bob");
    json_close(request, '}');
}

static int count(struct sim *sim, const char *sql)
{
    struct error err;
    scoped_stmt struct stmt *stmt = db_query(sim->db, &err, sql, "");

    CHECK(db_step(sim->db, stmt, &err) == 1);
    return db_int(stmt, 0);
}

int sim_check_queueing(struct sim *sim)
{
    CHECK(!count(sim, "SELECT count(*) FROM events a JOIN events b USING (run) WHERE a.seq = 1 AND "
                      "b.type = 'run.started' AND b.at < json_extract(a.data, '$.start_at')"));
    CHECK(!count(sim, HOLDS "b.began < a.ended"));
    return count(sim, HOLDS "b.created < a.ended");
}
