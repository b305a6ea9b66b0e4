#include "api/reply.h"

#include "base/clock.h"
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
    char *run;
    struct runner_watch *watch;
    struct event *timer;
};

struct run_reply *run_reply_new(struct api *api, struct request *request, int status,
                                struct error *err)
{
    double wait = 0;

    if (query_seconds(&request->query, "wait", MAX_WAIT_SECONDS, &wait, err) < 0)
        return NULL;
    struct run_reply *reply = xalloc(sizeof(*reply));
    *reply = (struct run_reply){.api = api,
                                .request = request,
                                .status = status,
                                .deadline_ms = clock_monotonic_ms() + (int64_t)(wait * 1000)};
    return reply;
}

static void run_reply_free(struct run_reply *reply)
{
    if (reply->watch)
        runner_unwatch(reply->watch);
    if (reply->timer)
        event_free(reply->timer);
    free(reply->run);
    free(reply);
}

static void send_run(void *arg)
{
    struct run_reply *reply = arg;
    const struct view_query query = {.run = reply->run};
    scoped_buf struct buf body = {0};
    struct error err;

    if (reply->status == 201) {
        scoped_free char *location = xprintf("/v1/runs/%s", reply->run);
        request_set_header(reply->request, "Location", location);
    }
    if (view_run(store_loop_db(reply->api->store), &query, &body, &err) < 0)
        request_fail(reply->request, &err);
    else
        request_reply_json(reply->request, reply->status, &body);
    run_reply_free(reply);
}

static void on_run_changed(void *arg, bool settled)
{
    if (settled)
        send_run(arg);
}

static void on_time_up(evutil_socket_t fd, short what, void *arg)
{
    send_run(arg);
}

/* If the run cannot be read, there is nothing to wait for: send_run() reports why. */
static bool is_under_way(const struct run_reply *reply)
{
    bool settled = false;
    struct error ignored;

    return view_settled(store_loop_db(reply->api->store), reply->run, &settled, &ignored) == 0 &&
           !settled;
}

void run_reply_start(void *arg, const char *run, const struct error *err)
{
    struct run_reply *reply = arg;
    int64_t left = reply->deadline_ms - clock_monotonic_ms();
    struct timeval delay = clock_timeval(left);

    if (err) {
        request_fail(reply->request, err);
        run_reply_free(reply);
        return;
    }
    reply->run = xstrdup(run);
    if (id_valid("run", run))
        memcpy(reply->request->run, run, strlen(run) + 1);
    if (left <= 0 || !is_under_way(reply) || !request_hold(reply->request, send_run, reply)) {
        send_run(reply);
        return;
    }
    /* No wake-up is lost: a commit that the check missed is announced on a later turn of the loop.
     */
    reply->watch = runner_watch(reply->api->runner, run, on_run_changed, reply);
    reply->timer = evtimer_new(reply->api->base, on_time_up, reply);
    evtimer_add(reply->timer, &delay);
}

struct view_job {
    struct request *request;
    view_function *view;
    struct view_query query;
    int status;
    struct buf body;
    struct buf out;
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
    struct view_job *job = xalloc(sizeof(*job));

    *job = (struct view_job){request, view, *query, status};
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

void change_reply(struct api *api, struct request *request, view_function *change,
                  const struct view_query *query, int status)
{
    store_write(api->store, run_view, send_view, view_job_new(api, request, change, query, status));
}
