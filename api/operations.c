/* The routes of docs/operations.md. */
#include "api/handlers.h"

#include "base/json/write.h"
#include "server/archive/retention.h"
#include "server/sandbox/sandbox.h"
#include "storage/store.h"

int readiness(struct request *request, void *context, struct error *err)
{
    const struct api *api = context;
    struct buf body = {0};

    if (runner_ready(api->runner, err) < 0)
        return -1;
    if (!store_writable(api->store))
        return error_set(err, ERR_UNAVAILABLE, "not_ready", "the database cannot be written");
    if (!sandbox_pool_healthy(api->sandboxes))
        return error_set(err, ERR_UNAVAILABLE, "not_ready", "sandboxes are failing to start");
    json_open(&body, NULL, '{');
    json_put_str(&body, "status", "ready");
    json_close(&body, '}');
    request_reply_json(request, 200, &body);
    return 0;
}

static void on_deleted(void *request, struct json deleted, const struct error *err)
{
    struct buf body = {0};

    if (err) {
        request_fail(request, err);
        return;
    }
    json_open(&body, NULL, '{');
    json_put(&body, "deleted", deleted);
    json_close(&body, '}');
    request_reply_json(request, 200, &body);
}

int runs_delete(struct request *request, void *context, struct error *err)
{
    const struct api *api = context;
    bool whole_family = false;

    if (query_bool(&request->query, "family", &whole_family, err) < 0)
        return -1;
    retention_delete(api->retention, query_get(&request->segments, "id"), whole_family, on_deleted,
                     request);
    return 0;
}
