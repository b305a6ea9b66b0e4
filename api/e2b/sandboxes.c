/* Creating, listing, connecting to, pausing and killing sandboxes. */
#include "api/e2b/handlers.h"

#include "api/e2b/requests.h"
#include "base/clock.h"
#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/mem.h"
#include "server/request/stored_agents.h"
#include "server/runner/runner.h"
#include "server/sandbox/runtime.h"
#include "server/views/page.h"
#include "server/views/view.h"
#include "storage/store.h"

#include <stdio.h>
#include <string.h>
#include <sys/param.h>

/* By this the SDKs choose what to send: streamed uploads, and no file metadata. */
#define ENVD_VERSION "0.5.7"
#define DEFAULT_PAGE 100

struct job;
typedef int sandbox_change(struct job *job, int64_t now, struct error *err);

struct job {
    struct api *api;
    struct request *request;
    struct e2b_sandbox sandbox;
    struct buf out; /* The run's request, or the reply. */
    int status;     /* Of a reply with a token; 0 for an empty one. */

    /* To create one. */
    struct buf body;
    const struct catalog *catalog;
    char *idempotency_key;
    struct masking masking;

    /* To change one. */
    sandbox_change *change;
    int64_t timeout_ms;

    /* To list them. */
    struct db *db;
    struct query metadata;
    int64_t started_after;
    int room;
    char last[ID_SIZE];
    bool more;
};

static void job_free(struct job *job)
{
    buf_free(&job->out);
    buf_free(&job->body);
    buf_free(&job->masking.masks);
    query_free(&job->metadata);
    free(job->idempotency_key);
    free(job);
}

static void fail(struct job *job, const struct error *err)
{
    e2b_fail(job->request, err);
    job_free(job);
}

static void open_sandbox(struct buf *out, const struct e2b_sandbox *sandbox)
{
    json_open(out, NULL, '{');
    json_put_str(out, "sandboxID", sandbox->run);
    json_put_str(out, "templateID", sandbox->template);
    json_put_str(out, "clientID", "reprise");
    json_put_str(out, "envdVersion", ENVD_VERSION);
}

static void on_changed(void *arg, const struct error *err)
{
    struct job *job = arg;
    scoped_buf struct buf token = {0}, reply = {0};

    if (err) {
        fail(job, err);
        return;
    }
    e2b_timeouts_note(job->api->e2b_timeouts, job->sandbox.ends_at);
    if (job->status) {
        auth_issue_token(job->api->auth, &job->request->caller, job->sandbox.run, &token);
        open_sandbox(&reply, &job->sandbox);
        json_put_buf(&reply, "envdAccessToken", &token);
        json_close(&reply, '}');
        request_reply_json(job->request, job->status, &reply);
    } else {
        e2b_reply_empty(job->request);
    }
    job_free(job);
}

static int ignore_agent(void *arg, const struct agent_row *row)
{
    return 0;
}

static bool has_runtime(const struct catalog *catalog, const char *name)
{
    const struct runtime *runtime = NULL;

    return catalog_has_runtime(catalog, name) &&
           runtimes_named(catalog->runtimes, name, &runtime, IGNORE_ERROR) == 0;
}

static int plan_run(struct db *db, void *arg, struct error *err)
{
    struct job *job = arg;
    struct json body = {0};
    const char *name = job->sandbox.template, *runtime = name;

    if (json_parse(buf_str(&job->body), job->body.len, &body, err) < 0 ||
        e2b_read_creation(body, clock_unix_ms(), &job->sandbox, err) < 0)
        return -1;
    bool is_agent = stored_agent_find(db, job->sandbox.project, name, ignore_agent, NULL, err) == 0;
    if (!is_agent && err->kind != ERR_NOT_FOUND)
        return -1;
    /* The SDKs' defaults. E2B's has the libraries for data. */
    if ((!strcmp(name, "code-interpreter-v1") || !strcmp(name, "base")) &&
        !has_runtime(job->catalog, name))
        runtime = has_runtime(job->catalog, "data") ? "data" : "default";
    e2b_put_run(&job->out, body, is_agent ? name : NULL, runtime, &job->catalog->ceiling,
                &job->masking);
    return 0;
}

static int store_sandbox(struct db *db, void *arg, const char *run, struct error *err)
{
    struct e2b_sandbox sandbox = ((struct job *)arg)->sandbox;

    snprintf(sandbox.run, ID_SIZE, "%s", run);
    return e2b_sandboxes_put(db, &sandbox, err);
}

static void on_created(void *arg, const char *run, const struct error *err)
{
    struct job *job = arg;
    struct error unknown;

    if (err && strcmp(err->code, "unknown_runtime") == 0) {
        error_set(&unknown, ERR_NOT_FOUND, "not_found",
                  "the template \"%s\" is neither a stored agent nor a runtime: %.800s",
                  job->sandbox.template, err->message);
        err = &unknown;
    }
    if (!err) {
        snprintf(job->sandbox.run, ID_SIZE, "%s", run);
        snprintf(job->request->run, ID_SIZE, "%s", run);
    }
    on_changed(job, err);
}

static void on_planned(void *arg, const struct error *refusal)
{
    struct job *job = arg;
    const struct run_request order = {.body = json_of(&job->out),
                                      .author = job->sandbox.author,
                                      .idempotency_key = job->idempotency_key,
                                      .project = job->sandbox.project,
                                      .masks = json_of(&job->masking.masks)};
    struct error err;

    if (refusal || request_still_wanted(job->request, &err) < 0)
        fail(job, refusal ?: &err);
    else
        runner_create_claimed(job->api->runner, &order, store_sandbox, on_created, job);
}

int e2b_create(struct request *request, void *context, struct error *err)
{
    struct api *api = context;
    const char *key = NULL;
    char digest[DIGEST_SIZE];

    if (read_idempotency_key(request, &key, err) < 0)
        return -1;
    struct job *job =
        xnew(struct job, api, request, .status = 201, .body = request_take_body(request),
             .catalog = runner_catalog(api->runner, request->caller.project),
             .masking = runner_masking(api->runner, request->caller.project, request->caller.name));
    memcpy(job->sandbox.project, request->caller.project, NAME_SIZE);
    memcpy(job->sandbox.author, request->caller.name, NAME_SIZE);
    /* No other caller's key has a line break, and another request is another sandbox. */
    if (key) {
        sha256_hex(buf_str(&job->body), job->body.len, digest);
        job->idempotency_key = xprintf("e2b\n%s\n%s", digest, key);
    }
    store_read(api->store, request->caller.project, plan_run, on_planned, job);
    return 0;
}

static int find_sandbox(struct db *db, struct job *job, int64_t now, struct error *err)
{
    return e2b_sandboxes_get(db, job->request->caller.project,
                             query_get(&job->request->segments, "id"), now, &job->sandbox, err);
}

static int apply_change(struct db *db, void *arg, struct error *err)
{
    struct job *job = arg;
    int64_t now = clock_unix_ms();

    if (find_sandbox(db, job, now, err) < 0 || job->change(job, now, err) < 0)
        return -1;
    memcpy(job->sandbox.author, job->request->caller.name, NAME_SIZE);
    return e2b_sandboxes_put(db, &job->sandbox, err);
}

static int change(struct request *request, struct api *api, sandbox_change *how, int status,
                  store_write_function *write, struct error *err)
{
    struct json body;
    int64_t timeout_ms = 0;

    if (request_json(request, &body, err) < 0 || e2b_read_timeout(body, &timeout_ms, err) < 0)
        return -1;
    if (json_same(json_get(body, "memory"), JSON_LITERAL("false")) ||
        json_present(json_get(body, "memoryMB")) || json_present(json_get(body, "cpuCount")))
        return error_set(err, ERR_INVALID, "not_served",
                         "Reprise does not serve rebooting or resizing a sandbox");
    write(
        api->store, apply_change, on_changed,
        xnew(struct job, api, request, .status = status, .change = how, .timeout_ms = timeout_ms));
    return 0;
}

/* Connecting never shortens the time that is left. */
static int resume(struct job *job, int64_t now, struct error *err)
{
    struct e2b_sandbox *sandbox = &job->sandbox;

    sandbox->ends_at = MAX(now + job->timeout_ms, sandbox->paused ? 0 : sandbox->ends_at);
    sandbox->paused = false;
    return 0;
}

int e2b_connect(struct request *request, void *api, struct error *err)
{
    return change(request, api, resume, 200, store_write, err);
}

static int move_end(struct job *job, int64_t now, struct error *err)
{
    job->sandbox.ends_at = now + job->timeout_ms;
    return 0;
}

int e2b_set_timeout(struct request *request, void *api, struct error *err)
{
    return change(request, api, move_end, 0, store_write, err);
}

/* A run that waits for a step is frozen already. */
static int mark_paused(struct job *job, int64_t now, struct error *err)
{
    if (job->sandbox.paused)
        return error_set(err, ERR_CONFLICT, "sandbox_paused", "the sandbox is paused already");
    job->sandbox.paused = true;
    return 0;
}

int e2b_pause(struct request *request, void *api, struct error *err)
{
    return change(request, api, mark_paused, 0, store_write, err);
}

/* Ending the run is then the timeouts' work, which a crash cannot lose. */
static int mark_killed(struct job *job, int64_t now, struct error *err)
{
    job->sandbox.ends_at = 0;
    job->sandbox.paused = job->sandbox.auto_pause = false;
    return 0;
}

int e2b_kill(struct request *request, void *api, struct error *err)
{
    return change(request, api, mark_killed, 0, store_write_urgent, err);
}

static const char *state_of(const struct e2b_sandbox *sandbox)
{
    return sandbox->paused ? "paused" : "running";
}

static void put_details(struct buf *out, const struct e2b_sandbox *sandbox, struct json run)
{
    struct json policy = json_get(json_get(run, "agent"), "policy");

    open_sandbox(out, sandbox);
    json_put_str(out, "state", state_of(sandbox));
    json_put(out, "startedAt", json_get(run, "created_at"));
    json_put_time(out, "endAt", sandbox->ends_at);
    json_put_int(out, "cpuCount", 1);
    json_put(out, "memoryMB", json_get(policy, "memory_mb"));
    json_put(out, "diskSizeMB", json_get(policy, "workspace_mb"));
    json_put(out, "metadata", json_get(run, "metadata"));
    json_put_null(out, "pausedRetentionSeconds");
    json_put(out, "expiresAt",
             sandbox->paused ? json_get(json_get(run, "waiting"), "expires_at") : (struct json){0});
    json_close(out, '}');
}

static int read_details(struct db *db, void *arg, struct error *err)
{
    struct job *job = arg;
    scoped_buf struct buf run = {0};

    if (find_sandbox(db, job, clock_unix_ms(), err) < 0 ||
        view_run(db, &(struct view_query){.run = job->sandbox.run}, &run, err) < 0)
        return -1;
    put_details(&job->out, &job->sandbox, json_of(&run));
    return 0;
}

static void on_read(void *arg, const struct error *err)
{
    struct job *job = arg;

    if (err) {
        fail(job, err);
        return;
    }
    if (job->more)
        request_set_header(job->request, "X-Next-Token", job->last);
    request_reply_json(job->request, 200, &job->out);
    job_free(job);
}

int e2b_show(struct request *request, void *context, struct error *err)
{
    struct api *api = context;

    store_lookup(api->store, request->caller.project, read_details, on_read,
                 xnew(struct job, api, request));
    return 0;
}

static int add_if_wanted(void *arg, const struct e2b_sandbox *sandbox, struct error *err)
{
    struct job *job = arg;
    const char *states = query_get(&job->request->query, "state");
    const char *template = query_get(&job->request->query, "template");
    scoped_buf struct buf run = {0};

    if ((states && !strstr(states, state_of(sandbox))) ||
        (template && strcmp(template, sandbox->template) != 0))
        return 0;
    if (view_run(job->db, &(struct view_query){.run = sandbox->run}, &run, err) < 0)
        return -1;
    struct json metadata = json_get(json_of(&run), "metadata");
    if (json_time(json_get(json_of(&run), "created_at")) < job->started_after)
        return 0;
    for (size_t i = 0; i < job->metadata.count; i++)
        if (!json_is(json_get(metadata, job->metadata.items[i].name), job->metadata.items[i].value))
            return 0;
    job->more = job->room-- == 0 || job->out.len > PAGE_BYTES;
    if (job->more)
        return 1;
    put_details(&job->out, sandbox, json_of(&run));
    memcpy(job->last, sandbox->run, ID_SIZE);
    return 0;
}

static int read_page(struct db *db, void *arg, struct error *err)
{
    struct job *job = arg;
    const struct query *query = &job->request->query;
    const char *after = query_get(query, "startedAfter"), *order = query_get(query, "order");

    if (query_int(query, "limit", 1, 1000, &job->room, err) < 0 ||
        e2b_read_metadata_filter(query_get(query, "metadata"), &job->metadata, err) < 0)
        return -1;
    if (after && !clock_parse(after, &job->started_after))
        return error_field(err, "invalid_parameter", NULL, "startedAfter", "expected RFC 3339");
    job->db = db;
    json_open(&job->out, NULL, '[');
    int status = e2b_sandboxes_list(db, job->request->caller.project, query_get(query, "nextToken"),
                                    order && strcmp(order, "asc") == 0, clock_unix_ms(),
                                    add_if_wanted, job, err);
    json_close(&job->out, ']');
    return status;
}

int e2b_list(struct request *request, void *context, struct error *err)
{
    struct api *api = context;

    store_read(api->store, request->caller.project, read_page, on_read,
               xnew(struct job, api, request, .room = DEFAULT_PAGE));
    return 0;
}
