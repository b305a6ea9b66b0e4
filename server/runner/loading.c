#include "server/runner/internal.h"

#include "base/json/write.h"
#include "base/log.h"
#include "base/mem.h"
#include "server/request/trial.h"
#include "storage/directory/restored.h"
#include "storage/tables/checkpoints.h"
#include "storage/tables/damaged_runs.h"
#include "storage/tables/journal.h"
#include "storage/tables/runs.h"

#include <stdio.h>
#include <string.h>

struct loaded_run *loading_begin(struct runner *runner, const char *id, const char *project)
{
    struct loaded_run *run = map_get(&runner->runs_by_id, id);

    if (run && run->state == LOAD_FAILED)
        run->state = LOAD_NEW;
    if (run)
        return run;
    run = xalloc(sizeof(*run));
    run->runner = runner;
    run->id = xstrdup(id);
    snprintf(run->job.project, sizeof(run->job.project), "%s", project ? project : "");
    TAILQ_INIT(&run->inputs);
    TAILQ_INIT(&run->unacknowledged);
    map_put(&runner->runs_by_id, id, run);
    TAILQ_INSERT_TAIL(&runner->runs, run, link);
    return run;
}

static void join_family(struct loaded_run *run, const char *id)
{
    struct family *family = map_get(&run->runner->families, id);

    if (!family) {
        family = xalloc(sizeof(*family));
        snprintf(family->id, sizeof(family->id), "%s", id);
        map_put(&run->runner->families, id, family);
    }
    family->members++;
    run->family = family;
}

void loading_leave_family(struct loaded_run *run)
{
    struct family *family = run->family;

    run->family = NULL;
    if (family && --family->members == 0) {
        map_remove(&run->runner->families, family->id);
        custody_close_family(family);
        free(family);
    }
}

/* Lets go of all that reading it has gathered. */
static void unload(struct loaded_run *run)
{
    scheduler_set_slot(run, false);
    scheduler_set_arriving(run, false);
    record_free(run->record);
    record_free(run->tape);
    run->record = run->tape = NULL;
    credentials_free(run->job.credentials);
    run->job.credentials = NULL;
    recording_free(&run->original);
    buf_free(&run->job.trial);
    buf_free(&run->job.checkpoint);
    buf_free(&run->job.complete_checkpoint);
    loading_leave_family(run);
}

void loaded_run_free(struct loaded_run *run)
{
    struct runner *runner = run->runner;
    struct creation *creation = run->creation;

    map_remove(&runner->runs_by_id, run->id);
    TAILQ_REMOVE(&runner->runs, run, link);
    keeping_note(run, (struct kept){0});
    buf_free(&run->checkpoints);
    free(run->key.ready);
    if (run->machine) {
        commands_stop_all(run);
        runner->env.clock->timer_free(run->timer);
        machine_free(run->machine);
    }
    if (run->awake)
        TAILQ_REMOVE(&runner->awake, run, turn_link);
    unload(run);
    TAILQ_CONCAT(&run->unacknowledged, &run->inputs, link);
    for (struct input *input = TAILQ_FIRST(&run->unacknowledged), *next; input; input = next) {
        next = TAILQ_NEXT(input, link);
        input_abandon(runner, input);
    }
    if (creation) {
        record_free(creation->loaded_source);
        free(creation->author);
        free(creation->source);
        free(creation->traceparent);
        free(creation->key);
        buf_free(&creation->body);
        buf_free(&creation->masks);
        free(creation);
    }
    free(run->id);
    free(run);
}

/* A retried request is the same one even if its members come in another order, or with other
 * credentials. */
static void digest_request(struct creation *creation)
{
    scoped_free char *prefix =
        xprintf("%s %s\n", creation->route, creation->source ? creation->source : "");
    scoped_buf struct buf given = {0}, canonical = {0};

    credentials_strip(&given, creation->claim ? JSON_LITERAL("{}") : json_of(&creation->body));
    const struct buf *body =
        json_canonical(&canonical, json_of(&given), IGNORE_ERROR) < 0 ? &given : &canonical;
    sha256_hex2(prefix, strlen(prefix), buf_str(body), body->len, creation->digest);
}

/* The family is held in memory before the run is read, so finding it is a job of its own. */
static int find_run(struct db *db, void *arg, struct error *err)
{
    struct loaded_run *run = arg;
    struct creation *creation = run->creation;
    const char *known = creation ? creation->source : run->id;
    struct run_brief brief;

    if (known) {
        if (runs_brief(db, known, &brief, err) < 0)
            return -1;
        memcpy(run->job.family, brief.family, ID_SIZE);
        memcpy(run->job.project, brief.project, NAME_SIZE);
    }
    if (!creation || !creation->key)
        return 0;
    digest_request(creation);
    int found =
        runs_find_key(db, run->job.project, creation->key, creation->digest, creation->holder, err);
    return found < 0 ? -1 : 0;
}

/* Only a follow-up copies and compares nothing of its source. */
static struct record *load_source(struct db *db, struct creation *creation, struct error *err)
{
    struct record *loaded = creation->loaded_source;

    creation->loaded_source = NULL;
    return creation->make == origin_follow_up
               ? journal_load_outlined(db, creation->source, loaded, err)
               : journal_load(db, creation->source, err);
}

static int make_record(struct db *db, struct loaded_run *run, struct error *err)
{
    const struct environment *env = &run->runner->env;
    struct creation *creation = run->creation;
    struct record *source = creation->source ? load_source(db, creation, err) : NULL;
    scoped_buf struct buf body = {0};

    if (creation->source && !source)
        return -1;
    if (custody_derive(db, run, source, err) < 0) {
        record_free(source);
        return -1;
    }
    credentials_strip(&body, json_of(&creation->body));
    buf_free(&creation->body);
    run->record = creation->make(
        &(struct origin){run->id, env->clock->unix_ms(env->arg), creation->author, json_of(&body),
                         run->job.catalog, source, db, creation->traceparent},
        err);
    if (run->record && json_present(run->record->replay))
        run->tape = source;
    else
        record_free(source);
    return run->record ? 0 : -1;
}

static int read_record(struct db *db, struct loaded_run *run, struct error *err)
{
    const struct record *record = run->record = journal_load_outlined(db, run->id, NULL, err);
    char source[ID_SIZE];

    if (!record || (!record_ended(record) && damaged_runs_check_end(db, record, err) < 0) ||
        custody_read(db, run, err) < 0)
        return -1;
    if (!json_present(record->replay) || record_ended(record))
        return 0;
    run->tape =
        journal_load(db, json_copy(json_get(record->replay, "of"), source, sizeof(source)), err);
    return run->tape ? 0 : -1;
}

/* A new trial is refused if this fails. One that has begun goes on with what can be read. */
static int read_original(struct db *db, void *arg, struct error *err)
{
    struct loaded_run *run = arg;
    struct json trial = run->record ? run->record->trial : json_of(&run->job.trial);

    if (!trial.text ||
        trial_load_original(db, run->job.family, trial, false, &run->original, err) == 0)
        return 0;
    return run->creation || error_is_ours(err) ? -1 : 0;
}

static int read_run(struct db *db, void *arg, struct error *err)
{
    struct loaded_run *run = arg;

    if ((run->creation ? make_record(db, run, err) : read_record(db, run, err)) < 0)
        return -1;
    if (run->tape || record_ended(run->record))
        return 0;
    if (read_original(db, run, err) < 0 ||
        (json_is(json_get(run->record->waiting, "reason"), "call") &&
         restored_has(db, run->id, &run->job.restored, err) < 0))
        return -1;
    return checkpoints_find(db, run->record, &run->job.checkpoint, &run->job.complete_checkpoint,
                            err);
}

static void on_job_done(void *arg, const struct error *err)
{
    struct loaded_run *run = arg;

    run->runner->jobs--;
    run->state = run->family ? LOAD_READ : LOAD_FOUND;
    if (err)
        run->job.error = *err;
    scheduler_wake(run);
}

static void start_job(struct loaded_run *run, store_reader *read, store_job *job)
{
    run->state = LOAD_WORKING;
    run->runner->jobs++;
    read(run->runner->env.arg, *run->job.project ? run->job.project : NULL, job, on_job_done, run);
}

/*
 * Callers are told, and may try again. If the fault may pass, what nobody would send again is kept:
 * orders, reports and the run's place in the queue. Returns whether there is any such thing.
 */
static bool give_up(struct loaded_run *run)
{
    struct error why = run->job.error;
    bool may_pass = !run->creation && error_is_ours(&why);
    struct inputs inputs = TAILQ_HEAD_INITIALIZER(inputs);

    bool is_too_new = !run->creation && error_is_too_new(&why);
    if (is_too_new && !map_get(&run->runner->too_new, run->id)) {
        map_put(&run->runner->too_new, run->id, run->runner);
        log_warn(run->id, "%s", why.message);
    }
    if (!run->creation && why.kind != ERR_NOT_FOUND && !is_too_new)
        log_failure(&why, run->id, "cannot read the run: %s", why.message);
    run->requeue = may_pass && (run->requeue || run->has_slot);
    run->starting = false;
    run->job.error.code = NULL;
    run->state = LOAD_FAILED;
    unload(run);
    TAILQ_CONCAT(&inputs, &run->inputs, link);
    run->input_bytes = 0;
    for (struct input *input = TAILQ_FIRST(&inputs), *next; input; input = next) {
        next = TAILQ_NEXT(input, link);
        if (may_pass && (input->type == INPUT_ORDER || input->type == INPUT_REPORT)) {
            scheduler_post(run, input);
            continue;
        }
        /* A sub-agent that is too new has not failed: its parent goes on waiting. */
        if (input->type == INPUT_ORDER && !is_too_new)
            sub_agents_refuse(run, input->parent, input->queue, &why);
        input_answer(input, NULL, &why);
    }
    return run->requeue || !TAILQ_EMPTY(&run->inputs);
}

/* A sub-agent that does not exist yet begins as its parent's order has it. */
static struct input *first_order(const struct loaded_run *run)
{
    struct input *input;

    TAILQ_FOREACH (input, &run->inputs, link)
        if (input->type == INPUT_ORDER)
            return input;
    return NULL;
}

static struct record *hold_loaded_source(const struct runner *runner,
                                         const struct creation *creation)
{
    const struct loaded_run *source =
        creation->make == origin_follow_up ? map_get(&runner->runs_by_id, creation->source) : NULL;

    return source && source->has_ended ? record_hold(source->record) : NULL;
}

static bool on_found(struct loaded_run *run)
{
    struct runner *runner = run->runner;
    struct creation *creation = run->creation;
    struct error *err = &run->job.error;
    const struct input *order = err->code && err->kind == ERR_NOT_FOUND ? first_order(run) : NULL;

    if (order)
        *err = order->error;
    if (err->code)
        return give_up(run);
    if (creation && strcmp(creation->holder, run->id) != 0) {
        input_answer(scheduler_take(run, TAILQ_FIRST(&run->inputs)), creation->holder, NULL);
        return false;
    }
    if (order)
        memcpy(run->job.family, order->record->family, ID_SIZE);
    else if (creation && !creation->source)
        snprintf(run->job.family, ID_SIZE, "%s", run->id);
    if (map_get(&runner->locked_families, run->job.family)) {
        run->state = LOAD_LOCKED;
        return true;
    }
    run->queue = order ? order->queue : queue_of_project(runner->queue, run->job.project);
    if (run->queue->is_elsewhere)
        return false;
    /* A sub-agent is part of work that has been accepted. */
    if (creation && project_admit(run->queue, err) < 0)
        return give_up(run);
    run->unborn = creation || order;
    scheduler_set_arriving(run, run->unborn);
    join_family(run, run->job.family);
    run->job.ordered = order != NULL;
    if (creation)
        creation->loaded_source = hold_loaded_source(runner, creation);
    run->job.catalog = run->queue->catalog;
    run->state = LOAD_READ;
    if (order)
        json_put_optional(&run->job.trial, NULL, order->record->trial);
    if (!order || run->job.trial.len)
        start_job(run, runner->env.store->read, order ? read_original : read_run);
    else
        scheduler_wake(run);
    return true;
}

static void on_marking_done(void *arg, const struct error *err)
{
    struct loaded_run *run = arg;

    on_job_done(run, err);
    run->state = LOAD_MARKED;
}

/* Nobody hears of the damage until the run's family is sure to. */
static bool on_marked(struct loaded_run *run)
{
    bool stored = strcmp(run->job.error.code, "journal_damaged") == 0;

    if (stored)
        damaged_run_announce(run);
    concurrency_queue_ready(run, stored);
    return give_up(run);
}

static bool on_read(struct loaded_run *run)
{
    const struct environment *env = &run->runner->env;
    const struct error *err = &run->job.error;

    if (err->code && !run->creation &&
        (err->kind == ERR_NOT_FOUND || strcmp(err->code, "journal_damaged") == 0)) {
        run->state = LOAD_WORKING;
        run->runner->jobs++;
        env->store->write_urgent(env->arg, damaged_run_store, on_marking_done, run);
        return true;
    }
    if (err->code)
        return give_up(run);
    if (run->job.ordered) {
        struct input *order = first_order(run);
        run->record = order->record;
        order->record = NULL;
        run->job.credentials = credentials_hold(order->credentials);
    }
    if (run->requeue && !run->has_slot)
        queue_add(run->runner->queue, run->queue, run->id, queue_place_of(run->record));
    run->state = LOAD_DONE;
    custody_open(run);
    driver_open(run);
    keeping_inherit(run);
    return true;
}

bool loading_advance(struct loaded_run *run)
{
    const struct creation *creation = run->creation;
    const struct runner_store *store = run->runner->env.store;

    if (run->state == LOAD_NEW && creation && !creation->source && !creation->key)
        return on_found(run);
    /* A request with a key has its whole body digested. */
    if (run->state == LOAD_NEW)
        start_job(run, creation && creation->key ? store->read : store->lookup, find_run);
    if (run->state == LOAD_FOUND)
        return on_found(run);
    if (run->state == LOAD_MARKED)
        return on_marked(run);
    return run->state != LOAD_READ || on_read(run);
}

void loading_retry(struct runner *runner, enum load_state state)
{
    struct loaded_run *run;

    TAILQ_FOREACH (run, &runner->runs, link) {
        if (run->state == state) {
            run->state = LOAD_NEW;
            scheduler_wake(run);
        }
    }
}

int runner_lock_family(struct runner *runner, const char *family, struct error *err)
{
    if (map_get(&runner->families, family) || map_get(&runner->locked_families, family))
        return error_set(err, ERR_CONFLICT, "family_busy",
                         "a run of this family has not ended, or is in use; cancel it, or wait");
    map_put(&runner->locked_families, family, runner);
    keeping_evict(runner, family);
    return 0;
}

void runner_unlock_family(struct runner *runner, const char *family)
{
    map_remove(&runner->locked_families, family);
    loading_retry(runner, LOAD_LOCKED);
}

bool runner_is_making(const struct runner *runner, const char *horizon)
{
    const struct loaded_run *run;

    TAILQ_FOREACH (run, &runner->runs, link)
        if (run->unborn && strcmp(run->id, horizon) < 0)
            return true;
    return false;
}

int64_t runner_storing_since(const struct runner *runner)
{
    const struct loaded_run *run;
    int64_t since = INT64_MAX;

    TAILQ_FOREACH (run, &runner->runs, link)
        if (run->storing_since && run->storing_since < since)
            since = run->storing_since;
    return since;
}
