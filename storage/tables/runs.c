#include "storage/tables/runs.h"

#include "base/mem.h"
#include "server/journal/record.h"
#include "storage/db.h"
#include "storage/index/labels.h"
#include "storage/index/search.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#define COLUMNS "id, family, kind, status, wake_at, head, state, runs.project"
#define FAMILY_LOCKS "1380995654" /* The class of advisory locks that stand for families. */
#define WITH_HEADS LOOK_UP("run_heads", "heads", "heads.run = id")

/* See the column. */
static char *waiting_for(const struct run_row *row)
{
    struct json reason = json_get(json_get(row->state, "waiting"), "reason");

    return reason.text && wait_need_of(reason) == NEEDS_DECISION ? xstrdup("decision")
                                                                 : json_strdup(reason);
}

int runs_insert(struct db *db, const char *project, int64_t at, const struct run_row *row,
                struct error *err)
{
    scoped_free char *agent = json_strdup(json_get(json_get(row->head, "agent"), "name"));
    scoped_free char *awaited = waiting_for(row);
    scoped_free char *key = json_strdup(json_get(row->head, "concurrency_key"));

    if (db_run(db, err,
               "INSERT INTO runs (id, project, at, agent, family, kind, status, wake_at, state, "
               "waiting_for, priority, stage, due_at, concurrency_key) "
               "VALUES (?, ?, ?, ?, ?, ?, ?, nullif(?, 0), ?, ?, ?, ?, ?, ?)",
               "ssissssijsiiis", row->id, project, at, agent, row->family, row->kind, row->status,
               row->wake_at, row->state, awaited, (int64_t)row->place.priority,
               (int64_t)row->place.stage, row->place.due_at, key) < 0 ||
        labels_add(db, project, at, row->id, json_get(row->head, "metadata"), err) < 0)
        return -1;
    return db_run(db, err, "INSERT INTO run_heads VALUES (?, ?)", "sj", row->id, row->head);
}

int runs_update(struct db *db, const struct run_row *row, struct error *err)
{
    scoped_free char *awaited = waiting_for(row);

    if (db_run(db, err, "UPDATE runs SET state = ? WHERE id = ?", "js", row->state, row->id) < 0)
        return -1;
    /* Apart, since setting a column writes a page of each of its indexes, changed or not. */
    return db_run(
        db, err,
        "UPDATE runs SET status = ?1, wake_at = nullif(?2, 0), awaited_model = ?4, "
        "retry_at = nullif(?5, 0), waiting_for = ?6, stage = " GREATEST "(stage, ?7) "
        "WHERE id = ?3 AND (status != ?1 OR coalesce(waiting_for, '') != coalesce(?6, '') OR "
        "stage < ?7 OR coalesce(wake_at, 0) != ?2 OR coalesce(retry_at, 0) != ?5)",
        "sissisi", row->status, row->wake_at, row->id, row->awaited_model, row->retry_at, awaited,
        (int64_t)row->place.stage);
}

static int visit_row(struct stmt *stmt, run_visitor *visit, void *arg, struct error *err)
{
    struct run_row row = {db_text(stmt, 0), db_text(stmt, 1),  db_text(stmt, 2),
                          db_text(stmt, 3), db_int64(stmt, 4), .project = db_text(stmt, 7)};

    if (db_json(stmt, 5, &row.head, err) < 0 || db_json(stmt, 6, &row.state, err) < 0)
        return -1;
    return visit(arg, &row, err);
}

static int step_to_run(struct db *db, struct stmt *stmt, const char *id, struct error *err)
{
    int found = db_step(db, stmt, err);

    if (found == 0)
        return error_set(err, ERR_NOT_FOUND, "not_found", "there is no run %.80s", id);
    return found < 0 ? -1 : 0;
}

/* The two rows are added together, and so have the same number unless the database has been
 * rewritten. Trying that first saves reading the pages of a second index. */
#define HEAD_BY_NUMBER                                                                            \
    "run_heads.rowid = ifnull((SELECT rowid FROM run_heads WHERE rowid = number AND +run = id), " \
    "(SELECT rowid FROM run_heads WHERE run = id))"
#define IS_ITS_HEAD DIALECT(HEAD_BY_NUMBER, "run = id")

int runs_get(struct db *db, const char *project, const char *id, run_visitor *visit, void *arg,
             struct error *err)
{
    scoped_stmt struct stmt *stmt =
        db_query(db, err,
                 "SELECT " COLUMNS " FROM runs " THEN_JOIN " run_heads ON " IS_ITS_HEAD
                 " WHERE id = ? AND project = coalesce(?, project)",
                 "ss", id, project);

    return step_to_run(db, stmt, id, err) < 0 || visit_row(stmt, visit, arg, err) < 0 ? -1 : 0;
}

/* A table that names runs in the list's order, and what picks its rows. */
struct lead {
    const char *source, *condition;
};

#define ITS_RUN LOOK_UP("runs", "runs", "id = lead.run")
#define AS_FIRST_LABEL(column, part) \
    SHORT(column) " = (SELECT " SHORT(part) " FROM json_each(?8) LIMIT 1)"
#define FIRST_NAME AS_FIRST_LABEL("lead.name", "key")
#define FIRST_VALUE AS_FIRST_LABEL("lead.value", "value")
#define WITH_TAG(tag) SHORT("lead.tag") " = " SHORT(tag)

/* `source` is NULL if the list is better read from elsewhere. */
static struct lead list_lead(const struct run_filter *filter)
{
    if (filter->search || filter->family)
        return (struct lead){0};
    if (filter->cause)
        return (struct lead){"run_results AS lead " INDEXED_BY("run_results_by_cause") ITS_RUN,
                             "lead.cause = ?11"};
    if (json_count(filter->metadata))
        return (struct lead){"run_labels AS lead" ITS_RUN, FIRST_NAME " AND " FIRST_VALUE};
    /* Most writes are done. */
    if (filter->by_write_outcome && (filter->write_outcome != WRITE_DONE || !filter->target.text))
        return (struct lead){"run_tags AS lead" ITS_RUN, WITH_TAG("CAST(?13 AS TEXT)")};
    return (struct lead){filter->target.text ? "run_tags AS lead" ITS_RUN : NULL, WITH_TAG("?12")};
}

/* Where a list is read from. If that is an index by (project, `column`, at, id), the parameter
 * `value` picks its rows. */
struct source {
    const char *from, *column, *value;
};

/* For a list with no lead: the index that is likely to narrow it most. All but the first two hold
 * their rows in the list's order, so that a page costs the same however many runs there are. */
static struct source list_source(const struct run_filter *filter)
{
    const struct source by_status = {"runs " INDEXED_BY("runs_listed_by_status"), "status", "?5"};

    if (filter->search)
        return (struct source){MATCHING_RUNS LOOK_UP("runs", "runs", "number = found.rowid")};
    if (filter->family)
        return (struct source){DIALECT("runs INDEXED BY runs_by_family",
                                       "(SELECT * FROM runs WHERE family = ?4 OFFSET 0) AS runs")};
    if (filter->waiting_for)
        return (struct source){"runs " INDEXED_BY("runs_listed_by_wait"), "waiting_for", "?15"};
    /* Most runs have succeeded, and most are of the kind "run". */
    if (filter->status && strcmp(filter->status, "succeeded") != 0)
        return by_status;
    if (filter->agent)
        return (struct source){"runs " INDEXED_BY("runs_listed_by_agent"), SHORT("agent"),
                               SHORT("?7")};
    if (filter->kind)
        return (struct source){"runs " INDEXED_BY("runs_listed_by_kind"), "kind", "?6"};
    return filter->status ? by_status : (struct source){"runs " INDEXED_BY("runs_listed")};
}

/*
 * PostgreSQL cannot be told which index to use, and without fresh statistics it takes one that
 * passes over every run. So it is given bounds and an order that only the right one has, and a
 * filter is put in a form that fits no index.
 */
#define AND_FILTER(condition) " AND " DIALECT(condition, "coalesce(" condition ", false)")

#define PAGE_START NUMBER_OF("runs WHERE id = ?3 AND " UNINDEXED("project") " = ?1")

/* Only fixed text goes into the statement, so there are few of them to cache. */
static char *list_sql(const struct db *db, const struct run_filter *filter)
{
    struct lead lead = list_lead(filter);
    struct source source = lead.source ? (struct source){lead.source} : list_source(filter);
    const char *key = db_is_shared(db) ? source.column : NULL;
    const char *at = lead.source ? "lead.at" : "runs.at", *id = lead.source ? "lead.run" : "id";
    struct buf sql = {0};

    if (!filter->project)
        return xstrdup("SELECT " COLUMNS " FROM runs" WITH_HEADS
                       "WHERE id < ?14 AND ?15 IS NULL ORDER BY id DESC");
    buf_printf(&sql, "SELECT " COLUMNS " FROM %s" WITH_HEADS "WHERE runs.project = ?1",
               source.from);
    if (key)
        buf_printf(&sql,
                   " AND %s IS NOT NULL AND (%s, at) > (%s, ?9) AND (%s, at, id) < (%s, ?10, ?14)",
                   key, key, source.value, key, source.value);
    else
        buf_printf(&sql, " AND %s > ?9 AND (%s, %s) < (?10, ?14)", at, at, id);
    if (filter->search)
        buf_puts(&sql, " AND found.rowid < " PAGE_START);
    if (filter->family)
        buf_puts(&sql, " AND family = ?4");
    if (filter->status)
        buf_puts(&sql, AND_FILTER("status = ?5"));
    buf_puts(&sql, filter->waiting_for ? AND_FILTER("waiting_for = ?15") : " AND ?15 IS NULL");
    if (filter->kind)
        buf_puts(&sql, AND_FILTER("kind = ?6"));
    if (filter->agent)
        buf_puts(&sql, AND_FILTER("runs.agent = ?7"));
    if (lead.source)
        buf_printf(&sql, " AND lead.project = ?1 AND %s", lead.condition);
    if (filter->cause)
        buf_puts(&sql, " AND ?11 = (SELECT cause FROM run_results WHERE run = id)");
    if (filter->target.text || filter->by_write_outcome)
        buf_puts(
            &sql,
            " AND (SELECT 1 FROM run_calls WHERE run = id AND target = coalesce(?12, target) AND "
            "(?13 < 0 OR write != 0 AND outcome != 0 AND write_outcome = ?13) LIMIT 1) = 1");
    if (json_count(filter->metadata))
        buf_puts(&sql, " AND " HAS_LABELS("json_each(?8)", "runs.at", "runs.id"));
    if (filter->search)
        buf_puts(&sql, " ORDER BY found.rowid DESC");
    else if (key)
        buf_printf(&sql, " ORDER BY %s DESC, at DESC, id DESC", key);
    else
        buf_printf(&sql, " ORDER BY %s DESC, %s DESC", at, id);
    return buf_take(&sql);
}

/* A list holds the runs whose time and id are less than these. */
struct place {
    int64_t at;
    const char *id;
};

static int find_start(struct db *db, const struct run_filter *filter, struct place *start,
                      struct error *err)
{
    *start = (struct place){filter->created.set ? filter->created.before : INT64_MAX, ""};
    if (!filter->project)
        start->id = filter->before ? filter->before : "~";
    if (!filter->before || filter->search || !filter->project)
        return 0;
    scoped_stmt struct stmt *stmt =
        db_query(db, err, "SELECT at FROM runs WHERE id = ? AND " UNINDEXED("project") " = ?", "ss",
                 filter->before, filter->project);
    int found = db_step(db, stmt, err);
    /* The cursor's run may have been deleted since. */
    int64_t at = found > 0 ? db_int64(stmt, 0) : id_time(filter->before);
    if (at < start->at)
        *start = (struct place){at, filter->before};
    return found < 0 ? -1 : 0;
}

static bool waits_for_person(struct stmt *stmt)
{
    struct json state;

    if (db_json(stmt, 6, &state, IGNORE_ERROR) < 0)
        return false;
    struct json reason = json_get(json_get(state, "waiting"), "reason");
    return json_is(reason, "approval") || json_is(reason, "effect_in_doubt") ||
           json_is(reason, "question");
}

int runs_list(struct db *db, const struct run_filter *filter, run_visitor *visit, void *arg,
              struct error *err)
{
    scoped_free char *match = filter->search ? search_query(db, filter->search, err) : NULL;
    scoped_free char *sql = list_sql(db, filter);
    scoped_buf struct buf labels = {0};
    struct place start;

    labels_put_wanted(&labels, filter->metadata);
    if ((filter->search && !match) || find_start(db, filter, &start, err) < 0)
        return -1;
    scoped_stmt struct stmt *stmt = db_scan(
        db, err, sql, "sssssssjiisjiss", filter->project, match, filter->before, filter->family,
        filter->status, filter->kind, filter->agent, json_of(&labels),
        filter->created.set ? filter->created.after : INT64_MIN, start.at, filter->cause,
        filter->target, filter->by_write_outcome ? (int64_t)filter->write_outcome : (int64_t)-1,
        start.id, filter->waiting_for);
    int more;

    while ((more = db_step(db, stmt, err)) > 0) {
        if (filter->for_person && !waits_for_person(stmt))
            continue;
        int verdict = visit_row(stmt, visit, arg, err);
        if (verdict)
            return verdict < 0 ? -1 : 0;
    }
    return more;
}

int runs_brief(struct db *db, const char *id, struct run_brief *brief, struct error *err)
{
    scoped_stmt struct stmt *stmt =
        db_query(db, err, "SELECT family, status, project FROM runs WHERE id = ?", "s", id);

    if (step_to_run(db, stmt, id, err) < 0)
        return -1;
    snprintf(brief->id, sizeof(brief->id), "%s", id);
    snprintf(brief->family, sizeof(brief->family), "%s", db_text(stmt, 0));
    snprintf(brief->status, sizeof(brief->status), "%s", db_text(stmt, 1));
    snprintf(brief->project, sizeof(brief->project), "%s", db_text(stmt, 2));
    return 0;
}

int runs_parent(struct db *db, const char *id, char parent[ID_SIZE], struct error *err)
{
    scoped_stmt struct stmt *stmt =
        db_query(db, err, "SELECT head FROM run_heads WHERE run = ?", "s", id);
    struct json head = {0};
    int found = db_step(db, stmt, err);

    if (found < 0 || (found && db_json(stmt, 0, &head, err) < 0))
        return -1;
    json_copy(json_get(head, "parent"), parent, ID_SIZE);
    return 0;
}

int runs_check_project(struct db *db, const char *project, const char *id, struct error *err)
{
    scoped_stmt struct stmt *stmt =
        db_query(db, err, "SELECT 1 FROM runs WHERE id = ? AND " UNINDEXED("project") " = ?", "ss",
                 id, project);

    return step_to_run(db, stmt, id, err);
}

int runs_lock_family(struct db *db, const char *family, struct error *err)
{
    return db_is_shared(db)
               ? db_run(db, err, "SELECT pg_advisory_xact_lock(" FAMILY_LOCKS ", hashtext(?))", "s",
                        family)
               : 0;
}

int runs_family_elsewhere(struct db *db, const char *project, const char *family, struct error *err)
{
    scoped_stmt struct stmt *stmt =
        db_query(db, err, "SELECT 1 FROM runs WHERE family = ? AND project != ? LIMIT 1", "ss",
                 family, project);

    return db_step(db, stmt, err);
}

int runs_with_status(struct db *db, const char *status, run_place_visitor *visit, void *arg,
                     struct error *err)
{
    scoped_stmt struct stmt *stmt =
        db_scan(db, err, "SELECT id, project FROM runs WHERE status = ? ORDER BY id", "s", status);
    int more;

    while ((more = db_step(db, stmt, err)) > 0)
        visit(arg, db_text(stmt, 0), db_text(stmt, 1));
    return more;
}

int64_t runs_count_unfinished(struct db *db, const char *status, struct error *err)
{
    scoped_stmt struct stmt *stmt = db_query(
        db, err, "SELECT CAST(sum(count) AS bigint) FROM run_counts WHERE status = ?", "s", status);

    return db_step(db, stmt, err) < 0 ? -1 : db_int64(stmt, 0);
}

int runs_check_room(struct db *db, const char *project, int64_t most, struct error *err)
{
    scoped_stmt struct stmt *stmt =
        db_query(db, err, "SELECT CAST(sum(count) AS bigint) FROM run_counts WHERE project = ?",
                 "s", project);

    if (db_step(db, stmt, err) < 0)
        return -1;
    if (db_int64(stmt, 0) < most)
        return 0;
    return error_set(err, ERR_RATE, "queue_full",
                     "the project %s has reached its max_unfinished_runs of %" PRId64
                     "; send the request again when some have ended",
                     project, most);
}

#define AWAITING "FROM runs WHERE awaited_model = name "
#define SOONEST "ORDER BY retry_at NULLS FIRST LIMIT ?1"
#define SOONEST_RUNS                                                     \
    DIALECT("runs ON runs.rowid IN (SELECT rowid " AWAITING SOONEST ")", \
            "LATERAL (SELECT id, retry_at " AWAITING "AND held(project) " SOONEST ") AS soonest")

int runs_awaiting_models(struct db *db, int most, awaiting_visitor *visit, void *arg,
                         struct error *err)
{
    scoped_stmt struct stmt *stmt = db_query(
        db, err,
        "WITH RECURSIVE models (name) AS (SELECT min(awaited_model) FROM runs WHERE awaited_model "
        ">= '' "
        "UNION ALL SELECT (SELECT min(awaited_model) FROM runs WHERE awaited_model > name) FROM "
        "models "
        "WHERE name IS NOT NULL) SELECT name, id, retry_at FROM models CROSS JOIN " SOONEST_RUNS
        " ORDER BY name, retry_at NULLS FIRST",
        "i", (int64_t)most);
    int more;

    while ((more = db_step(db, stmt, err)) > 0)
        visit(arg, db_text(stmt, 0), db_text(stmt, 1), db_int64(stmt, 2));
    return more;
}

int runs_find_key(struct db *db, const char *project, const char *key, const char *request,
                  char run[ID_SIZE], struct error *err)
{
    scoped_stmt struct stmt *stmt =
        db_query(db, err, "SELECT request, run FROM idempotency_keys WHERE project = ? AND key = ?",
                 "ss", project, key);
    int found = db_step(db, stmt, err);

    if (found <= 0)
        return found;
    if (strcmp(db_text(stmt, 0), request) != 0 && strncmp(key, RETRY_KEY, strlen(RETRY_KEY)) == 0)
        return error_set(err, ERR_CONFLICT, "already_retried", "%s has been retried already, by %s",
                         key + strlen(RETRY_KEY), db_text(stmt, 1));
    if (strcmp(db_text(stmt, 0), request) != 0)
        return error_set(err, ERR_UNPROCESSABLE, "idempotency_key_reused",
                         "this Idempotency-Key was used for a different request");
    snprintf(run, ID_SIZE, "%s", db_text(stmt, 1));
    return 1;
}

int runs_check_not_retried(struct db *db, const char *project, const char *id, struct error *err)
{
    scoped_free char *key = xprintf(RETRY_KEY "%s", id);
    char retry[ID_SIZE];

    return runs_find_key(db, project, key, "", retry, err) < 0 ? -1 : 0;
}

int runs_claim_key(struct db *db, const char *project, const char *key, const char *request,
                   char run[ID_SIZE], struct error *err)
{
    int found = runs_find_key(db, project, key, request, run, err);

    if (found)
        return found < 0 ? -1 : 0;
    return db_run(db, err, "INSERT INTO idempotency_keys VALUES (?, ?, ?, ?)", "ssss", project, key,
                  request, run);
}
