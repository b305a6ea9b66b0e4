#include "server/views/view.h"

#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/mem.h"
#include "server/egress/credentials.h"
#include "server/request/origin.h"
#include "server/request/trial.h"
#include "server/views/grants.h"
#include "server/views/page.h"
#include "server/views/render.h"
#include "server/views/run_state.h"
#include "server/views/sub_agent_wait.h"
#include "storage/artifacts.h"
#include "storage/index/queue.h"
#include "storage/index/steps.h"
#include "storage/tables/failures.h"
#include "storage/tables/journal.h"
#include "storage/tables/ledger.h"
#include "storage/tables/runs.h"

#include <stdio.h>
#include <string.h>

#define DEFAULT_RUNS 50
#define DEFAULT_ARTIFACTS 1000

/* Only view_runs() uses the page. */
struct run_writer {
    struct db *db;
    struct buf *out;
    struct list_page *page;
};

static int put_blocker(struct db *db, const struct run_row *row, struct buf *out, struct error *err)
{
    char blocker[ID_SIZE] = "";

    if (strcmp(row->status, "queued") == 0 &&
        queue_index_find_blocker(db, row->id, clock_unix_ms(), blocker, err) < 0)
        return -1;
    if (*blocker)
        json_put_str(out, "blocked_by", blocker);
    return 0;
}

static int put_run(void *arg, const struct run_row *row, struct error *err)
{
    const struct run_writer *writer = arg;

    json_open(writer->out, NULL, '{');
    json_splice(writer->out, row->head);
    int status = run_state_put(writer->db, row, writer->out, err);
    if (status == 0)
        status = sub_agent_wait_put(writer->db, row, writer->out, err);
    if (status == 0)
        status = put_blocker(writer->db, row, writer->out, err);
    if (status == 0)
        status = failures_put_standing(writer->db, row->id, writer->out, err);
    json_close(writer->out, '}');
    return status;
}

int view_run(struct db *db, const struct view_query *query, struct buf *out, struct error *err)
{
    return runs_get(db, query->project, query->run, put_run, &(struct run_writer){db, out}, err);
}

static int list_run(void *arg, const struct run_row *row, struct error *err)
{
    struct list_page *page = ((struct run_writer *)arg)->page;

    if (!page_takes(page, PAGE_BYTES))
        return 1;
    snprintf(page->last, sizeof(page->last), "%s", row->id);
    return put_run(arg, row, err);
}

static int name_index(const char *const *names, const char *name)
{
    for (int i = 0; names[i]; i++)
        if (strcmp(names[i], name) == 0)
            return i;
    return -1;
}

int view_runs(struct db *db, const struct view_query *query, struct buf *out, struct error *err)
{
    if (query->status && name_index(run_status_names, query->status) < 0)
        return error_field(
            err, "invalid_parameter", "", "status",
            "expected one of: queued, running, waiting, succeeded, failed, cancelled");
    if (query->waiting_for &&
        name_index(FIELDS("decision", "sleep", "signal", "outage"), query->waiting_for) < 0)
        return error_field(err, "invalid_parameter", "", "waiting_for",
                           "expected one of: decision, sleep, signal, outage");
    if (query->cursor && !id_valid("run", query->cursor))
        return page_bad_cursor(err);
    if (query->kind && name_index(run_kind_names, query->kind) < 0)
        return error_field(err, "invalid_parameter", "", "kind",
                           "expected one of: run, replay, fork, follow_up, child");
    int outcome = query->write_outcome ? name_index(write_outcome_names, query->write_outcome) : 0;
    if (outcome < 0)
        return error_field(err, "invalid_parameter", "", "write_outcome",
                           "expected one of: done, refused, unknown");
    scoped_buf struct buf target = {0};
    if (query->tool)
        json_put_str(&target, NULL, query->tool);
    struct run_filter filter = {.project = query->project,
                                .before = query->cursor,
                                .status = query->status,
                                .waiting_for = query->waiting_for,
                                .kind = query->kind,
                                .family = query->family,
                                .search = query->search,
                                .agent = query->agent,
                                .created = query->created,
                                .metadata = query->body,
                                .cause = query->cause,
                                .target = json_of(&target),
                                .by_write_outcome = query->write_outcome != NULL,
                                .write_outcome = (enum write_outcome)outcome,
                                .for_person = query->for_person};
    struct list_page page = page_begin(out, query, DEFAULT_RUNS);
    struct run_writer writer = {db, page.out, &page};
    return runs_list(db, &filter, list_run, &writer, err) < 0 ? -1 : page_end(&page);
}

struct artifact_page {
    struct list_page page;
    int passed, skip;
};

static int list_artifact(void *arg, const struct artifact *artifact, struct error *err)
{
    struct artifact_page *list = arg;

    if (list->skip) {
        list->skip--;
        return 0;
    }
    if (!page_takes(&list->page, PAGE_BYTES))
        return 1;
    render_artifact(list->page.out, artifact);
    page_reached(&list->page, ++list->passed);
    return 0;
}

int view_artifacts(struct db *db, const struct view_query *query, struct buf *out,
                   struct error *err)
{
    struct artifact_page list = {0};
    struct run_size size;
    int number = 0, found = 0;

    if (page_read_number(query->cursor, &list.passed, err) < 0 ||
        steps_open(db, query->run, &size, err) < 0)
        return -1;
    list.skip = list.passed;
    list.page = page_begin(out, query, DEFAULT_ARTIFACTS);
    while (!list.page.more &&
           (found = steps_next_with_artifacts(db, query->run, &number, &list.skip, err)) > 0) {
        scoped_part struct run_part part = {0};
        if (steps_read(db, query->run, number, &part, err) < 0 ||
            artifacts_of_step(db, query->run, &part.step, list_artifact, &list, err) < 0)
            return -1;
    }
    return found < 0 ? -1 : page_end(&list.page);
}

/* A plan has no use for the request's credentials, but refuses them as the request would. */
static int read_plan_request(const struct view_query *query, struct buf *body, struct error *err)
{
    scoped_credentials struct credentials *given = NULL;

    credentials_strip(body, query->body);
    return credentials_read(query->body, "", &given, err);
}

int view_run_plan(struct db *db, const struct view_query *query, struct buf *out, struct error *err)
{
    scoped_buf struct buf body = {0};
    char id[ID_SIZE];

    if (read_plan_request(query, &body, err) < 0)
        return -1;
    id_new("run", id);
    scoped_record struct record *record = origin_create(&(struct origin){.id = id,
                                                                         .author = query->author,
                                                                         .body = json_of(&body),
                                                                         .catalog = query->catalog,
                                                                         .db = db},
                                                        err);
    if (!record)
        return -1;
    json_open(out, NULL, '{');
    json_put(out, "agent", record->agent);
    grants_write(out, "grants", record);
    json_put(out, "runtime", json_get(record->created, "runtime"));
    json_put(out, "inputs", json_get(record->created, "inputs"));
    json_put(out, "prompt", record->prompt);
    json_close(out, '}');
    return 0;
}

enum plan_list {
    PLAN_KEPT,
    PLAN_REUSABLE,
    PLAN_IN_DOUBT
};

struct fork_plan {
    const struct record *source;
    int from_step;
    bool any;
    struct buf lists[PLAN_IN_DOUBT + 1];
};

static void sort_write(void *arg, const struct recorded_write *write)
{
    struct fork_plan *plan = arg;
    struct json request = json_of(&write->request);
    const struct call *holder = map_get(&plan->source->calls_by_effect, write->id);
    bool kept = holder && holder->step->number < plan->from_step &&
                call_freedom(plan->source, holder) == HELD;
    struct buf *list = &plan->lists[write->outcome != WRITE_DONE ? PLAN_IN_DOUBT
                                    : kept                       ? PLAN_KEPT
                                                                 : PLAN_REUSABLE];

    plan->any = true;
    if (!request.text)
        return;
    json_open(list, NULL, '{');
    json_put_str(list, "run", write->run);
    json_put(list, "step", json_get(request, "step"));
    json_put(list, "target", json_get(request, "target"));
    json_put(list, "arguments", json_get(request, "arguments"));
    json_put_str(list, "effect_id", write->id);
    json_close(list, '}');
}

int view_fork_plan(struct db *db, const struct view_query *query, struct buf *out,
                   struct error *err)
{
    static const char *const names[] = {"kept", "reusable", "in_doubt"};
    scoped_record struct record *source = journal_load_lean(db, query->run, err);
    struct json writes = json_get(query->body, "writes");
    struct fork_plan plan = {source};
    scoped_buf struct buf body = {0};

    if (!source || read_plan_request(query, &body, err) < 0 ||
        origin_fork_step(source, json_of(&body), &plan.from_step, err) < 0)
        return -1;
    int status = ledger_list(db, source->family, sort_write, &plan, err);
    if (json_is(json_get(source->guard, "writes"), "deny"))
        writes = json_get(source->guard, "writes");
    if (trial_is_asked(query->body))
        writes = JSON_LITERAL("\"deny\"");
    if (!json_present(writes))
        writes = json_get(source->created, "writes");
    if (!json_present(writes))
        writes = plan.any ? JSON_LITERAL("\"ask\"") : JSON_LITERAL("\"live\"");
    json_open(out, NULL, '{');
    json_put_int(out, "from_step", plan.from_step);
    json_put(out, "writes", writes);
    for (size_t i = 0; i < countof(names); i++) {
        json_open(out, names[i], '[');
        buf_add(out, plan.lists[i].data, plan.lists[i].len);
        json_close(out, ']');
        buf_free(&plan.lists[i]);
    }
    json_close(out, '}');
    return status;
}
