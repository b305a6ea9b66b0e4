/* /v1/retries. */
#include "api/handlers.h"

#include "api/reply.h"
#include "base/json/fields.h"
#include "base/mem.h"
#include "server/jobs/retries.h"
#include "server/views/retries.h"

static const char *batch_of(const struct request *request)
{
    return query_get(&request->segments, "batch");
}

static void send_forecast(void *request, struct buf *forecast, const struct error *err)
{
    if (err)
        request_fail(request, err);
    else
        request_reply_json(request, 200, forecast);
}

static void send_batch(void *request, struct buf *batch, const struct error *err)
{
    if (err) {
        request_fail(request, err);
        return;
    }
    scoped_free char *id = json_strdup(json_get(json_of(batch), "id"));
    scoped_free char *location = xprintf("/v1/retries/%s", id);
    request_set_header(request, "Location", location);
    request_reply_json(request, 201, batch);
}

int retries_create(struct request *request, void *context, struct error *err)
{
    const struct api *api = context;
    struct run_request order = {.author = request->caller.name, .project = request->caller.project};
    bool in_query = false, in_body = false;

    if (query_bool(&request->query, "dry_run", &in_query, err) < 0 ||
        request_json(request, &order.body, err) < 0 ||
        field_bool(order.body, "", "dry_run", &in_body, err) < 0)
        return -1;
    if (in_query || in_body)
        retries_forecast(api->retries, &order, send_forecast, request);
    else
        retries_start(api->retries, &order, send_batch, request);
    return 0;
}

int retries_index(struct request *request, void *api, struct error *err)
{
    return list_reply(api, request, view_retry_batches, err);
}

int retries_show(struct request *request, void *api, struct error *err)
{
    view_reply(api, request, view_retry_batch, &(struct view_query){batch_of(request)});
    return 0;
}

int retries_runs(struct request *request, void *api, struct error *err)
{
    struct view_query query = {batch_of(request), .status = query_get(&request->query, "status"),
                               .cursor = query_get(&request->query, "cursor")};

    if (view_read_limit(request, &query, err) < 0)
        return -1;
    view_reply(api, request, view_retry_batch_runs, &query);
    return 0;
}

int retries_cancel(struct request *request, void *api, struct error *err)
{
    change_reply(api, request, retry_batch_cancel, &(struct view_query){batch_of(request)}, 200);
    return 0;
}
