#include "server/runner/internal.h"

#include "base/json/write.h"
#include "base/log.h"
#include "base/mem.h"
#include "server/runner/commit.h"
#include "server/runner/live.h"
#include "server/schema/schema.h"
#include "storage/tables/checkpoints.h"
#include "storage/tables/runs.h"

#include <string.h>
#include <sys/param.h>

#define COMMIT_RETRY_MS 500
/* A step's start waits this long to share a commit with its first call or its end, and its end to
 * share one with a small checkpoint. */
#define STEP_PATIENCE_MS 5
/* Below both, an input is a few milliseconds' work at most, and is fed on the loop. */
#define SMALL_INPUT (32 * KIB)
#define SMALL_JOURNAL MIB

static void on_timer(void *arg)
{
    struct loaded_run *run = arg;

    /* A step whose node has just gone must not be blamed for the time that this takes to tell. */
    if (run->sandbox && run->runner->env.sandbox->is_missing(run->sandbox)) {
        struct input *lost = input_new(INPUT_CLOSED, &run->sandbox, (struct json){0});
        error_set(&lost->error, ERR_UNAVAILABLE, "sandbox_lost", "the sandbox has fallen silent");
        scheduler_post(run, lost);
    }
    scheduler_post(run, input_new(INPUT_TIME, NULL, (struct json){0}));
}

static bool has_costly_rules(const struct catalog *catalog)
{
    return schema_may_be_costly(catalog->rules) || schema_may_be_costly(catalog->project_rules);
}

void driver_open(struct loaded_run *run)
{
    const struct environment *env = &run->runner->env;
    struct record *record = run->record;

    run->clock_offset = env->clock->unix_ms(env->arg) - env->clock->monotonic_ms(env->arg);
    run->timer = env->clock->timer_new(env->arg, on_timer, run);
    run->durable = run->unborn ? 0 : record->event_count;
    run->cancelled = json_is(json_get(record->stopping, "status"), "cancelled");
    run->key.exists = json_present(record->concurrency_key);
    run->costly = (run->tape && run->tape->bytes > SMALL_JOURNAL) ||
                  run->original.bytes > SMALL_JOURNAL || schema_may_be_costly(record->tools) ||
                  schema_may_be_costly(record->agent) || has_costly_rules(run->queue->catalog);
    run->machine = machine_new(&(struct machine_parts){
        record, run->tape, run->queue->catalog, run->durable, driver_now, run,
        run->runner->parts.keep.idle_ms, json_of(&run->job.checkpoint),
        json_of(&run->job.complete_checkpoint), &run->original, calendar_now,
        run->job.restored ? json_get(record->waiting, "id") : (struct json){0}});
    buf_free(&run->job.checkpoint);
    buf_free(&run->job.complete_checkpoint);
}

static void decide(struct machine *machine, struct input *input)
{
    scoped_buf struct buf body = {0};
    struct error err;

    credentials_strip(&body, json_of(&input->data));
    if (custody_check_decision(input, &err) < 0 ||
        machine_decide(machine, json_of(&body), buf_str(&input->text), input->may_review, &err) < 0)
        input->error = err;
}

static void take_mail(struct machine *machine, struct input *input)
{
    const struct sender sender = {input->is_callback ? NULL : buf_str(&input->text),
                                  *input->key ? input->key : NULL, input->is_callback};
    struct error err;

    if ((input->type == INPUT_SIGNAL ? machine_take_signal : machine_take_message)(
            machine, json_of(&input->data), &sender, &err) < 0)
        input->error = err;
}

/* Its sandbox had started, and was killed for the server's lack of memory. */
static bool is_crowded_out(const struct input *input)
{
    const struct error *why = &input->error;

    return why->code && why->kind == ERR_EXHAUSTED && strcmp(why->code, "sandbox_lost") == 0;
}

/* The part of an input that may run off the loop. */
static int feed(void *arg, struct error *unused)
{
    struct loaded_run *run = arg;
    struct machine *machine = run->machine;
    struct input *input = run->feeding;
    struct json data = json_of(&input->data);
    const char *text = buf_str(&input->text);
    const struct error *err = input->error.code ? &input->error : NULL;

    switch (input->type) {
    case INPUT_START:
        machine_start(machine);
        break;
    case INPUT_TIME:
        machine_on_time(machine);
        break;
    case INPUT_EVICT:
        machine_evict(machine);
        break;
    case INPUT_DECIDE:
        decide(machine, input);
        break;
    case INPUT_CANCEL:
        machine_cancel(machine, text);
        break;
    case INPUT_INTERRUPT:
        machine_interrupt(machine, (int)json_int(data, 0));
        break;
    case INPUT_SIGNAL:
    case INPUT_MESSAGE:
        take_mail(machine, input);
        break;
    case INPUT_REPLY:
        machine_on_reply(machine, err ? NULL : &input->reply, err);
        break;
    case INPUT_OUTAGE:
        machine_on_outage(machine, &input->error, input->has_answered);
        break;
    case INPUT_RETRY_MODEL:
        machine_retry_model(machine);
        break;
    case INPUT_PREVIEW:
        machine_on_preview(machine, data, *text ? text : NULL);
        break;
    case INPUT_DELAYED:
        machine_on_sandbox_delayed(machine, text);
        break;
    case INPUT_READY:
        machine_on_sandbox_ready(machine, data);
        break;
    case INPUT_CAPTURED:
        machine_on_captured(machine, data);
        break;
    case INPUT_FRAME:
        machine_on_frame(machine, data, text, input->text.len);
        break;
    case INPUT_CLOSED:
        if (input->error.kind != ERR_EXHAUSTED || is_crowded_out(input))
            machine_on_sandbox_closed(machine, err);
        if (input->error.kind == ERR_EXHAUSTED)
            machine_delay(machine, input->error.message);
        break;
    case INPUT_BLOCKED:
        (input->sandbox_lost ? machine_delay : machine_hold)(machine, text);
        break;
    case INPUT_CALL_DONE:
        input->outcome.result = data;
        machine_on_call_done(machine, input->call, &input->outcome);
        break;
    case INPUT_LEDGER:
        machine_on_ledger(machine, input->answer, err);
        break;
    case INPUT_RESOLVED:
        machine_on_resolved(machine, text);
        break;
    case INPUT_RESULTS:
        machine_on_results(machine, data, err);
        break;
    case INPUT_MAKE_ORDER:
        sub_agents_fill_order(run, input);
        break;
    case INPUT_ORDER:
        if (input->cancel)
            machine_cancel(machine, input->parent);
        else
            machine_take_interrupts(machine, data);
        break;
    case INPUT_MAKE_REPORT:
        sub_agents_fill_report(run, input);
        break;
    case INPUT_REPORT:
        machine_on_sub_agent_ended(machine, data);
        break;
    case INPUT_NONE:
    case INPUT_YIELD:
    case INPUT_TOKEN:
    case INPUT_COMMITTED:
        break;
    }
    return 0;
}

static bool is_heavy(const struct loaded_run *run, const struct input *input)
{
    enum input_type type = input->type;

    if (type == INPUT_NONE || type == INPUT_YIELD || type == INPUT_TOKEN || type == INPUT_COMMITTED)
        return false;
    return run->costly || input_size(input) > SMALL_INPUT || run->record->bytes > SMALL_JOURNAL;
}

static void on_fed(void *arg, const struct error *unused)
{
    struct loaded_run *run = arg;

    run->runner->jobs--;
    run->off_loop = false;
    scheduler_wake(run);
}

static void acknowledge(struct loaded_run *run, int64_t through, const struct error *err)
{
    for (struct input *owed = TAILQ_FIRST(&run->unacknowledged), *next;
         owed && owed->after <= through; owed = next) {
        next = TAILQ_NEXT(owed, link);
        TAILQ_REMOVE(&run->unacknowledged, owed, link);
        input_answer(owed, run->creation ? run->creation->holder : run->id, err);
    }
}

static bool is_repeat(const struct loaded_run *run)
{
    return run->creation && strcmp(run->creation->holder, run->id) != 0;
}

/* On the writer's thread. The loop leaves what this reads alone until the commit has ended. */
static int store_commit(struct db *db, void *arg, struct error *err)
{
    struct loaded_run *run = arg;
    struct creation *creation = run->creation;
    const char *project = run->job.catalog->project;

    if (run->unborn && creation && creation->key &&
        runs_claim_key(db, project, creation->key, creation->digest, creation->holder, err) < 0)
        return -1;
    if (is_repeat(run))
        return 0;
    if (run->unborn && creation &&
        ((creation->claim && creation->claim(db, creation->claim_arg, run->id, err) < 0) ||
         runs_check_room(db, project, run->job.catalog->limits.max_unfinished_runs, err) < 0))
        return -1;
    json_each (order, json_of(&run->commit.checkpoints))
        if (checkpoints_store(db, run->id, order, err) < 0)
            return -1;
    if (run->commit.rows &&
        (commit_store(db, project, run->commit.rows, err) < 0 || custody_store(db, run, err) < 0 ||
         run->runner->parts.observer->store(db, run->commit.observed, err) < 0))
        return -1;
    return concurrency_store(db, run, err);
}

static void on_committed(void *arg, const struct error *err)
{
    struct loaded_run *run = arg;
    struct input *input = input_new(INPUT_COMMITTED, NULL, (struct json){0});

    run->runner->jobs--;
    if (err)
        input->error = *err;
    scheduler_post(run, input);
}

static void start_commit(struct loaded_run *run)
{
    struct runner *runner = run->runner;
    const struct runner_observer *observer = runner->parts.observer;

    run->commit.under_way = true;
    run->commit.urgent = run->cancelled;
    /* Those of a run that is not stored yet have no family to belong to. */
    if (run->checkpoints.len && !run->unborn) {
        buf_printf(&run->commit.checkpoints, "[%s]", run->checkpoints.data);
        buf_free(&run->checkpoints);
    }
    if (run->durable < run->record->event_count) {
        run->commit.rows = commit_new(run->record, run->durable, runner->parts.key);
        custody_begin_commit(run);
        run->commit.observed =
            observer->prepare(observer->arg, run->queue->project, run->record, run->durable);
    }
    concurrency_begin_commit(run);
    run->commit.began = driver_now(run);
    run->commit.through = run->record->event_count;
    run->commit.status = run->record->status;
    runner->jobs++;
    (run->commit.urgent ? runner->env.store->write_urgent : runner->env.store->write)(
        runner->env.arg, store_commit, on_committed, run);
}

/* The events stay in memory, and the run stands still with its clock stopped. */
static void stall(struct loaded_run *run, const struct error *err)
{
    struct error held;

    if (!run->stalled)
        log_failure(err, run->id, "cannot commit, and will keep trying: %s", err->message);
    run->stalled = true;
    run->awaits_database = strcmp(err->code, "database_unavailable") == 0;
    run->retry_at = driver_now(run) + COMMIT_RETRY_MS;
    machine_hold(run->machine, NULL);
    /* `database_unavailable` would tell the caller that nothing is to come of it. */
    error_set(&held, err->kind, run->awaits_database ? "commit_unknown" : err->code,
              "%s. The request is held in memory, and takes effect as soon as it can be stored; if "
              "the server stops first, it is lost",
              err->message);
    /* A cancellation that came since has yet to have its own, urgent try. */
    acknowledge(run, run->cancelled && !run->commit.urgent ? 0 : INT64_MAX, &held);
}

/* They go before those that have come since. */
static void keep_checkpoints(struct loaded_run *run)
{
    struct buf kept = {0};

    json_each (order, json_of(&run->commit.checkpoints))
        json_put(&kept, NULL, order);
    if (run->checkpoints.len)
        buf_printf(&kept, "%s%s", kept.len ? "," : "", run->checkpoints.data);
    buf_free(&run->checkpoints);
    run->checkpoints = kept;
}

/* Returns false if the run has not come to be. */
static bool end_commit(struct loaded_run *run, const struct error *err)
{
    const struct runner_observer *observer = run->runner->parts.observer;
    enum run_status status = run->commit.status;
    const struct commit_report report = {
        run->record, run->durable,       run->commit.through, driver_now(run) - run->commit.began,
        err,         run->queue->project};
    char parent[ID_SIZE];

    run->commit.under_way = false;
    if (err && !run->cancelled)
        keep_checkpoints(run);
    buf_free(&run->commit.checkpoints);
    concurrency_end_commit(run, !err);
    if (!run->commit.rows) {
        if (err && (run->checkpoints.len || run->key.wanted)) {
            stall(run, err);
        } else if (run->stalled) {
            run->stalled = false;
            scheduler_on_committed(run, status);
        }
        return true;
    }
    int64_t wake_at = commit_wake_at(run->commit.rows);
    commit_free(run->commit.rows);
    run->commit.rows = NULL;
    custody_end_commit(run, !err);
    observer->committed(observer->arg, run->commit.observed,
                        !err && is_repeat(run) ? NULL : &report);
    if (run->unborn && run->creation && (err || is_repeat(run))) {
        acknowledge(run, INT64_MAX, err);
        return false;
    }
    if (err) {
        stall(run, err);
        return true;
    }
    run->stalled = run->unborn = false;
    ledger_on_committed(run, run->durable, run->commit.through);
    run->durable = run->commit.through;
    run->has_ended = status >= RUN_SUCCEEDED;
    machine_on_durable(run->machine, run->durable);
    scheduler_on_committed(run, status);
    waking_on_committed(run, status, wake_at);
    runner_review_waits(run->runner);
    if (status >= RUN_SUCCEEDED)
        loading_leave_family(run);
    if (status >= RUN_WAITING)
        log_info(run->id, "%s", run_status_names[status]);
    if (*json_copy(json_get(run->record->parent, "run"), parent, sizeof(parent)))
        sub_agents_report(run, parent);
    runner_tell_watches(run->runner, run->id, status >= RUN_WAITING);
    json_each (ancestor, status == RUN_WAITING ? run->record->ancestors : (struct json){0})
        runner_tell_watches(run->runner, json_copy(ancestor, parent, sizeof(parent)), true);
    return true;
}

/* On the loop, before the input is fed. */
static void begin_input(struct loaded_run *run, struct input *input)
{
    struct runner *runner = run->runner;
    const char *text = buf_str(&input->text);
    int step = machine_step_being_run(run->machine);
    struct error foreign;

    machine_set_watched(run->machine, live_has_listeners(runner->parts.live, run->id));
    if (input->type == INPUT_TOKEN)
        live_token(runner->parts.live, run->record, machine_step_being_written(run->machine),
                   input->text.data, input->text.len);
    if (input->type == INPUT_REPLY || input->type == INPUT_OUTAGE)
        run->spent = (struct model_spending){0};
    if (input->type == INPUT_FRAME && step && input->data.len <= SMALL_INPUT)
        live_frame(runner->parts.live, run->record, step, json_of(&input->data), text,
                   input->text.len);
    if (input->type == INPUT_START) {
        run->starting = false;
        input->type =
            handover_is_leaving(run) || disk_wait_holds_run(run) ? INPUT_NONE : INPUT_START;
    }
    if (input->type == INPUT_START && concurrency_lacks_key(run)) {
        run->key.wanted = true;
        input->type = INPUT_NONE;
    }
    /* A sub-agent's id comes from a journal, which may have been imported. */
    if (input->type == INPUT_ORDER && input->queue != run->queue) {
        error_set(&foreign, ERR_NOT_FOUND, "not_found", "there is no run %.80s", run->id);
        sub_agents_refuse(run, input->parent, input->queue, &foreign);
        input->type = INPUT_NONE;
    }
    if (input->type == INPUT_CANCEL || (input->type == INPUT_ORDER && input->cancel)) {
        run->retry_at = run->cancelled ? run->retry_at : 0;
        run->cancelled = true;
    }
    if (input->type == INPUT_YIELD)
        commands_ask_to_yield(run, (int)json_int(json_of(&input->data), 0));
    if (input->type == INPUT_DECIDE)
        input->credentials = credentials_hold(custody_of(run));
    if (input->type == INPUT_CALL_DONE)
        input->outcome.renewed = input->credentials != custody_of(run);
    if (input->type == INPUT_BLOCKED) {
        log_warn(run->id, "waits for the disk: %s", text);
        disk_wait_begin(run, input->bytes_wanted);
    }
    run->feeding = input;
}

/* On the loop, once the input has been fed. Returns false if the run has not come to be. */
static bool end_input(struct loaded_run *run)
{
    struct input *input = run->feeding;
    const struct error *err = input->error.code ? &input->error : NULL;
    bool exists = input->type != INPUT_COMMITTED || end_commit(run, err);

    run->feeding = NULL;
    /* Kept sandboxes may be what leaves no room for this one. */
    if (input->type == INPUT_DELAYED ||
        (input->type == INPUT_CLOSED && input->error.kind == ERR_EXHAUSTED))
        keeping_evict(run->runner, NULL);
    if (input->type == INPUT_READY)
        run->runner->backoff_ms = 0;
    else if (input->type == INPUT_CLOSED && is_crowded_out(input))
        run->runner->slots_that_fit = MAX(1, run->runner->slots_taken - run->has_slot);
    else if (input->type == INPUT_CLOSED && input->error.kind == ERR_EXHAUSTED)
        scheduler_back_off(run->runner, input->error.message);
    else if (input->type == INPUT_DECIDE && !err)
        custody_renew(run, input->credentials);
    else if (input->type == INPUT_MAKE_ORDER)
        sub_agents_send_order(run, input);
    else if (input->type == INPUT_ORDER)
        sub_agents_report(run, input->parent);
    else if (input->type == INPUT_MAKE_REPORT)
        sub_agents_send_report(run, input);
    if (!input->done || err) {
        input_answer(input, NULL, err);
        return exists;
    }
    input_clear(input);
    input->after = run->record->event_count;
    TAILQ_INSERT_TAIL(&run->unacknowledged, input, link);
    return exists;
}

static int64_t commit_due(const struct loaded_run *run)
{
    int64_t since = machine_saving_since(run->machine) ?: machine_preparing_since(run->machine);

    if (run->stalled)
        return run->retry_at;
    if (run->ledger.job)
        return run->ledger.due;
    return since ? since + STEP_PATIENCE_MS : 0;
}

static bool has_unstored(const struct loaded_run *run)
{
    return run->durable < run->record->event_count || run->checkpoints.len || run->key.wanted;
}

static void commit_and_set_timer(struct loaded_run *run)
{
    int64_t now = driver_now(run), commit_at = commit_due(run);
    bool resting = now < commit_at;

    if (has_unstored(run) && !run->commit.under_way && !resting)
        start_commit(run);
    int64_t deadline = resting ? commit_at : machine_deadline(run->machine);
    run->runner->env.clock->timer_set(run->timer, deadline ? MAX(1, deadline - now) : -1);
}

static bool is_finished(const struct loaded_run *run)
{
    return TAILQ_EMPTY(&run->inputs) && !has_unstored(run) && !run->commit.under_way &&
           !run->disk.blocked && machine_idle(run->machine);
}

static void follow_reload(struct loaded_run *run)
{
    const struct catalog *catalog = run->queue->catalog;

    if (machine_catalog(run->machine) == catalog)
        return;
    machine_set_catalog(run->machine, catalog);
    run->costly |= has_costly_rules(catalog);
}

bool driver_turn(struct loaded_run *run)
{
    const struct environment *env = &run->runner->env;

    for (;;) {
        if (run->feeding && !end_input(run))
            return false;
        follow_reload(run);
        calendar_catch_up(run);
        commands_report_spending(run);
        scheduler_review_slot(run);
        /* Before the next input, as a stop withdraws those that its source has queued. */
        commands_carry_out(run);
        if (TAILQ_EMPTY(&run->inputs))
            break;
        begin_input(run, scheduler_take(run, TAILQ_FIRST(&run->inputs)));
        if (is_heavy(run, run->feeding)) {
            commands_pause_sandbox(run, true);
            run->off_loop = true;
            run->runner->jobs++;
            env->store->compute(env->arg, run->queue->project, feed, on_fed, run);
            return true;
        }
        feed(run, NULL);
    }
    disk_wait_pace_sandbox(run);
    commit_and_set_timer(run);
    if (!run->storing && !has_unstored(run) && !run->commit.under_way)
        run->storing_since = 0;
    keeping_note(run, run->has_slot ? (struct kept){0} : machine_kept(run->machine));
    acknowledge(run, run->durable, NULL);
    /* Asked last, since whoever was acknowledged may have queued another input. */
    return !is_finished(run);
}
