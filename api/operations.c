/* The routes of docs/operations/server.md. */
#include "api/handlers.h"

#include "base/json/write.h"
#include "base/log.h"
#include "base/mem.h"
#include "server/archive/retention.h"
#include "server/cluster/cluster.h"
#include "server/sandbox/sandbox.h"
#include "storage/directory/restored.h"
#include "storage/store.h"

#include <inttypes.h>

int readiness(struct request *request, void *context, struct error *err)
{
    const struct api *api = context;
    struct buf body = {0};

    if (store_available(api->store, err) < 0)
        return error_set(err, ERR_UNAVAILABLE, "not_ready", "%s", err->message);
    if (runner_ready(api->runner, err) < 0)
        return -1;
    if (cluster_is_leaving(api->cluster))
        return error_set(err, ERR_UNAVAILABLE, "shutting_down", "the server is shutting down");
    if (!store_writable(api->store))
        return error_set(err, ERR_UNAVAILABLE, "not_ready", "the database cannot be written%s",
                         store_is_full(api->store) ? ", as its disk is full" : "");
    if (!sandbox_pool_healthy(api->sandboxes))
        return error_set(err, ERR_UNAVAILABLE, "not_ready", "sandboxes are failing to start");
    json_open(&body, NULL, '{');
    json_put_str(&body, "status", "ready");
    json_close(&body, '}');
    request_reply_json(request, 200, &body);
    return 0;
}

int reload_request(struct request *request, void *context, struct error *err)
{
    struct api *api = context;

    if (api->stopping)
        return error_set(err, ERR_UNAVAILABLE, "shutting_down", "the server is shutting down");
    *array_push(api->reloads, api->reload_count) = request;
    return 0;
}

void reload_answer(struct request *request, struct json needs_restart, const struct error *err)
{
    struct buf body = {0};
    struct error refusal;

    if (err) {
        error_set(&refusal, ERR_UNPROCESSABLE, "invalid_configuration", "%s", err->message);
        request_fail(request, &refusal);
        return;
    }
    json_open(&body, NULL, '{');
    json_put(&body, "needs_restart", needs_restart);
    json_close(&body, '}');
    request_reply_json(request, 200, &body);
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

struct restored_job {
    struct request *request;
    struct runner *runner;
    bool clears;
    struct restored_runs count; /* Before that. */
};

static int run_restored(struct db *db, void *arg, struct error *err)
{
    struct restored_job *job = arg;

    if (restored_count(db, &job->count, err) < 0)
        return -1;
    return job->clears ? restored_clear(db, err) : 0;
}

static void on_restored(void *arg, const struct error *err)
{
    scoped_free struct restored_job *job = arg;
    struct buf body = {0};

    if (err) {
        request_fail(job->request, err);
        return;
    }
    if (job->clears)
        runner_review_waits(job->runner);
    if (job->clears && job->count.runs)
        log_info(NULL, "%s cleared the mark of the restored runs: %" PRId64,
                 job->request->caller.name, job->count.runs);
    json_open(&body, NULL, '{');
    json_put_int(&body, "runs", job->count.runs);
    json_put_int(&body, "unfinished", job->count.unfinished);
    json_close(&body, '}');
    request_reply_json(job->request, 200, &body);
}

int restored_show(struct request *request, void *context, struct error *err)
{
    const struct api *api = context;

    store_read(api->store, request->caller.project, run_restored, on_restored,
               xnew(struct restored_job, request));
    return 0;
}

int restored_delete(struct request *request, void *context, struct error *err)
{
    const struct api *api = context;

    store_write(api->store, run_restored, on_restored,
                xnew(struct restored_job, request, api->runner, .clears = true));
    return 0;
}
