#include "storage/index/queue.h"

#include "storage/db.h"

#include <stdio.h>
#include <string.h>
#include <sys/param.h>

#define OURS HELD("project")
#define PLACE "priority, stage, due_at, id"
#define UNFINISHED "status IN ('queued', 'running', 'waiting')"
#define HAS_KEY SHORT("concurrency_key") " = " SHORT("?")
#define OF_KEY \
    "runs " INDEXED_BY("runs_by_key") " WHERE project = ? AND " HAS_KEY " AND " UNFINISHED
#define QUEUED_AND_DUE \
    "runs " INDEXED_BY("runs_queued_and_due") " WHERE status = 'queued' AND stage > 0"

struct key {
    const char *project, *name;
};

/* `id` is "" for nobody. */
struct contender {
    struct queue_place place;
    char id[ID_SIZE];
};

bool queue_place_precedes(struct queue_place a, const char *a_id, struct queue_place b,
                          const char *b_id)
{
    if (a.priority != b.priority)
        return a.priority > b.priority;
    if ((a.stage == STAGE_BEGUN) != (b.stage == STAGE_BEGUN))
        return a.stage == STAGE_BEGUN;
    return a.due_at != b.due_at ? a.due_at < b.due_at : strcmp(a_id, b_id) < 0;
}

static struct contender read_contender(struct stmt *stmt)
{
    struct contender run = {
        {db_int(stmt, 0), (enum queue_stage)db_int(stmt, 1), db_int64(stmt, 2)}};

    snprintf(run.id, sizeof(run.id), "%s", db_text(stmt, 3));
    return run;
}

/* The first at that stage whose priority is less than `below`. Returns whether there is one. */
static int find_first(struct db *db, struct key key, enum queue_stage stage, int64_t below,
                      struct contender *first, struct error *err)
{
    scoped_stmt struct stmt *stmt =
        db_query(db, err,
                 "SELECT " PLACE " FROM " OF_KEY
                 " AND stage = ? AND priority < ? ORDER BY priority DESC, due_at, id LIMIT 1",
                 "ssii", key.project, key.name, (int64_t)stage, below);
    int found = db_step(db, stmt, err);

    *first = found > 0 ? read_contender(stmt) : (struct contender){0};
    return found;
}

/* A run whose start_at has come counts before it has been woken, so that runs which come due
 * together keep their order. That takes a probe for each priority among the deferred. */
static int find_next(struct db *db, struct key key, int64_t now, struct contender *next,
                     struct error *err)
{
    struct contender deferred;
    int64_t below = INT64_MAX;
    int found;

    if (find_first(db, key, STAGE_DUE, INT64_MAX, next, err) < 0)
        return -1;
    while ((found = find_first(db, key, STAGE_DEFERRED, below, &deferred, err)) > 0) {
        if (*next->id && !queue_place_precedes(deferred.place, deferred.id, next->place, next->id))
            break;
        if (deferred.place.due_at <= now) {
            *next = deferred;
            break;
        }
        below = deferred.place.priority;
    }
    return found < 0 ? -1 : 0;
}

/* The holder, rather than one of its sub-agents; or if the key is free, the run that is next. */
static int find_front(struct db *db, struct key key, int64_t now, struct contender *front,
                      struct error *err)
{
    int held = find_first(db, key, STAGE_BEGUN, INT64_MAX, front, err);

    return held ? MIN(held, 0) : find_next(db, key, now, front, err);
}

static int visit_holders(struct db *db, struct key key, bool running_too, ready_run_visitor *visit,
                         void *arg, struct error *err)
{
    struct contender waiter;

    if (find_first(db, key, STAGE_DUE, INT64_MAX, &waiter, err) < 0)
        return -1;
    scoped_stmt struct stmt *stmt =
        db_query(db, err,
                 "SELECT " PLACE " FROM " OF_KEY
                 " AND stage = ? AND (status = 'queued' OR ? != 0 AND status = 'running') "
                 "ORDER BY priority DESC, due_at, id",
                 "ssii", key.project, key.name, (int64_t)STAGE_BEGUN, (int64_t)running_too);
    int more;
    while ((more = db_step(db, stmt, err)) > 0) {
        struct contender holder = read_contender(stmt);
        if (*waiter.id)
            holder.place.priority = MAX(holder.place.priority, waiter.place.priority);
        visit(arg, holder.id, key.project, holder.place);
    }
    return more;
}

static int visit_key(struct db *db, struct key key, int64_t now, bool running_too,
                     ready_run_visitor *visit, void *arg, struct error *err)
{
    struct contender front;

    if (find_front(db, key, now, &front, err) < 0)
        return -1;
    if (front.place.stage == STAGE_BEGUN)
        return visit_holders(db, key, running_too, visit, arg, err);
    /* One that is still deferred is about to be woken, and its key is then looked at again. */
    if (front.place.stage == STAGE_DUE)
        visit(arg, front.id, key.project, front.place);
    return 0;
}

static int visit_all_without_keys(struct db *db, ready_run_visitor *visit, void *arg,
                                  struct error *err)
{
    /* A run that the first release left running has no stage that says so. */
    scoped_stmt struct stmt *stmt = db_scan(
        db, err,
        "SELECT priority, ?, due_at, id, project FROM runs WHERE status = 'running' "
        "AND concurrency_key IS NULL AND " OURS " UNION ALL "
        "SELECT " PLACE ", project FROM " QUEUED_AND_DUE " AND concurrency_key IS NULL AND " OURS,
        "i", (int64_t)STAGE_BEGUN);
    int more;

    while ((more = db_step(db, stmt, err)) > 0) {
        struct contender run = read_contender(stmt);
        visit(arg, run.id, db_text(stmt, 4), run.place);
    }
    return more;
}

int queue_index_find_all(struct db *db, int64_t now, ready_run_visitor *visit, void *arg,
                         struct error *err)
{
    if (visit_all_without_keys(db, visit, arg, err) < 0)
        return -1;
    scoped_stmt struct stmt *stmt =
        db_scan(db, err,
                "SELECT project, concurrency_key FROM runs WHERE status = 'running' "
                "AND concurrency_key IS NOT NULL AND " OURS " UNION "
                "SELECT project, concurrency_key FROM " QUEUED_AND_DUE
                " AND concurrency_key IS NOT NULL AND " OURS,
                "");
    int more;
    while ((more = db_step(db, stmt, err)) > 0)
        if (visit_key(db, (struct key){db_text(stmt, 0), db_text(stmt, 1)}, now, true, visit, arg,
                      err) < 0)
            return -1;
    return more;
}

/* Has a row if the run has a key: the project, the key, and whether the run waits for it. */
static struct stmt *query_key(struct db *db, const char *run, struct error *err)
{
    return db_query(db, err,
                    "SELECT project, concurrency_key, status = 'queued' AND stage = ? FROM runs "
                    "WHERE id = ? AND concurrency_key IS NOT NULL",
                    "is", (int64_t)STAGE_DUE, run);
}

int queue_index_find_for_key(struct db *db, const char *run, int64_t now, ready_run_visitor *visit,
                             void *arg, struct error *err)
{
    scoped_stmt struct stmt *stmt = query_key(db, run, err);
    int found = db_step(db, stmt, err);

    return found <= 0 ? found
                      : visit_key(db, (struct key){db_text(stmt, 0), db_text(stmt, 1)}, now, false,
                                  visit, arg, err);
}

int queue_index_find_blocker(struct db *db, const char *run, int64_t now, char blocker[ID_SIZE],
                             struct error *err)
{
    scoped_stmt struct stmt *stmt = query_key(db, run, err);
    struct contender front = {0};
    int found = db_step(db, stmt, err);

    if (found < 0 ||
        (found && db_int(stmt, 2) &&
         find_front(db, (struct key){db_text(stmt, 0), db_text(stmt, 1)}, now, &front, err) < 0))
        return -1;
    snprintf(blocker, ID_SIZE, "%s", strcmp(front.id, run) != 0 ? front.id : "");
    return 0;
}

int queue_index_take_key(struct db *db, const char *run, int64_t now, struct error *err)
{
    char blocker[ID_SIZE];

    if (queue_index_find_blocker(db, run, now, blocker, err) < 0)
        return -1;
    if (*blocker)
        return 0;
    scoped_stmt struct stmt *stmt = db_query(
        db, err,
        "UPDATE runs SET stage = ? WHERE id = ? AND status = 'queued' AND stage > 0 RETURNING 1",
        "is", (int64_t)STAGE_BEGUN, run);
    return db_step(db, stmt, err);
}
