#include "api/mcp/call.h"

#include "api/mcp/mcp.h"
#include "api/mcp/reply.h"
#include "base/io/timer.h"
#include "base/json/write.h"
#include "base/mem.h"
#include "server/http/problem.h"
#include "server/runner/runner.h"
#include "storage/store.h"

#include <stdio.h>
#include <string.h>

/* Without a handshake, a client cancels by closing the connection, and also sends a call again if
 * that breaks. Only time tells the two apart. */
#define GRACE_MS 10000

/* Of calls with one identity, only one at a time is starting or confirming. So none can miss the
 * row of another, or find one that is about to go. */
enum phase {
    PHASE_QUEUED, /* Behind such a call. */
    PHASE_STARTING,
    PHASE_FOLLOWING,
    PHASE_CONFIRMING, /* The reply has been sent. */
    PHASE_ENDED,      /* To be freed when it is no longer busy. */
};

struct mcp_call {
    LIST_ENTRY(mcp_call) link;
    struct api *api;
    struct mcp_request asked;
    struct caller caller;
    char *site, *session, *python_agent, *traceparent; /* All but the first may be NULL. */
    struct mcp_reply *reply; /* NULL once the client has gone, or has been answered. */
    enum phase phase;
    struct runner_watch *watch;
    struct event *timer; /* Ends the wait; or, once the client has gone, the grace. */
    int64_t deadline_ms;
    bool is_repeat, is_late, is_cancelled;
    bool busy, stale; /* A job or a command is under way; and what it reads may be too early. */
    char identity[DIGEST_SIZE];

    /* While the call is busy, these are the job's. */
    struct mcp_plan plan;
    struct mcp_result_query query;
    int standing;
    struct buf response;
};

static void admit(struct mcp_call *call);
static void look(struct mcp_call *call);

void mcp_request_free(struct mcp_request *asked)
{
    mcp_arguments_free(&asked->arguments);
    buf_free(&asked->text);
}

static struct mcp_call *find_same(struct api *api, const char *identity, enum phase phase,
                                  const struct mcp_call *except)
{
    struct mcp_call *call;

    LIST_FOREACH (call, &api->mcp_calls, link)
        if (*identity && call != except && call->phase == phase &&
            strcmp(call->identity, identity) == 0)
            return call;
    return NULL;
}

static bool is_held_up(struct api *api, const char *identity)
{
    return find_same(api, identity, PHASE_STARTING, NULL) ||
           find_same(api, identity, PHASE_CONFIRMING, NULL);
}

static void admit_queued(struct api *api, const char *of)
{
    scoped_free char *identity = xstrdup(of);
    struct mcp_call *next;

    while (!is_held_up(api, identity) && (next = find_same(api, identity, PHASE_QUEUED, NULL)))
        admit(next);
}

static void stop_waiting(struct mcp_call *call)
{
    runner_unwatch(call->watch);
    call->watch = NULL;
    evtimer_del(call->timer);
}

static void discard(struct mcp_call *call)
{
    call->phase = PHASE_ENDED;
    stop_waiting(call);
    if (call->busy)
        return;
    LIST_REMOVE(call, link);
    event_free(call->timer);
    mcp_request_free(&call->asked);
    buf_free(&call->plan.body);
    buf_free(&call->response);
    free(call->site);
    free(call->session);
    free(call->python_agent);
    free(call->traceparent);
    free(call);
}

static void end(struct mcp_call *call)
{
    struct api *api = call->api;
    scoped_free char *identity = xstrdup(call->identity);

    discard(call);
    admit_queued(api, identity);
}

void mcp_calls_end(struct api *api)
{
    for (struct mcp_call *call = LIST_FIRST(&api->mcp_calls), *next; call; call = next) {
        next = LIST_NEXT(call, link);
        discard(call);
    }
}

bool mcp_calls_leave(struct api *api, const char *project)
{
    bool have_left = true;

    for (struct mcp_call *call = LIST_FIRST(&api->mcp_calls), *next; call; call = next) {
        next = LIST_NEXT(call, link);
        if (strcmp(call->caller.project, project) != 0)
            continue;
        if (call->reply || call->busy)
            have_left = false;
        else
            discard(call);
    }
    return have_left;
}

static int delete_row(struct db *db, void *arg, struct error *err)
{
    return mcp_calls_delete(db, &((struct mcp_call *)arg)->plan.row, err);
}

/* A row that stays can only make a new call pass for a repeat. */
static void on_row_deleted(void *arg, const struct error *err)
{
    struct mcp_call *call = arg;

    call->busy = false;
    end(call);
}

static void on_delivery(void *arg, enum delivery_outcome outcome)
{
    struct mcp_call *call = arg;

    if (outcome == DELIVERY_COMPLETE)
        store_write_urgent(call->api->store, delete_row, on_row_deleted, call);
    else
        on_row_deleted(call, NULL);
}

static void answer(struct mcp_call *call)
{
    struct mcp_reply *reply = call->reply;
    struct buf response = call->response;

    call->reply = NULL;
    call->response = (struct buf){0};
    if (!call->plan.has_row || call->asked.arguments.idempotency_key.text) {
        mcp_reply_send(reply, &response, NULL, NULL);
        end(call);
        return;
    }
    stop_waiting(call);
    call->phase = PHASE_CONFIRMING;
    call->busy = true;
    mcp_reply_send(reply, &response, on_delivery, call);
}

static void open_response(struct mcp_call *call)
{
    buf_free(&call->response);
    mcp_open_result(&call->response, call->asked.message.id, call->asked.message.is_stateless);
}

/* A fault of the server's says nothing about the work, so the call is remembered. */
static void fail(struct mcp_call *call, const struct error *err)
{
    if (call->reply && problem_status(err) < 500) {
        open_response(call);
        mcp_put_refusal(&call->response, err);
        mcp_close_result(&call->response);
        answer(call);
        return;
    }
    if (call->reply)
        mcp_reply_fail(call->reply, err);
    end(call);
}

/* Every job and command ends here. Returns whether the call goes on. */
static bool resume(struct mcp_call *call, const struct error *err)
{
    call->busy = false;
    if (call->phase == PHASE_ENDED)
        discard(call);
    else if (err)
        fail(call, err);
    else
        return true;
    return false;
}

/* The same, before work is begun: nothing is, for a client that has gone. */
static bool resume_starting(struct mcp_call *call, const struct error *err)
{
    if (!resume(call, err))
        return false;
    if (call->reply)
        return true;
    end(call);
    return false;
}

static void on_commit(void *call, bool settled)
{
    if (settled)
        look(call);
}

/* Before a read, so that any commit that it misses is announced. */
static void watch(struct mcp_call *call)
{
    if (!call->watch)
        call->watch = runner_watch(call->api->runner, call->plan.row.run, on_commit, call);
}

static void follow(struct mcp_call *call)
{
    call->phase = PHASE_FOLLOWING;
    if (call->reply)
        mcp_reply_follow(call->reply, call->plan.row.run, call->plan.row.step);
    watch(call);
    look(call);
}

/* It never has `may_review`, whatever the key's scopes: a model must not approve its own writes. */
static struct run_request order_of(const struct mcp_call *call)
{
    return (struct run_request){.run = call->plan.action == MCP_CREATE ? NULL : call->plan.row.run,
                                .body = json_of(&call->plan.body),
                                .author = call->caller.name,
                                .traceparent = call->traceparent,
                                .project = call->caller.project};
}

static void on_commanded(void *arg, const char *run, const struct error *err)
{
    struct mcp_call *call = arg;
    bool was_overtaken = err && strcmp(err->code, "stale_decision") == 0;
    bool was_creation = call->plan.action == MCP_CREATE;

    if (!resume(call, was_overtaken ? NULL : err))
        return;
    call->plan.has_row |= was_creation;
    if (was_overtaken || (was_creation && call->asked.arguments.tool == MCP_RUN_PYTHON)) {
        look(call);
        return;
    }
    follow(call);
    admit_queued(call->api, call->identity);
}

static int store_row(struct db *db, void *arg, struct error *err)
{
    return mcp_calls_put(db, &((struct mcp_call *)arg)->plan.row, err);
}

static int claim_run(struct db *db, void *arg, const char *run, struct error *err)
{
    snprintf(((struct mcp_call *)arg)->plan.row.run, ID_SIZE, "%s", run);
    return store_row(db, arg, err);
}

static void send_command(void *arg, const struct error *err)
{
    struct mcp_call *call = arg;

    if (!resume_starting(call, err))
        return;
    struct runner *runner = call->api->runner;
    struct run_request order = order_of(call);
    call->busy = true;
    if (call->plan.action == MCP_SEND_STEP) {
        call->plan.has_row = true;
        mcp_reply_follow(call->reply, order.run, call->plan.row.step);
    }
    if (call->plan.action == MCP_CREATE)
        runner_create_claimed(runner, &order, claim_run, on_commanded, call);
    else if (call->plan.action == MCP_CANCEL_RUN)
        runner_cancel(runner, &order, on_commanded, call);
    else
        runner_decide(runner, &order, on_commanded, call);
}

/* A session of the call's own is waited for without a deadline, as nobody else has its id. */
static void await_session(struct mcp_call *call)
{
    struct error err;

    if (!call->watch || call->stale) {
        watch(call);
        look(call);
    } else if (call->is_late && *call->asked.arguments.run) {
        error_set(&err, ERR_CONFLICT, "session_busy",
                  "The code was not run: an earlier call in %s is still running",
                  call->plan.row.run);
        fail(call, &err);
    }
}

static int make_plan(struct db *db, void *arg, struct error *err)
{
    return mcp_plan_next(db, &((struct mcp_call *)arg)->plan, err);
}

static void on_planned(void *arg, const struct error *err)
{
    struct mcp_call *call = arg;

    if (!resume_starting(call, err))
        return;
    switch (call->plan.action) {
    case MCP_CREATE:
        call->busy = true;
        mcp_store_files(call->api, &call->plan, send_command, call);
        break;
    case MCP_SEND_STEP:
        call->busy = true;
        store_write(call->api->store, store_row, send_command, call);
        break;
    case MCP_FINISH_SESSION:
    case MCP_CANCEL_RUN:
        send_command(call, NULL);
        break;
    case MCP_AWAIT_SESSION:
        await_session(call);
        break;
    case MCP_FOLLOW:
        call->is_repeat = true;
        follow(call);
        admit_queued(call->api, call->identity);
        break;
    }
}

static int read_result(struct db *db, void *arg, struct error *err)
{
    struct mcp_call *call = arg;

    open_response(call);
    call->standing = mcp_put_result(db, &call->query, &call->response, err);
    mcp_close_result(&call->response);
    return call->standing < 0 ? -1 : 0;
}

/* A step is interrupted, so that its session keeps its variables. That does nothing to one that
 * has come to wait, so the call stays to see it end. */
static void cancel_work(struct mcp_call *call)
{
    scoped_buf struct buf step = {0};
    struct run_request order = {.run = call->plan.row.run, .author = call->caller.name};

    if (call->plan.row.step && call->standing == MCP_RUNNING) {
        json_put_int(&step, NULL, call->plan.row.step);
        order.body = json_of(&step);
        runner_interrupt(call->api->runner, &order, NULL, NULL);
    } else {
        runner_cancel(call->api->runner, &order, NULL, NULL);
        end(call);
    }
}

/* For a call without a client. */
static void end_unless_in_grace(struct mcp_call *call)
{
    if (call->standing != MCP_FINAL && call->is_cancelled)
        cancel_work(call);
    else if (call->standing == MCP_FINAL || !evtimer_pending(call->timer, NULL))
        end(call);
}

static void on_result(void *arg, const struct error *err)
{
    struct mcp_call *call = arg;

    if (!resume(call, err))
        return;
    if (call->reply && call->standing != MCP_UNREADY) {
        answer(call);
    } else if (call->stale && call->standing != MCP_FINAL) {
        look(call);
    } else if (call->reply) {
        /* Not before the run is known to be of the caller's project. */
        mcp_reply_follow(call->reply, call->plan.row.run, call->plan.row.step);
    } else {
        end_unless_in_grace(call);
    }
}

static void look(struct mcp_call *call)
{
    enum mcp_tool tool = call->asked.arguments.tool;

    call->stale = call->busy;
    if (call->busy || call->phase == PHASE_QUEUED)
        return;
    call->busy = true;
    if (call->phase == PHASE_STARTING) {
        call->plan.catalog = runner_catalog(call->api->runner, call->caller.project);
        store_read(call->api->store, call->caller.project, make_plan, on_planned, call);
        return;
    }
    call->query = (struct mcp_result_query){
        .blobs = call->api->blobs,
        .project = call->caller.project,
        .run = call->plan.row.run,
        .step = call->plan.row.step,
        .site = call->site,
        .is_repeat = call->is_repeat,
        .wants_end = tool == MCP_STOP_RUN,
        .is_patient = tool == MCP_GET_RESULT || tool == MCP_STOP_RUN,
        .patience_ms = call->is_late ? 0 : call->deadline_ms - clock_monotonic_ms()};
    store_read(call->api->store, call->caller.project, read_result, on_result, call);
}

static void admit(struct mcp_call *call)
{
    struct mcp_call *same = find_same(call->api, call->identity, PHASE_FOLLOWING, NULL);
    struct error err;

    call->phase = PHASE_STARTING;
    if (!same) {
        look(call);
    } else if (mcp_plan_adopt(&call->plan, &same->plan.row, &err) < 0) {
        fail(call, &err);
    } else {
        if (!same->reply && !same->is_cancelled)
            discard(same);
        call->is_repeat = true;
        follow(call);
    }
}

static void on_timer(evutil_socket_t fd, short what, void *arg)
{
    struct mcp_call *call = arg;

    call->is_late = true;
    call->is_cancelled |= !call->reply;
    look(call);
}

/* The client has gone. If it `may_cancel`, and work has been begun or is being, the call stays. */
static bool stays_without_client(struct mcp_call *call, bool may_cancel)
{
    call->reply = NULL;
    if (call->phase == PHASE_STARTING && call->busy) {
        evtimer_del(call->timer);
        return may_cancel && *call->identity;
    }
    if (call->phase == PHASE_FOLLOWING && may_cancel && *call->identity)
        return true;
    end(call);
    return false;
}

static void on_left(void *arg, bool by_server)
{
    struct mcp_call *call = arg;
    struct api *api = call->api;
    bool has_heir = find_same(api, call->identity, PHASE_FOLLOWING, call) ||
                    find_same(api, call->identity, PHASE_QUEUED, call);

    if (stays_without_client(call, call->asked.message.is_stateless && !by_server &&
                                       !api->stopping && !has_heir))
        timer_start(call->timer, GRACE_MS);
}

void mcp_call_cancel(struct api *api, const struct request *request, struct json id)
{
    const char *session = request_header(request, MCP_SESSION_HEADER);
    struct buf response = {0};
    struct mcp_call *call;

    LIST_FOREACH (call, &api->mcp_calls, link)
        if (call->phase < PHASE_CONFIRMING && session && call->session &&
            strcmp(call->session, session) == 0 && json_same(call->asked.message.id, id) &&
            strcmp(call->caller.key, request->caller.key) == 0)
            break;
    if (!call)
        return;
    if (call->reply) {
        mcp_write_error(&response, id, MCP_CANCELLED, "the call was cancelled", NULL);
        mcp_reply_send(call->reply, &response, NULL, NULL);
    }
    if (stays_without_client(call, true))
        on_timer(-1, 0, call);
}

void mcp_call_start(struct api *api, struct request *request, struct mcp_request *asked)
{
    struct mcp_call *call =
        xnew(struct mcp_call, .api = api, .asked = *asked, .caller = request->caller,
             .site = request_origin(request),
             .session = xstrdup_or_null(request_header(request, MCP_SESSION_HEADER)),
             .python_agent = xstrdup_or_null(query_get(&request->query, "python_agent")),
             .traceparent = xstrdup_or_null(request_header(request, "traceparent")));
    const struct mcp_arguments *given = &call->asked.arguments;

    *asked = (struct mcp_request){0};
    call->timer = evtimer_new(api->base, on_timer, call);
    LIST_INSERT_HEAD(&api->mcp_calls, call, link);
    call->reply = mcp_reply_open(api, request, &call->asked.message, on_left, call);
    if (!call->reply) {
        discard(call);
        return;
    }
    call->deadline_ms = clock_monotonic_ms() + given->wait_seconds * 1000;
    timer_start(call->timer, given->wait_seconds * 1000);
    call->plan = (struct mcp_plan){given, &call->caller, .python_agent = call->python_agent};
    mcp_plan_identify(&call->plan);
    memcpy(call->identity, call->plan.row.identity, DIGEST_SIZE);
    if (given->tool == MCP_GET_RESULT) {
        memcpy(call->plan.row.run, given->run, ID_SIZE);
        call->plan.row.step = (int)given->step;
        call->phase = PHASE_FOLLOWING;
        watch(call);
        look(call);
    } else if (!is_held_up(api, call->identity)) {
        admit(call);
    }
}
