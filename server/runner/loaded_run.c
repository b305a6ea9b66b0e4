#include "server/runner/loaded_run.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/mem.h"
#include "server/runner/damaged.h"
#include "storage/store.h"
#include "storage/tables/journal.h"
#include "storage/tables/runs.h"

#include <stdio.h>
#include <string.h>

static void run_command_free(struct run_command *run_command)
{
    free(run_command->claim.key);
    free(run_command->author);
    free(run_command->traceparent);
    buf_free(&run_command->body);
    free(run_command);
}

static void run_command_fail(struct run_command *run_command, const struct error *err)
{
    if (run_command->done)
        run_command->done(run_command->arg, NULL, err);
    run_command_free(run_command);
}

static struct loaded_run *loaded_run_new(struct scheduler *scheduler, const char *id,
                                         const char *family_id, struct lane *lane)
{
    struct loaded_run *loaded_run = xalloc(sizeof(*loaded_run));
    struct family *family = map_get(&scheduler->families, family_id);

    if (!family) {
        family = xalloc(sizeof(*family));
        snprintf(family->id, sizeof(family->id), "%s", family_id);
        map_put(&scheduler->families, family_id, family);
    }
    family->members++;
    loaded_run->scheduler = scheduler;
    loaded_run->family = family;
    loaded_run->lane = lane;
    snprintf(loaded_run->id, sizeof(loaded_run->id), "%s", id);
    STAILQ_INIT(&loaded_run->run_commands);
    map_put(&scheduler->loaded_runs_by_id, id, loaded_run);
    TAILQ_INSERT_TAIL(&scheduler->loaded_runs, loaded_run, link);
    scheduler->loaded_run_count++;
    return loaded_run;
}

void loaded_run_free(void *owner)
{
    struct loaded_run *loaded_run = owner;
    struct scheduler *scheduler = loaded_run->scheduler;
    struct family *family = loaded_run->family;

    loaded_run_set_slot(loaded_run, false);
    loaded_run_set_arriving(loaded_run, false);
    map_remove(&scheduler->loaded_runs_by_id, loaded_run->id);
    TAILQ_REMOVE(&scheduler->loaded_runs, loaded_run, link);
    scheduler->loaded_run_count--;
    driver_free(loaded_run->driver);
    if (--family->members == 0) {
        map_remove(&scheduler->families, family->id);
        ledger_free(&family->ledger);
        free(family);
    }
    free(loaded_run);
    if (scheduler->stopping)
        scheduler_dispatch_soon(scheduler);
}

static void run_run_commands(struct loaded_run *loaded_run)
{
    struct run_command *run_command;
    struct error err;

    while ((run_command = STAILQ_FIRST(&loaded_run->run_commands))) {
        STAILQ_REMOVE_HEAD(&loaded_run->run_commands, link);
        if (run_command->apply &&
            run_command->apply(driver_machine(loaded_run->driver), run_command, &err) < 0) {
            run_command_fail(run_command, &err);
            continue;
        }
        if (run_command->done)
            driver_acknowledge(loaded_run->driver, run_command->done, run_command->arg);
        run_command_free(run_command);
    }
    driver_pump(loaded_run->driver);
}

static int make_record(struct db *db, struct loaded_run *loaded_run, struct error *err)
{
    const struct run_command *run_command = loaded_run->origin;
    struct record *source =
        *run_command->source ? journal_load(db, run_command->source, err) : NULL;

    if (*run_command->source && !source)
        return -1;
    loaded_run->record =
        run_command->make(&(struct origin){loaded_run->id, clock_unix_ms(), run_command->author,
                                           json_of(&run_command->body), loaded_run->lane->catalog,
                                           source, db, .traceparent = run_command->traceparent},
                          err);
    if (loaded_run->record && json_present(loaded_run->record->replay))
        loaded_run->tape = source;
    else
        record_free(source);
    return loaded_run->record ? 0 : -1;
}

static int read_record(struct db *db, struct loaded_run *loaded_run, struct error *err)
{
    char source[ID_SIZE];
    const struct record *record = loaded_run->record = journal_load(db, loaded_run->id, err);

    if (!record)
        return -1;
    if (!json_present(record->replay) || record_ended(record))
        return 0;
    loaded_run->tape =
        journal_load(db, json_copy(json_get(record->replay, "of"), source, sizeof(source)), err);
    return loaded_run->tape ? 0 : -1;
}

static int read_loaded_run(struct db *db, void *arg, struct error *err)
{
    struct loaded_run *loaded_run = arg;

    if ((loaded_run->origin ? make_record(db, loaded_run, err) : read_record(db, loaded_run, err)) <
        0)
        return -1;
    return loaded_run->read_ledger ? journal_read_ledger(db, loaded_run->family->id, ledger_add,
                                                         &loaded_run->ledger, err)
                                   : 0;
}

static void give_up(struct loaded_run *loaded_run, const struct error *err)
{
    struct run_command *run_command;

    if (!loaded_run->origin) {
        log_error(loaded_run->id, "cannot read the run: %s", err->message);
        if (strcmp(err->code, "journal_damaged") == 0)
            damaged_run_fail(loaded_run->scheduler->host.parts->store, loaded_run->id, err);
        scheduler_retry_later(loaded_run->scheduler, loaded_run->lane, loaded_run->id, err);
    }
    while ((run_command = STAILQ_FIRST(&loaded_run->run_commands))) {
        STAILQ_REMOVE_HEAD(&loaded_run->run_commands, link);
        run_command_fail(run_command, err);
    }
    record_free(loaded_run->record);
    record_free(loaded_run->tape);
    ledger_free(&loaded_run->ledger);
    loaded_run_free(loaded_run);
}

static void on_read(void *arg, const struct error *err)
{
    struct loaded_run *loaded_run = arg;
    struct family *family = loaded_run->family;

    if (err) {
        give_up(loaded_run, err);
        return;
    }
    if (family->loaded)
        ledger_free(&loaded_run->ledger);
    else
        family->ledger = loaded_run->ledger;
    family->loaded = true;
    loaded_run->driver = driver_new(
        &loaded_run->scheduler->host, loaded_run, loaded_run->lane->catalog, loaded_run->record,
        loaded_run->tape, &family->ledger, loaded_run->origin ? &loaded_run->origin->claim : NULL);
    run_run_commands(loaded_run);
}

static void start_reading(struct loaded_run *loaded_run)
{
    loaded_run->read_ledger = !loaded_run->family->loaded;
    store_read(loaded_run->scheduler->host.parts->store, loaded_run->lane->project, read_loaded_run,
               on_read, loaded_run);
}

static int find_run(struct scheduler *scheduler, const char *id, struct run_brief *run,
                    struct error *err)
{
    if (runs_brief(store_loop_db(scheduler->host.parts->store), id, run, err) < 0)
        return -1;
    if (map_get(&scheduler->locked_families, run->family))
        return error_set(err, ERR_CONFLICT, "family_busy", "the run's family is being deleted");
    return 0;
}

struct loaded_run *loaded_run_find_or_read(struct scheduler *scheduler, const char *id,
                                           struct error *err)
{
    struct loaded_run *loaded_run = map_get(&scheduler->loaded_runs_by_id, id);
    struct run_brief run;

    if (loaded_run)
        return loaded_run;
    if (find_run(scheduler, id, &run, err) < 0)
        return NULL;
    loaded_run =
        loaded_run_new(scheduler, id, run.family, queue_lane(scheduler->queue, run.project));
    start_reading(loaded_run);
    return loaded_run;
}

/* Answers and frees a command that repeats an earlier one. Returns whether it did; or -1. */
static int answer_repeat(struct db *db, struct run_command *run_command, struct error *err)
{
    const struct claim *claim = &run_command->claim;
    char run[ID_SIZE];
    int found =
        claim->key ? runs_find_key(db, claim->project, claim->key, claim->request, run, err) : 0;

    if (found > 0) {
        run_command->done(run_command->arg, run, NULL);
        run_command_free(run_command);
    }
    return found;
}

static int submit_new(struct scheduler *scheduler, const char *source,
                      struct run_command *run_command, struct error *err)
{
    struct run_brief parent = {0};
    char id[ID_SIZE];

    if (source && find_run(scheduler, source, &parent, err) < 0)
        return -1;
    if (!source && !run_command->project)
        return error_set(err, ERR_INTERNAL, "internal_error",
                         "a new run needs its caller's project");
    struct lane *lane =
        queue_lane(scheduler->queue, source ? parent.project : run_command->project);
    run_command->claim.project = lane->project;
    int repeated = answer_repeat(store_loop_db(scheduler->host.parts->store), run_command, err);
    if (repeated)
        return repeated < 0 ? -1 : 0;
    /* A sub-agent, whose id is given, is part of work that has been accepted. */
    if (!*run_command->id && lane_admit(lane, err) < 0)
        return -1;
    memcpy(run_command->source, parent.id, ID_SIZE);
    memcpy(id, run_command->id, ID_SIZE);
    if (!*id)
        id_new("run", id);
    struct loaded_run *loaded_run =
        loaded_run_new(scheduler, id, source ? parent.family : id, lane);
    loaded_run_set_arriving(loaded_run, true);
    loaded_run->origin = run_command;
    STAILQ_INSERT_TAIL(&loaded_run->run_commands, run_command, link);
    if (source || json_present(json_get(json_of(&run_command->body), "inputs")))
        start_reading(loaded_run);
    else
        on_read(loaded_run,
                make_record(store_loop_db(scheduler->host.parts->store), loaded_run, err) < 0
                    ? err
                    : NULL);
    return 0;
}

/* A sub-agent's id comes from a journal, which may have been imported. */
static int check_same_project(const struct loaded_run *loaded_run, const char *parent,
                              struct error *err)
{
    struct db *db = store_loop_db(loaded_run->scheduler->host.parts->store);

    return runs_check_project(db, loaded_run->lane->project, parent, err);
}

static int submit(struct scheduler *scheduler, const char *run, struct run_command *run_command,
                  struct error *err)
{
    if (scheduler->stopping || (scheduler->draining && run_command->make && !*run_command->id))
        return error_set(err, ERR_UNAVAILABLE, "shutting_down", "the server is shutting down");
    if (run_command->make && !*run_command->id)
        return submit_new(scheduler, run, run_command, err);
    struct loaded_run *loaded_run =
        loaded_run_find_or_read(scheduler, run_command->make ? run_command->id : run, err);
    if (!loaded_run && run_command->make && err->kind == ERR_NOT_FOUND)
        return submit_new(scheduler, run, run_command, err);
    if (!loaded_run || (run_command->make && check_same_project(loaded_run, run, err) < 0))
        return -1;
    STAILQ_INSERT_TAIL(&loaded_run->run_commands, run_command, link);
    if (loaded_run->driver)
        run_run_commands(loaded_run);
    return 0;
}

void scheduler_submit(struct scheduler *scheduler, const char *run, struct run_command *run_command)
{
    struct error err;

    if (submit(scheduler, run, run_command, &err) < 0)
        run_command_fail(run_command, &err);
}
