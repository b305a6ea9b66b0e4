#include "server/views/retries.h"

#include "base/crypto.h"
#include "base/json/fields.h"
#include "base/json/write.h"
#include "server/request/stored_agents.h"
#include "server/views/page.h"
#include "storage/jobs/retry_batches.h"

#include <stdio.h>
#include <string.h>

#define DEFAULT_RATE 10
#define DEFAULT_STOP_AFTER 3
#define DEFAULT_BATCHES 20
#define DEFAULT_RUNS 100

void retry_put_error(struct buf *out, const char *key, const struct error *err)
{
    json_open(out, key, '{');
    json_put_str(out, "code", err->code);
    json_put_str(out, "message", err->message);
    json_close(out, '}');
}

struct progress {
    int64_t total, counts[ITEM_STATE_COUNT], as_before, departed;
};

static int count_item(void *arg, const struct retry_item *item, struct error *err)
{
    struct progress *progress = arg;

    progress->total++;
    progress->counts[item->state]++;
    progress->as_before += item->as_before;
    progress->departed += item->departed;
    return 0;
}

/* Only lists use the page, and only that of a batch's runs the status. */
struct writer {
    struct db *db;
    struct buf *out;
    struct list_page page;
    const char *status;
};

static int put_batch(void *arg, const struct retry_batch *batch, struct error *err)
{
    const struct writer *writer = arg;
    struct buf *out = writer->out;
    struct progress progress = {0};

    if (retry_batches_items(writer->db, batch->id, 0, true, count_item, &progress, err) < 0)
        return -1;
    json_open(out, NULL, '{');
    json_put_str(out, "id", batch->id);
    json_put_str(out, "status", batch->status);
    json_put_str(out, "author", batch->author);
    json_put_time(out, "created_at", batch->at);
    json_put_time(out, "ended_at", batch->ended_at);
    json_put_str(out, "cancelled_by", *batch->cancelled_by ? batch->cancelled_by : NULL);
    json_put_int(out, "total", progress.total);
    json_open(out, "counts", '{');
    for (int i = 0; i < ITEM_STATE_COUNT; i++)
        json_put_int(out, item_state_names[i], progress.counts[i]);
    json_close(out, '}');
    json_put_int(out, "failed_as_before", progress.as_before);
    json_put_int(out, "departed", progress.departed);
    json_splice(out, batch->settings);
    json_close(out, '}');
    return 0;
}

int view_retry_batch(struct db *db, const struct view_query *query, struct buf *out,
                     struct error *err)
{
    return retry_batches_get(db, query->project, query->run, put_batch, &(struct writer){db, out},
                             err);
}

static int list_batch(void *arg, const struct retry_batch *batch, struct error *err)
{
    struct list_page *page = &((struct writer *)arg)->page;

    if (!page_takes(page, PAGE_BYTES))
        return 1;
    snprintf(page->last, sizeof(page->last), "%s", batch->id);
    return put_batch(arg, batch, err);
}

int view_retry_batches(struct db *db, const struct view_query *query, struct buf *out,
                       struct error *err)
{
    if (query->cursor && !id_valid("batch", query->cursor))
        return page_bad_cursor(err);
    struct writer writer = {db, out, page_begin(out, query, DEFAULT_BATCHES)};
    return retry_batches_list(db, query->project, query->cursor, list_batch, &writer, err) < 0
               ? -1
               : page_end(&writer.page);
}

static int list_item(void *arg, const struct retry_item *item, struct error *err)
{
    struct writer *writer = arg;
    struct buf *out = writer->out;

    if (writer->status && strcmp(writer->status, item_state_names[item->state]) != 0)
        return 0;
    if (!page_takes(&writer->page, PAGE_BYTES))
        return 1;
    json_open(out, NULL, '{');
    json_put_str(out, "run", item->run);
    json_put_str(out, "retry", *item->retry ? item->retry : NULL);
    json_put_str(out, "status", item_state_names[item->state]);
    json_put_bool(out, "failed_as_before", item->as_before);
    json_put_bool(out, "departed", item->departed);
    json_put(out, "error", item->error);
    json_close(out, '}');
    page_reached(&writer->page, item->position);
    return 0;
}

int view_retry_batch_runs(struct db *db, const struct view_query *query, struct buf *out,
                          struct error *err)
{
    const char *const *name = item_state_names;
    int after = 0;

    while (query->status && *name && strcmp(*name, query->status) != 0)
        name++;
    if (!*name)
        return error_field(
            err, "invalid_parameter", "", "status",
            "expected one of: pending, running, waiting, succeeded, failed, cancelled, skipped");
    if (page_read_number(query->cursor, &after, err) < 0 ||
        retry_batches_check_project(db, query->project, query->run, err) < 0)
        return -1;
    struct writer writer = {db, out, page_begin(out, query, DEFAULT_RUNS), query->status};
    return retry_batches_items(db, query->run, after, true, list_item, &writer, err) < 0
               ? -1
               : page_end(&writer.page);
}

int retry_batch_cancel(struct db *db, const struct view_query *query, struct buf *out,
                       struct error *err)
{
    if (retry_batches_check_project(db, query->project, query->run, err) < 0 ||
        retry_batches_end(db, query->run, "cancelled", query->author, clock_unix_ms(), err) < 0)
        return -1;
    return view_retry_batch(db, query, out, err);
}

static void put_settings(struct buf *out, struct json body, struct json plan)
{
    struct json rate = json_get(body, "rate"), stop_after = json_get(body, "stop_after");

    json_open(out, NULL, '{');
    json_put(out, "filter", json_get(body, "filter"));
    json_put(out, "agent", json_get(body, "agent"));
    json_put_double(out, "rate", json_double(rate, DEFAULT_RATE));
    json_put_int(out, "stop_after", json_int(stop_after, DEFAULT_STOP_AFTER));
    json_put_except(out, "forecast", plan, FIELDS("runs"));
    json_close(out, '}');
}

/* A stored agent is filled in now, so that every retry gets the same version. */
static int put_order(struct db *db, const struct view_query *query, struct buf *out,
                     struct error *err)
{
    struct json agent = json_get(query->body, "agent");
    scoped_buf struct buf expanded = {0};

    if (json_present(agent) && stored_agents_expand(db, query->project, agent, &expanded, err) < 0)
        return -1;
    json_open(out, NULL, '{');
    json_put_optional(out, "agent", json_of(&expanded));
    json_put_optional(out, "priority", json_get(query->body, "priority"));
    json_close(out, '}');
    return 0;
}

static int insert_batch(struct db *db, const struct view_query *query, struct json plan,
                        const char *request, char id[ID_SIZE], struct error *err)
{
    scoped_buf struct buf settings = {0}, order = {0};
    struct json runs = json_get(plan, "runs");
    int64_t position = 0;
    char run[ID_SIZE];

    if (!json_int(json_get(plan, "total"), 0)) {
        scoped_free char *why =
            json_strdup(json_get(json_get(json_at(runs, 0), "error"), "message"));
        return error_set(err, ERR_CONFLICT, "nothing_to_retry", "there is nothing to retry: %s",
                         why ? why : "no failure matches that has not been retried");
    }
    id_new("batch", id);
    put_settings(&settings, query->body, plan);
    if (put_order(db, query, &order, err) < 0 ||
        retry_batches_insert(db,
                             &(struct retry_batch){id, query->project, query->author, "running",
                                                   request, clock_unix_ms(),
                                                   .settings = json_of(&settings),
                                                   .order = json_of(&order)},
                             err) < 0)
        return -1;
    json_each (item, runs)
        if (retry_batches_add(db, id, ++position, json_copy(json_get(item, "run"), run, ID_SIZE),
                              json_int(json_get(item, "asked"), 0) > 0, json_get(item, "error"),
                              err) < 0)
            return -1;
    return 0;
}

int retry_batch_create(struct db *db, const struct view_query *query, struct json plan,
                       struct buf *out, struct error *err)
{
    scoped_buf struct buf canonical = {0};
    char request[DIGEST_SIZE], id[ID_SIZE];

    if (json_canonical(&canonical, query->body, err) < 0)
        return -1;
    sha256_hex(canonical.data, canonical.len, request);
    int found = retry_batches_find(db, query->project, request,
                                   json_int(json_get(plan, "total"), 0) > 0, id, err);
    if (found < 0 || (!found && insert_batch(db, query, plan, request, id, err) < 0))
        return -1;
    return view_retry_batch(db, &(struct view_query){id, query->project}, out, err);
}
