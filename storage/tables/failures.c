#include "storage/tables/failures.h"

#include "base/json/write.h"
#include "base/mem.h"
#include "storage/db.h"
#include "storage/index/labels.h"

#include <stdio.h>
#include <string.h>

#define COST_UNITS_PER_USD 1e9
#define MAX_COST_USD 1e9

/* As the index of open failures has it. */
#define IS_OPEN DIALECT("open", "open != 0")
#define BY_OPEN INDEXED_BY("open_failures") " WHERE " IS_OPEN

/* The other attempts at the same task as the run ?1. */
#define ATTEMPTS                                                                           \
    "run IN (SELECT id FROM runs WHERE family = (SELECT family FROM runs WHERE id = ?1)) " \
    "AND original = (SELECT original FROM run_results WHERE run = ?1)"

struct run_result run_result_of(const struct record *record)
{
    bool is_fork = json_present(record->fork), is_replay = json_present(record->replay);
    bool may_write = !json_is(json_get(record->guard, "writes"), "deny");
    double cost = record->usage.cost_usd;
    struct cause cause;
    bool has_cause = cause_find(record, &cause);
    struct run_result result = {
        .replaceable =
            !is_replay && !record->trial.text && (has_cause || record->status == RUN_CANCELLED),
        .replaces = is_fork && may_write && record->status == RUN_SUCCEEDED && !has_cause,
        .counted = !is_replay && !record->trial.text && !json_present(record->parent),
        .ended_at = record->events[record->event_count - 1].at,
        .cost = cost > 0 && cost < MAX_COST_USD ? (int64_t)(cost * COST_UNITS_PER_USD) : 0,
        .ms = record->active_ms,
    };

    result.failure = has_cause && result.counted && (may_write || !record->in_fork);
    memcpy(result.run, record->id, ID_SIZE);
    memcpy(result.cause, cause.text, CAUSE_SIZE);
    json_copy(json_get(is_fork ? record->fork : record->replay, "of"), result.source, ID_SIZE);
    return result;
}

int failures_add_result(struct db *db, const struct run_result *result, struct error *err)
{
    /* A run that failed as damaged ends again if its journal is put right. */
    if (db_run(db, err, "DELETE FROM run_results WHERE run = ?", "s", result->run) < 0 ||
        db_run(db, err,
               "INSERT INTO run_results SELECT id, project, coalesce(agent, ''), at, ?2, "
               "coalesce((SELECT original FROM run_results WHERE run = ?3), nullif(?3, ''), id), "
               "nullif(?4, ''), ?5, ?6, ?7 * here, ?8 * here, "
               "CASE WHEN EXISTS (SELECT 1 FROM dismissals WHERE run = ?1) THEN 0 ELSE ?8 * here "
               "END, NULL, ?9, ?10 "
               "FROM runs, (SELECT 1 - count(*) AS here FROM imports WHERE run = ?1) AS origin "
               "WHERE id = ?1",
               "sissiiiiii", result->run, result->ended_at, result->source, result->cause,
               (int64_t)result->replaceable, (int64_t)result->replaces, (int64_t)result->counted,
               (int64_t)result->failure, result->cost, result->ms) < 0)
        return -1;
    if (result->replaces)
        return db_run(db, err,
                      "UPDATE run_results SET resolved_by = ?1, open = 0 WHERE " ATTEMPTS
                      " AND replaceable != 0 AND resolved_by IS NULL AND ended_at <= ?2",
                      "si", result->run, result->ended_at);
    /* An import, or the building of the index, may have come to the fork first. */
    return !result->replaceable
               ? 0
               : db_run(
                     db, err,
                     "UPDATE run_results SET resolved_by = fork.id, open = 0 FROM "
                     "(SELECT run AS id FROM run_results WHERE " ATTEMPTS
                     " AND replaces != 0 AND ended_at > ?2 ORDER BY ended_at, run LIMIT 1) AS fork "
                     "WHERE run = ?1",
                     "si", result->run, result->ended_at);
}

int failures_find_new_cause(struct db *db, const char *run, char cause[CAUSE_SIZE],
                            struct error *err)
{
    scoped_stmt struct stmt *stmt =
        db_query(db, err,
                 "SELECT cause FROM run_results AS own WHERE run = ?1 AND open + 0 != 0 AND "
                 "(SELECT 1 FROM run_results " BY_OPEN
                 " AND project = own.project AND cause = own.cause AND run != ?1 LIMIT 1) IS NULL",
                 "s", run);
    int found = db_step(db, stmt, err);

    snprintf(cause, CAUSE_SIZE, "%s", found > 0 ? db_text(stmt, 0) : "");
    return found < 0 ? -1 : 0;
}

int failures_count(struct db *db, int64_t *count, struct error *err)
{
    scoped_stmt struct stmt *stmt =
        db_query(db, err, "SELECT count(*) FROM run_results " BY_OPEN, "");

    if (db_step(db, stmt, err) < 0)
        return -1;
    *count = db_int64(stmt, 0);
    return 0;
}

static void put_text(struct buf *out, const char *key, const char *text)
{
    json_put_str(out, key, *text ? text : NULL);
}

#define SHOWN_RESULTS "run_results " INDEXED_BY("run_results_shown")

int failures_put_standing(struct db *db, const char *run, struct buf *out, struct error *err)
{
    scoped_stmt struct stmt *stmt =
        db_query(db, err,
                 "SELECT cause, resolved_by, author, dismissals.at, note FROM (SELECT 1) AS one "
                 "LEFT JOIN " SHOWN_RESULTS " ON run_results.run = ?1 "
                 "AND (cause IS NOT NULL OR resolved_by IS NOT NULL) "
                 "LEFT JOIN dismissals ON dismissals.run = ?1",
                 "s", run);

    if (db_step(db, stmt, err) < 0)
        return -1;
    put_text(out, "cause", db_text(stmt, 0));
    put_text(out, "resolved_by", db_text(stmt, 1));
    if (!*db_text(stmt, 2)) {
        json_put_null(out, "dismissed");
        return 0;
    }
    json_open(out, "dismissed", '{');
    json_put_str(out, "author", db_text(stmt, 2));
    json_put_time(out, "at", db_int64(stmt, 3));
    json_put_str(out, "note", db_text(stmt, 4));
    json_close(out, '}');
    return 0;
}

/* A statement of `head`, the open failures that match, and `tail`, which must use ?8 for `number`.
 * It borrows `labels`. Only fixed text goes in, so there are few to cache. */
static struct stmt *query_open(struct db *db, const struct failure_filter *filter,
                               struct buf *labels, const char *head, const char *tail,
                               int64_t number, struct error *err)
{
    scoped_buf struct buf sql = {0};

    labels_put_wanted(labels, filter->metadata);
    if (json_count(filter->metadata))
        buf_puts(&sql, "WITH labels AS MATERIALIZED (SELECT key, value FROM json_each(?7)) ");
    buf_printf(&sql, "%s FROM run_results AS f " BY_OPEN " AND project = ?1", head);
    if (filter->cause)
        buf_puts(&sql, " AND cause = ?2");
    if (filter->agent)
        buf_puts(&sql, " AND agent = ?3");
    if (filter->created.set)
        buf_puts(&sql, " AND at > ?4 AND at < ?5");
    if (filter->ended_by)
        buf_puts(&sql, " AND ended_at <= ?6");
    if (json_count(filter->metadata))
        buf_puts(&sql, " AND " HAS_LABELS("labels", "f.at", "f.run"));
    buf_printf(&sql, " %s", tail);
    return db_scan(db, err, sql.data, "sssiiiji", filter->project, filter->cause, filter->agent,
                   filter->created.after, filter->created.before, filter->ended_by, json_of(labels),
                   number);
}

int failures_visit(struct db *db, const struct failure_filter *filter, failure_visitor *visit,
                   void *arg, struct error *err)
{
    scoped_buf struct buf labels = {0};
    scoped_stmt struct stmt *stmt =
        query_open(db, filter, &labels, "SELECT run, cause",
                   "ORDER BY cause DESC, ended_at DESC, run DESC LIMIT ?8", INT64_MAX, err);
    int more;

    while ((more = db_step(db, stmt, err)) > 0) {
        int verdict = visit(arg, db_text(stmt, 0), db_text(stmt, 1), err);
        if (verdict)
            return verdict < 0 ? -1 : 0;
    }
    return more;
}

int failures_visit_groups(struct db *db, const struct failure_filter *filter, int skip,
                          group_visitor *visit, void *arg, struct error *err)
{
    scoped_buf struct buf labels = {0};
    scoped_stmt struct stmt *stmt = query_open(
        db, filter, &labels, "SELECT cause, count(*), min(ended_at), max(ended_at)",
        "GROUP BY cause ORDER BY 2 DESC, 4 DESC, 1 LIMIT " DIALECT("-1", "ALL") " OFFSET ?8", skip,
        err);
    int more;

    while ((more = db_step(db, stmt, err)) > 0) {
        struct failure_group group = {db_text(stmt, 0), db_int64(stmt, 1), db_int64(stmt, 2),
                                      db_int64(stmt, 3)};
        int verdict = visit(arg, &group, err);
        if (verdict)
            return verdict < 0 ? -1 : 0;
    }
    return more;
}

struct chosen {
    struct dismissal *dismissal;
    struct buf runs;
};

static int choose(void *arg, const char *run, const char *cause, struct error *err)
{
    struct chosen *chosen = arg;

    if (chosen->dismissal->dismissed == chosen->dismissal->most) {
        chosen->dismissal->remaining++;
    } else {
        chosen->dismissal->dismissed++;
        json_put_str(&chosen->runs, NULL, run);
    }
    return 0;
}

int failures_dismiss(struct db *db, const struct failure_filter *filter,
                     struct dismissal *dismissal, struct error *err)
{
    struct chosen chosen = {dismissal};

    dismissal->dismissed = dismissal->remaining = 0;
    json_open(&chosen.runs, NULL, '[');
    int status = failures_visit(db, filter, choose, &chosen, err);
    json_close(&chosen.runs, ']');
    scoped_buf struct buf runs = chosen.runs;
    if (status < 0 ||
        db_run(db, err, "INSERT INTO dismissals SELECT value, ?, ?, ? FROM json_each(?)", "sisj",
               dismissal->author, dismissal->at, dismissal->note, json_of(&runs)) < 0)
        return -1;
    return db_run(db, err,
                  "UPDATE run_results SET open = 0 WHERE run IN (SELECT value FROM json_each(?))",
                  "j", json_of(&runs));
}

int failures_visit_days(struct db *db, const char *project, int64_t first_day, int most,
                        agent_day_visitor *visit, void *arg, struct error *err)
{
    scoped_stmt struct stmt *stmt =
        db_query(db, err,
                 "WITH days AS (SELECT * FROM agent_days WHERE project = ? AND day >= ?), "
                 "busiest AS (SELECT agent, sum(runs) AS total FROM days GROUP BY agent "
                 "ORDER BY total DESC, agent LIMIT ?) "
                 "SELECT agent, day, runs, failures, cost, ms FROM busiest JOIN days USING (agent) "
                 "ORDER BY total DESC, agent, day",
                 "sii", project, first_day, (int64_t)most);
    int more;

    while ((more = db_step(db, stmt, err)) > 0)
        visit(arg, &(struct agent_day){db_text(stmt, 0), db_int64(stmt, 1), db_int64(stmt, 2),
                                       db_int64(stmt, 3), db_real(stmt, 4) / COST_UNITS_PER_USD,
                                       db_real(stmt, 5)});
    return more;
}
