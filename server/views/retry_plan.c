/* Which runs a batch would retry, and the forecast for them. */
#include "server/views/retries.h"

#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/mem.h"
#include "server/request/origin.h"
#include "server/request/queueing.h"
#include "server/views/failures.h"
#include "server/views/forecast.h"
#include "storage/tables/journal.h"
#include "storage/tables/runs.h"

#include <string.h>

#define MAX_TARGETS 100

struct fates {
    int64_t counts[FATE_COUNT];
};

struct plan {
    struct db *db;
    const struct view_query *query;
    struct buf order; /* The body of each retry. */
    struct map named; /* The runs that the body names. */
    struct buf runs;
    int64_t total, skipped, remaining;
    struct fates all, of_run;
    struct map targets; /* Their fates. */
    int target_count;
    struct map amounts;   /* For forecast_retry(). */
    struct error invalid; /* The first fault that was found in `order`. */
};

static void put_fates(struct buf *out, const struct fates *fates)
{
    static const char *const names[] = {"reused", "sent", "asked", "denied"};

    for (int i = 0; i < FATE_COUNT; i++)
        json_put_int(out, names[i], fates->counts[i]);
}

static void count_write(void *arg, struct json target, enum write_fate fate)
{
    struct plan *plan = arg;
    scoped_free char *name = json_strdup(target);
    struct fates *fates = map_get(&plan->targets, name);

    if (!fates && plan->target_count++ < MAX_TARGETS)
        map_put(&plan->targets, name, fates = xalloc(sizeof(*fates)));
    if (fates)
        fates->counts[fate]++;
    plan->all.counts[fate]++;
    plan->of_run.counts[fate]++;
}

static void put_target(void *out, const char *name, void *fates)
{
    json_open(out, NULL, '{');
    json_put_str(out, "target", name);
    put_fates(out, fates);
    json_close(out, '}');
}

/* Makes the retry's first events as if to start it, so that it is refused for the same reasons. */
static int forecast_run(struct plan *plan, const char *run, struct error *err)
{
    const struct view_query *query = plan->query;
    char id[ID_SIZE];

    if (runs_check_not_retried(plan->db, query->project, run, err) < 0)
        return -1;
    id_new("run", id);
    scoped_record struct record *source = journal_load(plan->db, run, err);
    scoped_record struct record *retry =
        source ? origin_retry(&(struct origin){id, clock_unix_ms(), query->author,
                                               json_of(&plan->order), query->catalog, source,
                                               plan->db},
                              err)
               : NULL;
    plan->of_run = (struct fates){0};
    if (!retry || forecast_retry(plan->db, query->catalog, source, retry, &plan->amounts,
                                 count_write, plan, err) < 0)
        return -1;
    json_put(&plan->runs, "from_step", json_get(retry->fork, "from_step"));
    json_put_optional(&plan->runs, "subject", source->subject);
    put_fates(&plan->runs, &plan->of_run);
    return 0;
}

static int add_run(struct plan *plan, const char *run, struct error *err)
{
    json_open(&plan->runs, NULL, '{');
    json_put_str(&plan->runs, "run", run);
    if (forecast_run(plan, run, err) == 0) {
        plan->total++;
    } else if (error_is_ours(err)) {
        return -1;
    } else {
        if (err->kind == ERR_INVALID && !plan->invalid.code)
            plan->invalid = *err;
        retry_put_error(&plan->runs, "error", err);
        plan->skipped++;
    }
    json_close(&plan->runs, '}');
    return 0;
}

static int add_failure(void *arg, const char *run, const char *cause, struct error *err)
{
    struct plan *plan = arg;

    if (plan->named.root && !map_get(&plan->named, run))
        return 0;
    /* If its retry failed too, it is that which is retried. */
    if (runs_check_not_retried(plan->db, plan->query->project, run, err) < 0)
        return error_is_ours(err) ? -1 : 0;
    if (plan->total + plan->skipped < MAX_BATCH_RUNS)
        return add_run(plan, run, err);
    plan->remaining++;
    return 0;
}

static int add_matching(struct plan *plan, struct json given, struct error *err)
{
    scoped_failure_filter struct failure_filter filter = {0};

    if (failure_filter_read(given, plan->query->project, &filter, err) < 0)
        return -1;
    return failures_visit(plan->db, &filter, add_failure, plan, err);
}

/* With a filter, the runs only narrow it. */
static int add_named(struct plan *plan, struct json runs, bool filtered, struct error *err)
{
    char id[ID_SIZE];

    if (runs.text && (!json_count(runs) || json_count(runs) > MAX_BATCH_RUNS))
        return error_field(err, "invalid_field", "", "runs", "must have from 1 to %d ids",
                           MAX_BATCH_RUNS);
    json_each (run, runs) {
        if (!id_valid("run", json_copy(run, id, sizeof(id))))
            return error_field(err, "invalid_field", "", "runs", "each must be a run's id");
        if (map_get(&plan->named, id))
            continue;
        map_put(&plan->named, id, plan);
        if (!filtered && (runs_check_project(plan->db, plan->query->project, id, err) < 0 ||
                          add_run(plan, id, err) < 0))
            return -1;
    }
    return 0;
}

static int make_plan(struct plan *plan, struct json body, struct error *err)
{
    struct json runs = {0}, filter = {0};
    int64_t stop_after = 0;
    double rate = 0;
    bool dry_run = false;

    if (fields_check(body, "",
                     FIELDS("runs", "filter", "agent", "priority", "rate", "stop_after", "dry_run"),
                     err) < 0 ||
        field_get(body, "", "runs", JSON_ARRAY, &runs, err) < 0 ||
        field_get(body, "", "filter", JSON_OBJECT, &filter, err) < 0 ||
        queueing_check_priority(body, err) < 0 ||
        field_double(body, "", "rate", 0.001, 1000, &rate, err) < 0 ||
        field_int(body, "", "stop_after", 0, MAX_BATCH_RUNS, &stop_after, err) < 0 ||
        field_bool(body, "", "dry_run", &dry_run, err) < 0)
        return -1;
    if (!runs.text && !filter.text)
        return error_field(err, "missing_field", "", "runs",
                           "is required, unless there is a filter");
    json_open(&plan->order, NULL, '{');
    json_put_optional(&plan->order, "agent", json_get(body, "agent"));
    json_put_optional(&plan->order, "priority", json_get(body, "priority"));
    json_close(&plan->order, '}');
    if (add_named(plan, runs, filter.text != NULL, err) < 0 ||
        (filter.text && add_matching(plan, filter, err) < 0))
        return -1;
    if (plan->total || !plan->invalid.code)
        return 0;
    *err = plan->invalid;
    return -1;
}

int view_retry_plan(struct db *db, const struct view_query *query, struct buf *out,
                    struct error *err)
{
    struct plan plan = {db, query};
    int status = make_plan(&plan, query->body, err);

    json_open(out, NULL, '{');
    json_put_int(out, "total", plan.total);
    json_put_int(out, "skipped", plan.skipped);
    json_put_int(out, "remaining", plan.remaining);
    put_fates(out, &plan.all);
    json_open(out, "targets", '[');
    map_each(&plan.targets, put_target, out);
    json_close(out, ']');
    json_open(out, "runs", '[');
    buf_add(out, plan.runs.data, plan.runs.len);
    json_close(out, ']');
    json_close(out, '}');
    buf_free(&plan.order);
    buf_free(&plan.runs);
    map_free(&plan.named);
    map_free_with_values(&plan.targets);
    map_free_with_values(&plan.amounts);
    return status;
}
