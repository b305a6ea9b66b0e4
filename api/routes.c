#include "api/api.h"

#include "api/chat/chat.h"
#include "api/events.h"
#include "api/files.h"
#include "api/handlers.h"
#include "api/mcp/mcp.h"
#include "api/reply.h"
#include "base/embedded.h"
#include "base/json/fields.h"
#include "base/json/write.h"
#include "server/http/download.h"
#include "server/views/findings.h"
#include "server/views/listing.h"
#include "server/views/trial.h"

#include <ctype.h>
#include <string.h>

#define MAX_IDEMPOTENCY_KEY 255

static const char *run_of(const struct request *request)
{
    return query_get(&request->segments, "id");
}

static int health(struct request *request, void *context, struct error *err)
{
    const struct api *api = context;
    struct buf body = {0};

    if (api->stopping)
        return error_set(err, ERR_UNAVAILABLE, "shutting_down", "the server is shutting down");
    json_open(&body, NULL, '{');
    json_put_str(&body, "status", "ok");
    json_close(&body, '}');
    request_reply_json(request, 200, &body);
    return 0;
}

static int openapi(struct request *request, void *context, struct error *err)
{
    struct buf body = {0};

    buf_puts(&body, embedded_text("api/openapi.json"));
    request_reply(request, 200, "application/json", &body);
    return 0;
}

int read_idempotency_key(const struct request *request, const char **out, struct error *err)
{
    const char *key = request_header(request, "Idempotency-Key");
    size_t len = 0;

    if (!key)
        return 0;
    while (isprint((unsigned char)key[len]))
        len++;
    if (key[len] || len == 0 || len > MAX_IDEMPOTENCY_KEY)
        return error_field(err, "invalid_header", NULL, "Idempotency-Key",
                           "expected 1 to %d printable ASCII characters", MAX_IDEMPOTENCY_KEY);
    *out = key;
    return 0;
}

/* `status` is 201 for the commands that make a run. */
static int command(struct request *request, struct api *api, runner_action *send, int status,
                   struct error *err)
{
    struct run_request order = {.run = run_of(request),
                                .author = request->caller.name,
                                .project = request->caller.project,
                                .may_review = caller_may(&request->caller, SCOPE_REVIEW)};
    bool takes_key = status == 201 || send == runner_signal || send == runner_message;

    if ((takes_key && read_idempotency_key(request, &order.idempotency_key, err) < 0) ||
        request_json(request, &order.body, err) < 0)
        return -1;
    order.traceparent = request_header(request, "traceparent");
    struct run_reply *reply = run_reply_new(api, request, status, err);
    if (!reply)
        return -1;
    send(api->runner, &order, run_reply_start, reply);
    return 0;
}

/* With ?dry_run, `plan` says what `make` would do. */
static int make_or_plan(struct request *request, struct api *api, runner_action *make,
                        view_function *plan, struct error *err)
{
    struct view_query query = {.run = run_of(request)};
    bool dry_run = false;

    if (query_bool(&request->query, "dry_run", &dry_run, err) < 0)
        return -1;
    if (!dry_run)
        return command(request, api, make, 201, err);
    if (request_json(request, &query.body, err) < 0)
        return -1;
    view_reply(api, request, plan, &query);
    return 0;
}

static int list_in_pieces(struct request *request, struct api *api, enum listing_kind kind,
                          struct error *err)
{
    struct view_query query = {.run = run_of(request),
                               .cursor = query_get(&request->query, "cursor")};
    struct listing *listing =
        view_read_limit(request, &query, err) < 0 ? NULL : listing_new(kind, &query, err);

    if (!listing)
        return -1;
    download_reply(
        request, api->store,
        &(struct download){NULL, "application/json", listing_read, listing_free, listing});
    return 0;
}

static int runs_create(struct request *request, void *api, struct error *err)
{
    return make_or_plan(request, api, runner_create, view_run_plan, err);
}

static int runs_show(struct request *request, void *api, struct error *err)
{
    struct run_reply *reply = run_reply_new(api, request, 200, err);

    if (!reply)
        return -1;
    run_reply_start(reply, run_of(request), NULL);
    return 0;
}

static int runs_steps(struct request *request, void *api, struct error *err)
{
    return list_in_pieces(request, api, LIST_STEPS, err);
}

static int runs_calls(struct request *request, void *api, struct error *err)
{
    return list_in_pieces(request, api, LIST_CALLS, err);
}

static int runs_events(struct request *request, void *api, struct error *err)
{
    if (events_wanted(request))
        return events_stream(request, api, err);
    return list_in_pieces(request, api, LIST_EVENTS, err);
}

static int runs_artifacts(struct request *request, void *api, struct error *err)
{
    return list_reply(api, request, view_artifacts, err);
}

static int runs_cancel(struct request *request, void *api, struct error *err)
{
    return command(request, api, runner_cancel, 200, err);
}

static int runs_signal(struct request *request, void *api, struct error *err)
{
    return command(request, api, runner_signal, 200, err);
}

static int runs_message(struct request *request, void *api, struct error *err)
{
    return command(request, api, runner_message, 200, err);
}

static int runs_replay(struct request *request, void *api, struct error *err)
{
    return command(request, api, runner_replay, 201, err);
}

static int runs_fork(struct request *request, void *api, struct error *err)
{
    return make_or_plan(request, api, runner_fork, view_fork_plan, err);
}

static int runs_retry(struct request *request, void *api, struct error *err)
{
    return command(request, api, runner_retry, 201, err);
}

static int runs_follow_up(struct request *request, void *api, struct error *err)
{
    return command(request, api, runner_follow_up, 201, err);
}

static int runs_decide(struct request *request, void *api, struct error *err)
{
    return command(request, api, runner_decide, 200, err);
}

static void on_many_decided(void *request, struct buf *report, const struct error *err)
{
    if (err)
        request_fail(request, err);
    else
        request_reply_json(request, 200, report);
}

static int decisions_create(struct request *request, void *context, struct error *err)
{
    const struct api *api = context;
    struct run_request order = {.author = request->caller.name, .project = request->caller.project};

    if (request_json(request, &order.body, err) < 0)
        return -1;
    runner_decide_many(api->runner, &order, on_many_decided, request);
    return 0;
}

static int runs_trial(struct request *request, void *api, struct error *err)
{
    long_view_reply(api, request, view_trial, &(struct view_query){.run = run_of(request)});
    return 0;
}

static int findings_index(struct request *request, void *api, struct error *err)
{
    return list_reply(api, request, view_findings, err);
}

static int findings_create(struct request *request, void *api, struct error *err)
{
    struct view_query query = {.run = run_of(request)};

    if (request_json(request, &query.body, err) < 0)
        return -1;
    change_reply(api, request, findings_add, &query, 201);
    return 0;
}

static int rules_test(struct request *request, void *api, struct error *err)
{
    struct view_query query = {0};

    if (request_json(request, &query.body, err) < 0)
        return -1;
    view_reply(api, request, view_rules_test, &query);
    return 0;
}

/* openapi.json describes each, and a test holds it to this table. */
const struct route api_routes[] = {
    {"GET", "/healthz", SCOPE_PUBLIC, health, .place = SERVED_HERE},
    {"GET", "/metrics", SCOPE_METRICS, metrics_show, .place = SERVED_HERE},
    {"GET", "/openapi.json", SCOPE_PUBLIC, openapi, .place = SERVED_HERE},
    {"GET", "/readyz", SCOPE_PUBLIC, readiness, .place = SERVED_HERE},
    {"GET", "/v1/runs", SCOPE_READ, runs_index,
     FIELDS("status", "kind", "family", "search", "agent", "created_after", "created_before",
            "metadata.*", "cause", "tool", "write_outcome", "waiting_for", "limit", "cursor",
            "all_projects")},
    {"POST", "/v1/runs", SCOPE_RUN, runs_create, FIELDS("wait", "dry_run"), .body = BODY_JSON},
    {"GET", "/v1/runs/{id}", SCOPE_READ, runs_show, FIELDS("wait"), .checks_project = true},
    {"DELETE", "/v1/runs/{id}", SCOPE_ADMIN, runs_delete, FIELDS("family")},
    {"GET", "/v1/runs/{id}/steps", SCOPE_READ, runs_steps, FIELDS("limit", "cursor")},
    {"GET", "/v1/runs/{id}/calls", SCOPE_READ, runs_calls, FIELDS("limit", "cursor")},
    {"GET", "/v1/runs/{id}/events", SCOPE_READ, runs_events, FIELDS("limit", "cursor")},
    {"POST", "/v1/runs/{id}/cancel", SCOPE_RUN, runs_cancel, FIELDS("wait")},
    {"POST", "/v1/runs/{id}/signals", SCOPE_RUN, runs_signal, FIELDS("wait")},
    {"POST", "/v1/runs/{id}/messages", SCOPE_RUN, runs_message, FIELDS("wait")},
    /* The token is the key. The log has only the route. */
    {"POST", "/v1/callbacks/{token}", SCOPE_PUBLIC, callbacks_receive, FIELDS("*"),
     .body = BODY_LARGE, .locate = callbacks_locate},
    {"POST", "/v1/runs/{id}/replay", SCOPE_RUN, runs_replay, FIELDS("wait"), .body = BODY_JSON},
    {"POST", "/v1/runs/{id}/fork", SCOPE_RUN, runs_fork, FIELDS("wait", "dry_run"),
     .body = BODY_JSON},
    {"POST", "/v1/runs/{id}/retry", SCOPE_RUN, runs_retry, FIELDS("wait"), .body = BODY_JSON},
    {"POST", "/v1/runs/{id}/follow_up", SCOPE_RUN, runs_follow_up, FIELDS("wait"),
     .body = BODY_JSON},
    {"POST", "/v1/runs/{id}/decisions", SCOPE_REVIEW, runs_decide, FIELDS("wait"),
     .lesser_scope = SCOPE_RUN, .body = BODY_JSON},
    {"POST", "/v1/decisions", SCOPE_REVIEW, decisions_create, .body = BODY_JSON},
    {"GET", "/v1/runs/{id}/trial", SCOPE_READ, runs_trial, NULL},
    {"GET", "/v1/runs/{id}/findings", SCOPE_READ, findings_index, FIELDS("limit", "cursor")},
    {"POST", "/v1/runs/{id}/findings", SCOPE_RUN, findings_create, NULL},
    {"GET", "/v1/findings", SCOPE_READ, findings_index, FIELDS("search", "limit", "cursor")},
    {"GET", "/v1/failures", SCOPE_READ, failures_index,
     FIELDS("cause", "agent", "created_after", "created_before", "metadata.*", "limit", "cursor")},
    {"POST", "/v1/dismissals", SCOPE_RUN, dismissals_create, NULL},
    {"GET", "/v1/runs/{id}/artifacts", SCOPE_READ, runs_artifacts, FIELDS("limit", "cursor")},
    {"GET", "/v1/artifacts/{id}", SCOPE_READ, artifacts_show, NULL},
    {"GET", "/v1/artifacts/{id}/content", SCOPE_READ, artifacts_content, NULL},
    {"POST", "/v1/artifacts/{id}/promote", SCOPE_REVIEW, artifacts_promote, NULL},
    {"GET", "/v1/runs/{id}/verification", SCOPE_READ, runs_verify, FIELDS("all_projects")},
    /* Not for a key that may only read: an export holds the seed, which no other route gives. */
    {"GET", "/v1/runs/{id}/export", SCOPE_RUN, runs_export, NULL},
    {"GET", "/v1/retries", SCOPE_READ, retries_index, FIELDS("limit", "cursor")},
    {"POST", "/v1/retries", SCOPE_RUN, retries_create, FIELDS("dry_run")},
    {"GET", "/v1/retries/{batch}", SCOPE_READ, retries_show, NULL},
    {"GET", "/v1/retries/{batch}/runs", SCOPE_READ, retries_runs,
     FIELDS("status", "limit", "cursor")},
    {"POST", "/v1/retries/{batch}/cancel", SCOPE_RUN, retries_cancel, NULL},
    {"GET", "/v1/schedules", SCOPE_READ, schedules_index, FIELDS("limit", "cursor")},
    {"GET", "/v1/schedules/{name}", SCOPE_READ, schedules_show, FIELDS("after", "limit")},
    {"PUT", "/v1/schedules/{name}", SCOPE_RUN, schedules_store, .checks_project = true},
    {"DELETE", "/v1/schedules/{name}", SCOPE_RUN, schedules_remove, NULL},
    {"POST", "/v1/schedules/{name}/pause", SCOPE_RUN, schedules_pause, NULL},
    {"POST", "/v1/schedules/{name}/resume", SCOPE_RUN, schedules_resume, NULL},
    {"POST", "/v1/schedules/{name}/run", SCOPE_RUN, schedules_run, FIELDS("wait")},
    {"POST", "/v1/imports", SCOPE_RUN, imports_create, FIELDS("file"), .body = BODY_LARGE},
    {"POST", "/v1/files", SCOPE_RUN, files_create, .body = BODY_LARGE},
    {"POST", "/v1/uploads", SCOPE_RUN, uploads_create, NULL},
    {"GET", "/v1/uploads/{id}", SCOPE_RUN, uploads_show, NULL},
    {"PUT", "/v1/uploads/{id}", SCOPE_RUN, uploads_add, FIELDS("offset"), .body = BODY_LARGE},
    {"DELETE", "/v1/uploads/{id}", SCOPE_RUN, uploads_delete, NULL},
    {"POST", "/v1/rules/test", SCOPE_RUN, rules_test, .body = BODY_JSON},
    {"GET", "/v1/keys", SCOPE_ADMIN, keys_index, FIELDS("limit", "cursor")},
    {"POST", "/v1/keys", SCOPE_ADMIN, keys_create, NULL},
    {"DELETE", "/v1/keys/{name}", SCOPE_ADMIN, keys_delete, NULL},
    {"POST", "/v1/reload", SCOPE_SERVER, reload_request, .place = SERVED_HERE},
    {"GET", "/v1/restored", SCOPE_SERVER, restored_show, NULL},
    {"DELETE", "/v1/restored", SCOPE_SERVER, restored_delete, NULL},
    {"POST", "/v1/sign-in-links", SCOPE_READ, sign_in_links_create, NULL},
    {"POST", "/v1/chat/completions", SCOPE_RUN, chat_complete, .error_extra = chat_error_extra,
     .body = BODY_LARGE, .confirms_delivery = true, .cannot_resume = true},
    {"GET", "/v1/models", SCOPE_READ, chat_models, .error_extra = chat_error_extra},
    {"GET", "/v1/models/{name}", SCOPE_READ, chat_model, .error_extra = chat_error_extra},
    {"POST", "/mcp", SCOPE_RUN, mcp_post, FIELDS("python_agent"), .error_extra = mcp_error_extra,
     .body = BODY_LARGE, .error_type = "application/json", .confirms_delivery = true,
     .cannot_resume = true},
    {"GET", "/v1/agents", SCOPE_READ, agents_index, FIELDS("limit", "cursor")},
    {"GET", "/v1/agents/{name}", SCOPE_READ, agents_show, NULL},
    {"PUT", "/v1/agents/{name}", SCOPE_RUN, agents_store, .body = BODY_JSON},
    {"DELETE", "/v1/agents/{name}", SCOPE_RUN, agents_remove, NULL},
    {NULL},
};
