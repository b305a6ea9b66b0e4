#include "server/runner/driver.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/mem.h"
#include "server/egress/egress.h"
#include "server/model/model.h"
#include "server/notify/metrics.h"
#include "server/notify/traces.h"
#include "server/notify/webhooks.h"
#include "server/policy/exchange.h"
#include "server/runner/commit.h"
#include "server/runner/live.h"
#include "server/runner/run_sandbox.h"
#include "server/sandbox/runtime.h"
#include "server/tools/tools.h"
#include "storage/store.h"
#include "storage/tables/runs.h"

#include <event2/event.h>
#include <string.h>

#define COMMIT_RETRY_MS 500
/* A preview is usually quicker than a commit, so a reply waits this long to share one with it. */
#define PREVIEW_PATIENCE_MS 5

struct acknowledgement {
    STAILQ_ENTRY(acknowledgement) link;
    int64_t after;
    runner_done *done;
    void *arg;
};

struct sending {
    LIST_ENTRY(sending) link;
    struct driver *driver;
    const struct call *call;
    struct tool_call *handle;
    struct egress_call *request; /* In place of `handle`. */
};

struct driver {
    const struct driver_host *host;
    void *owner;
    const struct catalog *catalog;
    struct record *record, *tape;
    struct machine *machine;
    int64_t clock_offset; /* From monotonic time to Unix time, fixed so that deadlines hold. */
    struct event *timer;

    int64_t durable;
    struct commit *commit; /* Under way. */
    int64_t commit_events;
    int64_t commit_began;
    struct notices *notices;
    enum run_status commit_status;
    bool stalled;
    int64_t retry_at;
    struct claim claim;
    char claimed_run[ID_SIZE]; /* The run that holds the claim's key. */
    STAILQ_HEAD(, acknowledgement) acknowledgements;

    struct run_sandbox *sandbox;
    struct model_call *model;
    int64_t model_began;
    struct preview *preview;
    int64_t preview_due;
    LIST_HEAD(, sending) sendings;
};

static int64_t now(void *arg)
{
    const struct driver *driver = arg;

    return clock_monotonic_ms() + driver->clock_offset;
}

static void on_timer(evutil_socket_t fd, short what, void *arg)
{
    struct driver *driver = arg;
    struct error why;

    /* A step whose node has just gone must not be blamed for the time that this takes to tell. */
    if (driver->sandbox && run_sandbox_is_missing(driver->sandbox)) {
        error_set(&why, ERR_UNAVAILABLE, "sandbox_lost", "the sandbox has fallen silent");
        machine_on_sandbox_closed(driver->machine, &why);
    }
    machine_on_time(driver->machine);
    driver_pump(driver);
}

struct driver *driver_new(const struct driver_host *host, void *owner,
                          const struct catalog *catalog, struct record *record, struct record *tape,
                          struct ledger *ledger, struct claim *claim)
{
    struct driver *driver = xalloc(sizeof(*driver));

    *driver = (struct driver){
        .host = host,
        .owner = owner,
        .catalog = catalog,
        .record = record,
        .tape = tape,
        .clock_offset = clock_unix_ms() - clock_monotonic_ms(),
        .timer = evtimer_new(host->parts->base, on_timer, driver),
        .durable = claim ? 0 : record->event_count,
        .acknowledgements = STAILQ_HEAD_INITIALIZER(driver->acknowledgements),
    };
    if (claim) {
        driver->claim = *claim;
        *claim = (struct claim){0};
    }
    memcpy(driver->claimed_run, record->id, ID_SIZE);
    driver->machine = machine_new(
        &(struct machine_parts){record, tape, ledger, catalog, driver->durable, now, driver});
    return driver;
}

struct machine *driver_machine(struct driver *driver)
{
    return driver->machine;
}

const struct record *driver_record(const struct driver *driver)
{
    return driver->record;
}

bool driver_stalled(const struct driver *driver)
{
    return driver->stalled;
}

void driver_acknowledge(struct driver *driver, runner_done *done, void *arg)
{
    struct acknowledgement *owed = xalloc(sizeof(*owed));

    *owed =
        (struct acknowledgement){.after = driver->record->event_count, .done = done, .arg = arg};
    STAILQ_INSERT_TAIL(&driver->acknowledgements, owed, link);
}

static void acknowledge_through(struct driver *driver, int64_t events, const struct error *err)
{
    struct acknowledgement *owed;

    while ((owed = STAILQ_FIRST(&driver->acknowledgements)) && owed->after <= events) {
        STAILQ_REMOVE_HEAD(&driver->acknowledgements, link);
        owed->done(owed->arg, err ? NULL : driver->claimed_run, err);
        free(owed);
    }
}

static void on_reply(void *arg, const struct model_reply *reply, const struct error *err)
{
    struct driver *driver = arg;
    scoped_free char *name = json_strdup(json_get(driver->record->agent, "model"));

    metrics_count_reply(name, reply, now(driver) - driver->model_began);
    driver->model = NULL;
    machine_on_reply(driver->machine, reply, err);
    driver_pump(driver);
}

static void on_model_text(void *arg, const char *text, size_t len)
{
    struct driver *driver = arg;

    live_token(driver->host->parts->live, driver->record,
               machine_step_being_written(driver->machine), text, len);
}

static void on_previewed(void *arg, struct json report, const char *failure)
{
    struct driver *driver = arg;

    driver->preview = NULL;
    machine_on_preview(driver->machine, report, failure);
    driver_pump(driver);
}

static void on_sandbox_delayed(void *arg, const char *cause)
{
    struct driver *driver = arg;

    machine_on_sandbox_delayed(driver->machine, cause);
    driver_pump(driver);
}

static void on_sandbox_ready(void *arg, struct json info)
{
    struct driver *driver = arg;

    machine_on_sandbox_ready(driver->machine, info);
    driver_pump(driver);
}

static void on_frame(void *arg, struct json header, const char *body, size_t len)
{
    struct driver *driver = arg;
    int step = machine_step_being_run(driver->machine);

    if (step)
        live_frame(driver->host->parts->live, driver->record, step, header, body, len);
    machine_on_frame(driver->machine, header, body, len);
    driver_pump(driver);
}

static void on_captured(void *arg, struct json files)
{
    struct driver *driver = arg;

    machine_on_captured(driver->machine, files);
}

static void on_sandbox_closed(void *arg, const struct error *why)
{
    struct driver *driver = arg;

    machine_on_sandbox_closed(driver->machine, why);
    driver_pump(driver);
}

static void on_call_done(void *arg, const struct tool_outcome *outcome)
{
    struct sending *sending = arg;
    struct driver *driver = sending->driver;

    LIST_REMOVE(sending, link);
    machine_on_call_done(driver->machine, sending->call, outcome);
    free(sending);
    driver_pump(driver);
}

static void start_call(struct driver *driver, const struct call *call)
{
    struct sending *sending = xalloc(sizeof(*sending));
    scoped_free char *name = json_strdup(call->target);

    *sending = (struct sending){.driver = driver, .call = call};
    LIST_INSERT_HEAD(&driver->sendings, sending, link);
    if (exchange_is_target(call->target)) {
        sending->request =
            egress_start(driver->host->parts->egress, call->target, call->arguments,
                         call->write ? call->effect_id : NULL, on_call_done, sending);
        return;
    }
    sending->handle = tool_start(driver->host->parts->tools, name, call->arguments,
                                 call->write ? call->effect_id : NULL, on_call_done, sending);
}

/* Stops every call if `call` is NULL. */
static void stop_calls(struct driver *driver, const struct call *call)
{
    for (struct sending *sending = LIST_FIRST(&driver->sendings), *next; sending; sending = next) {
        next = LIST_NEXT(sending, link);
        if (!call || sending->call == call) {
            LIST_REMOVE(sending, link);
            if (sending->request)
                egress_cancel(sending->request);
            else
                tool_cancel(sending->handle);
            free(sending);
        }
    }
}

static void start_model(struct driver *driver, struct json request)
{
    scoped_free char *name = json_strdup(json_get(driver->record->agent, "model"));
    const char *model = name ? name : "default";
    struct error err;

    if (json_get(driver->catalog->models, model).text) {
        driver->model_began = now(driver);
        driver->model = model_start(driver->host->parts->models, model, request, on_reply, driver);
        if (machine_step_being_written(driver->machine))
            model_watch_text(driver->model, on_model_text);
        return;
    }
    error_set(&err, ERR_INVALID, "unknown_model",
              "no model is configured as \"%.100s\" for this run's project", model);
    machine_on_reply(driver->machine, NULL, &err);
}

static void stop_model(struct driver *driver)
{
    if (driver->model)
        model_cancel(driver->model);
    driver->model = NULL;
}

static void stop_preview(struct driver *driver)
{
    if (driver->preview)
        preview_cancel(driver->preview);
    driver->preview = NULL;
}

static int find_runtime(const struct driver *driver, const struct runtime **found,
                        struct error *err)
{
    struct json pin = json_get(driver->record->created, "runtime");
    scoped_free char *name = json_strdup(json_get(pin, "name"));

    if (!catalog_has_runtime(driver->catalog, name ? name : "default"))
        return error_set(err, ERR_UNAVAILABLE, "runtime_missing",
                         "The run needs the runtime \"%.100s\", which its project is not granted",
                         name);
    return runtimes_pinned(driver->host->parts->runtimes, pin, found, err);
}

static void start_sandbox(struct driver *driver)
{
    static const struct run_sandbox_handlers handlers = {
        {on_sandbox_ready, on_frame, on_sandbox_closed, on_sandbox_delayed}, on_captured};
    struct sandbox_spec spec = sandbox_spec_of(machine_policy(driver->machine));
    struct error err;

    if (find_runtime(driver, &spec.runtime, &err) < 0) {
        machine_on_sandbox_closed(driver->machine, &err);
        return;
    }
    metrics_add(METRIC_SANDBOXES, 1, NULL, NULL);
    driver->sandbox =
        run_sandbox_new(driver->host->parts->sandboxes, &spec, driver->host->parts->blobs,
                        driver->record, &handlers, driver);
}

static void stop_sandbox(struct driver *driver)
{
    if (driver->sandbox)
        metrics_add(METRIC_SANDBOXES, -1, NULL, NULL);
    run_sandbox_free(driver->sandbox);
    driver->sandbox = NULL;
}

static void carry_out(struct driver *driver, const struct machine_command *command)
{
    switch (command->type) {
    case COMMAND_MODEL_START:
        start_model(driver, json_of(&command->data));
        break;
    case COMMAND_MODEL_STOP:
        stop_model(driver);
        break;
    case COMMAND_PREVIEW_START:
        driver->preview = previewer_submit(driver->host->previewer, json_of(&command->data),
                                           on_previewed, on_sandbox_delayed, driver);
        driver->preview_due = now(driver) + PREVIEW_PATIENCE_MS;
        break;
    case COMMAND_PREVIEW_STOP:
        stop_preview(driver);
        break;
    case COMMAND_SANDBOX_START:
        start_sandbox(driver);
        break;
    case COMMAND_SANDBOX_SEND:
        run_sandbox_send(driver->sandbox, json_of(&command->data), NULL, 0, command->cpu_seconds);
        break;
    case COMMAND_SANDBOX_STOP:
        stop_sandbox(driver);
        break;
    case COMMAND_CALL_START:
        start_call(driver, command->call);
        break;
    case COMMAND_SUB_AGENT_START:
    case COMMAND_SUB_AGENT_CANCEL:
        driver->host->order_child(driver->owner, command->call,
                                  command->type == COMMAND_SUB_AGENT_CANCEL);
        break;
    case COMMAND_CALL_STOP:
        stop_calls(driver, command->call);
        break;
    }
}

static bool is_repeat(const struct driver *driver)
{
    return strcmp(driver->claimed_run, driver->record->id) != 0;
}

/* On the writer's thread. The loop leaves what this reads alone until the commit has ended. */
static int store_commit(struct db *db, void *arg, struct error *err)
{
    struct driver *driver = arg;
    const struct claim *claim = &driver->claim;

    if (driver->durable == 0 && claim->key &&
        runs_claim_key(db, claim->project, claim->key, claim->request, driver->claimed_run, err) <
            0)
        return -1;
    if (is_repeat(driver))
        return 0;
    return commit_store(db, claim->project, driver->commit, err) < 0
               ? -1
               : notices_store(db, driver->notices, err);
}

static void report_commit(struct driver *driver, const struct error *err)
{
    const struct runner_parts *parts = driver->host->parts;

    notices_release(driver->notices);
    driver->notices = NULL;
    if (err && err->kind != ERR_UNPROCESSABLE)
        metrics_add(METRIC_COMMIT_FAILURES, 1, NULL, NULL);
    if (err || is_repeat(driver))
        return;
    metrics_add(METRIC_COMMIT_SECONDS, (double)(now(driver) - driver->commit_began) / 1000, NULL,
                NULL);
    metrics_count_events(driver->record, driver->durable, driver->commit_events);
    if (driver->commit_status > RUN_WAITING)
        traces_add(parts->traces, parts->store, driver->record->id);
}

static void on_committed(void *arg, const struct error *err)
{
    struct driver *driver = arg;

    commit_free(driver->commit);
    driver->commit = NULL;
    report_commit(driver, err);
    if (driver->durable == 0 && (err || is_repeat(driver))) {
        acknowledge_through(driver, INT64_MAX, err);
        driver->host->finished(driver->owner);
        return;
    }
    if (err) {
        /* The events stay in memory, and the run stands still with its clock stopped. */
        if (!driver->stalled)
            log_error(driver->record->id, "cannot commit, and will keep trying: %s", err->message);
        driver->retry_at = now(driver) + COMMIT_RETRY_MS;
        machine_suspend(driver->machine);
        struct error held;
        error_set(&held, err->kind, err->code,
                  "%s. The request is held in memory, and takes effect as soon as it can be "
                  "stored; if the server stops first, it is lost",
                  err->message);
        acknowledge_through(driver, INT64_MAX, &held);
    } else {
        driver->durable = driver->commit_events;
        machine_on_durable(driver->machine, driver->durable);
    }
    driver->stalled = err != NULL;
    driver->host->committed(driver->owner, driver->commit_status, err);
    driver_pump(driver);
}

static void start_commit(struct driver *driver)
{
    driver->commit = commit_new(driver->record, driver->durable, driver->host->key);
    driver->notices = notices_new(driver->host->parts->webhooks, driver->catalog->project,
                                  driver->record, driver->durable);
    driver->commit_began = now(driver);
    driver->commit_events = driver->record->event_count;
    driver->commit_status = driver->record->status;
    store_write(driver->host->parts->store, store_commit, on_committed, driver);
}

static int64_t next_commit_at(const struct driver *driver)
{
    if (driver->stalled)
        return driver->retry_at;
    return driver->preview ? driver->preview_due : 0;
}

void driver_pump(struct driver *driver)
{
    driver->host->changed(driver->owner);
    for (struct machine_command *command; (command = machine_next_command(driver->machine));) {
        carry_out(driver, command);
        machine_command_free(command);
    }
    bool unstored = driver->durable < driver->record->event_count;
    int64_t commit_at = next_commit_at(driver);
    bool resting = now(driver) < commit_at;
    if (unstored && !driver->commit && !resting)
        start_commit(driver);
    acknowledge_through(driver, driver->durable, NULL);

    int64_t deadline = resting ? commit_at : machine_deadline(driver->machine);
    struct timeval delay = clock_timeval(deadline - now(driver));
    if (deadline)
        evtimer_add(driver->timer, &delay);
    else
        evtimer_del(driver->timer);
    if (!unstored && machine_idle(driver->machine))
        driver->host->finished(driver->owner);
}

void driver_free(struct driver *driver)
{
    struct error err;

    if (!driver)
        return;
    error_set(&err, ERR_UNAVAILABLE, "shutting_down", "the server is shutting down");
    acknowledge_through(driver, INT64_MAX, &err);
    stop_model(driver);
    stop_preview(driver);
    stop_sandbox(driver);
    stop_calls(driver, NULL);
    event_free(driver->timer);
    machine_free(driver->machine);
    record_free(driver->record);
    record_free(driver->tape);
    free(driver->claim.key);
    free(driver);
}
