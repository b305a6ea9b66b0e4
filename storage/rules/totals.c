#include "storage/rules/totals.h"

#include "base/json/write.h"
#include "base/mem.h"
#include "storage/db.h"
#include "storage/rules/sources.h"

#include <math.h>

#define SUM(index) "SELECT sum(amount) FROM rule_amounts " INDEXED_BY("rule_amounts_by_" index)
/* PostgreSQL indexes a counter, which may be long, by short(). */
#define COUNTER DIALECT("counter = ?2", "short(counter) = short(?2)")
#define COUNTS " WHERE project = ?1 AND " COUNTER " AND at > ?3 AND refused = 0"
/* No sum of these overflows, which in PostgreSQL is an error. */
#define MAX_AMOUNT 1e290

int totals_add(struct db *db, const struct counted_call *call, struct error *err)
{
    char effect[ID_SIZE];

    json_copy(json_get(call->event, "effect_id"), effect, sizeof(effect));
    json_each_member (key, amount, json_get(call->event, "amounts")) {
        scoped_free char *counter = json_strdup(key);
        scoped_free char *number =
            xprintf("%.17g", fmax(-MAX_AMOUNT, fmin(json_double(amount, 0), MAX_AMOUNT)));
        if (db_run(db, err,
                   "INSERT INTO rule_amounts SELECT project, ?, ?, ?, ?, ?, ?, "
                   "CAST(? AS DOUBLE PRECISION), 0 FROM runs WHERE id = ?",
                   "sssssiss", counter, call->family, call->line, call->subject, effect, call->at,
                   number, call->run) < 0)
            return -1;
    }
    return 0;
}

/* A run's total has its sub-agents' calls, and the writes that it has kept or reused as a fork. */
static struct stmt *query_sum(struct db *db, const char *project,
                              const struct ledger_question *question, struct json check,
                              const char *counter, const char *subject, struct error *err)
{
    struct json per = json_get(json_get(json_get(check, "rule"), "total"), "per");
    int64_t since = json_int(json_get(check, "since"), 0);

    if (json_is(per, "project"))
        return db_query(db, err, SUM("time") COUNTS, "ssi", project, counter, since);
    if (json_is(per, "subject"))
        return db_query(db, err, SUM("subject") COUNTS " AND subject = ?4", "ssis", project,
                        counter, since, subject);
    return db_query(db, err,
                    SUM("family") COUNTS
                    " AND family = ?4 AND (?5 != 0 OR line = ?6 OR EXISTS (SELECT "
                    "1 FROM ledger_holds h WHERE h.line = ?6 AND id = effect) OR "
                    "effect IN (SELECT value FROM json_each(?7)))",
                    "ssisisj", project, counter, since, question->family,
                    (int64_t)json_is(per, "family"), question->line, question->also_held);
}

static int put_sum(struct db *db, const char *project, const struct ledger_question *question,
                   struct json check, struct buf *out, struct error *err)
{
    scoped_free char *counter = json_strdup(json_get(check, "counter"));
    scoped_free char *subject = json_strdup(json_get(check, "subject"));

    if (!counter)
        return 0;
    scoped_stmt struct stmt *stmt = query_sum(db, project, question, check, counter, subject, err);
    if (db_step(db, stmt, err) < 0)
        return -1;
    json_put_double(out, "sum", db_real(stmt, 0));
    return 0;
}

int totals_complete_checks(struct db *db, const char *project,
                           const struct ledger_question *question, struct buf *out,
                           struct error *err)
{
    if (!question->checks.text)
        return 0;
    json_open(out, NULL, '[');
    json_each (check, question->checks) {
        json_open(out, NULL, '{');
        json_splice(out, check);
        if (sources_put_unseen(db, question->family, INT64_MAX, check, out, err) < 0 ||
            put_sum(db, project, question, check, out, err) < 0)
            return -1;
        json_close(out, '}');
    }
    json_close(out, ']');
    return 0;
}
