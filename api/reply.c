#include "api/reply.h"

#include "api/run_cache.h"
#include "api/run_wait.h"
#include "base/clock.h"
#include "base/io/timer.h"
#include "base/mem.h"
#include "storage/store.h"

#include <event2/event.h>
#include <string.h>

#define MAX_PAGE 1000
#define MAX_WAIT_SECONDS 3600

struct run_reply {
    struct api *api;
    struct request *request;
    int status;
    int64_t deadline_ms;
    struct run_wait *wait;
    struct event *timer;
};

struct run_reply *run_reply_new(struct api *api, struct request *request, int status,
                                struct error *err)
{
    double wait = 0;

    if (query_seconds(&request->query, "wait", MAX_WAIT_SECONDS, &wait, err) < 0)
        return NULL;
    return xnew(struct run_reply, .api = api, .request = request, .status = status,
                .deadline_ms = clock_monotonic_ms() + (int64_t)(wait * 1000));
}

static void send_run(void *arg, struct buf *run, const struct error *err)
{
    scoped_free struct run_reply *reply = arg;

    if (reply->timer)
        event_free(reply->timer);
    if (err)
        request_fail(reply->request, err);
    else
        request_reply_json(reply->request, reply->status, run);
}

static void stop_waiting(void *arg)
{
    const struct run_reply *reply = arg;

    run_wait_hurry(reply->wait);
}

static void on_time_up(evutil_socket_t fd, short what, void *arg)
{
    stop_waiting(arg);
}

void run_reply_start(void *arg, const char *run, const struct error *err)
{
    struct run_reply *reply = arg;
    struct request *request = reply->request;
    int64_t left = reply->deadline_ms - clock_monotonic_ms();
    scoped_buf struct buf cached = {0};

    if (err) {
        /* Another server will take the command that this one has refused. */
        if (store_is_shared(reply->api->store) &&
            (strcmp(err->code, "not_held") == 0 || strcmp(err->code, "shutting_down") == 0))
            request_set_header(request, RETRY_HEADER, "true");
        send_run(reply, NULL, err);
        return;
    }
    if (id_valid("run", run))
        memcpy(request->run, run, strlen(run) + 1);
    if (reply->status == 201) {
        scoped_free char *location = xprintf("/v1/runs/%s", run);
        request_set_header(request, "Location", location);
    }
    if (run_cache_get(reply->api->run_cache, store_revision(reply->api->store),
                      request->caller.project, run, &cached)) {
        send_run(reply, &cached, NULL);
        return;
    }
    bool waits = left > 0 && request_hold(request, stop_waiting, reply);
    reply->wait =
        run_wait_start(reply->api, request->caller.project, run, view_run, waits, send_run, reply);
    if (waits) {
        reply->timer = evtimer_new(reply->api->base, on_time_up, reply);
        timer_start(reply->timer, left);
    }
}

struct view_job {
    struct request *request;
    view_function *view;
    struct view_query query;
    int status;
    struct buf body;
    struct buf out;
    struct store *store; /* These two are for a change that follows. */
    view_function *change;
};

static int run_view(struct db *db, void *arg, struct error *err)
{
    struct view_job *job = arg;

    return job->view(db, &job->query, &job->out, err);
}

static void send_view(void *arg, const struct error *err)
{
    struct view_job *job = arg;

    if (err)
        request_fail(job->request, err);
    else
        request_reply_json(job->request, job->status, &job->out);
    buf_free(&job->body);
    buf_free(&job->out);
    free(job);
}

static struct view_job *view_job_new(struct api *api, struct request *request, view_function *view,
                                     const struct view_query *query, int status)
{
    struct view_job *job = xnew(struct view_job, request, view, *query, status);

    buf_add(&job->body, query->body.text, query->body.len);
    job->query.body = json_of(&job->body);
    job->query.author = request->caller.name;
    job->query.project = request->caller.project;
    job->query.catalog = runner_catalog(api->runner, request->caller.project);
    return job;
}

int view_read_limit(const struct request *request, struct view_query *query, struct error *err)
{
    return query_int(&request->query, "limit", 1, MAX_PAGE, &query->limit, err);
}

void view_reply(struct api *api, struct request *request, view_function *view,
                const struct view_query *query)
{
    store_read(api->store, request->caller.project, run_view, send_view,
               view_job_new(api, request, view, query, 200));
}

void long_view_reply(struct api *api, struct request *request, view_function *view,
                     const struct view_query *query)
{
    store_read_long(api->store, request->caller.project, run_view, send_view,
                    view_job_new(api, request, view, query, 200));
}

int list_reply(struct api *api, struct request *request, view_function *view, struct error *err)
{
    struct view_query query = {.run = query_get(&request->segments, "id"),
                               .search = query_get(&request->query, "search"),
                               .cursor = query_get(&request->query, "cursor")};

    if (view_read_limit(request, &query, err) < 0)
        return -1;
    view_reply(api, request, view, &query);
    return 0;
}

void change_reply(struct api *api, struct request *request, view_function *change,
                  const struct view_query *query, int status)
{
    store_write(api->store, run_view, send_view, view_job_new(api, request, change, query, status));
}

static void on_checked(void *arg, const struct error *err)
{
    struct view_job *job = arg;

    if (err || job->request->revoked) {
        send_view(job, err);
        return;
    }
    buf_free(&job->body);
    job->body = job->out;
    job->out = (struct buf){0};
    job->query.body = json_of(&job->body);
    job->view = job->change;
    store_write(job->store, run_view, send_view, job);
}

void checked_change_reply(struct api *api, struct request *request, view_function *check,
                          view_function *change, const struct view_query *query)
{
    struct view_job *job = view_job_new(api, request, check, query, 200);

    job->store = api->store;
    job->change = change;
    store_read(api->store, request->caller.project, run_view, on_checked, job);
}
