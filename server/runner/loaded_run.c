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

static void errand_free(struct errand *errand)
{
    free(errand->claim.key);
    free(errand->author);
    free(errand->traceparent);
    buf_free(&errand->body);
    free(errand);
}

static void errand_fail(struct errand *errand, const struct error *err)
{
    if (errand->done)
        errand->done(errand->arg, NULL, err);
    errand_free(errand);
}

static struct resident *resident_new(struct scheduler *scheduler, const char *id,
                                     const char *family_id, struct lane *lane)
{
    struct resident *resident = xalloc(sizeof(*resident));
    struct family *family = map_get(&scheduler->families, family_id);

    if (!family) {
        family = xalloc(sizeof(*family));
        snprintf(family->id, sizeof(family->id), "%s", family_id);
        map_put(&scheduler->families, family_id, family);
    }
    family->members++;
    resident->scheduler = scheduler;
    resident->family = family;
    resident->lane = lane;
    snprintf(resident->id, sizeof(resident->id), "%s", id);
    STAILQ_INIT(&resident->errands);
    map_put(&scheduler->residents_by_id, id, resident);
    TAILQ_INSERT_TAIL(&scheduler->residents, resident, link);
    scheduler->resident_count++;
    return resident;
}

void resident_free(void *owner)
{
    struct resident *resident = owner;
    struct scheduler *scheduler = resident->scheduler;
    struct family *family = resident->family;

    resident_set_slot(resident, false);
    resident_set_arriving(resident, false);
    map_remove(&scheduler->residents_by_id, resident->id);
    TAILQ_REMOVE(&scheduler->residents, resident, link);
    scheduler->resident_count--;
    driver_free(resident->driver);
    if (--family->members == 0) {
        map_remove(&scheduler->families, family->id);
        ledger_free(&family->ledger);
        free(family);
    }
    free(resident);
    if (scheduler->stopping)
        scheduler_dispatch_soon(scheduler);
}

static void run_errands(struct resident *resident)
{
    struct errand *errand;
    struct error err;

    while ((errand = STAILQ_FIRST(&resident->errands))) {
        STAILQ_REMOVE_HEAD(&resident->errands, link);
        if (errand->apply && errand->apply(driver_machine(resident->driver), errand, &err) < 0) {
            errand_fail(errand, &err);
            continue;
        }
        if (errand->done)
            driver_acknowledge(resident->driver, errand->done, errand->arg);
        errand_free(errand);
    }
    driver_pump(resident->driver);
}

static int make_record(struct db *db, struct resident *resident, struct error *err)
{
    const struct errand *errand = resident->origin;
    struct record *source = *errand->source ? journal_load(db, errand->source, err) : NULL;

    if (*errand->source && !source)
        return -1;
    resident->record = errand->make(
        &(struct origin){resident->id, clock_unix_ms(), errand->author, json_of(&errand->body),
                         resident->lane->catalog, source, db, .traceparent = errand->traceparent},
        err);
    if (resident->record && json_present(resident->record->replay))
        resident->tape = source;
    else
        record_free(source);
    return resident->record ? 0 : -1;
}

static int read_record(struct db *db, struct resident *resident, struct error *err)
{
    char source[ID_SIZE];
    const struct record *record = resident->record = journal_load(db, resident->id, err);

    if (!record)
        return -1;
    if (!json_present(record->replay) || record_ended(record))
        return 0;
    resident->tape =
        journal_load(db, json_copy(json_get(record->replay, "of"), source, sizeof(source)), err);
    return resident->tape ? 0 : -1;
}

static int read_resident(struct db *db, void *arg, struct error *err)
{
    struct resident *resident = arg;

    if ((resident->origin ? make_record(db, resident, err) : read_record(db, resident, err)) < 0)
        return -1;
    return resident->read_ledger
               ? journal_read_ledger(db, resident->family->id, ledger_add, &resident->ledger, err)
               : 0;
}

static void give_up(struct resident *resident, const struct error *err)
{
    struct errand *errand;

    if (!resident->origin) {
        log_error(resident->id, "cannot read the run: %s", err->message);
        if (strcmp(err->code, "journal_damaged") == 0)
            damaged_run_fail(resident->scheduler->host.parts->store, resident->id, err);
        scheduler_retry_later(resident->scheduler, resident->lane, resident->id, err);
    }
    while ((errand = STAILQ_FIRST(&resident->errands))) {
        STAILQ_REMOVE_HEAD(&resident->errands, link);
        errand_fail(errand, err);
    }
    record_free(resident->record);
    record_free(resident->tape);
    ledger_free(&resident->ledger);
    resident_free(resident);
}

static void on_read(void *arg, const struct error *err)
{
    struct resident *resident = arg;
    struct family *family = resident->family;

    if (err) {
        give_up(resident, err);
        return;
    }
    if (family->loaded)
        ledger_free(&resident->ledger);
    else
        family->ledger = resident->ledger;
    family->loaded = true;
    resident->driver = driver_new(&resident->scheduler->host, resident, resident->lane->catalog,
                                  resident->record, resident->tape, &family->ledger,
                                  resident->origin ? &resident->origin->claim : NULL);
    run_errands(resident);
}

static void start_reading(struct resident *resident)
{
    resident->read_ledger = !resident->family->loaded;
    store_read(resident->scheduler->host.parts->store, read_resident, on_read, resident);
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

struct resident *resident_find_or_read(struct scheduler *scheduler, const char *id,
                                       struct error *err)
{
    struct resident *resident = map_get(&scheduler->residents_by_id, id);
    struct run_brief run;

    if (resident)
        return resident;
    if (find_run(scheduler, id, &run, err) < 0)
        return NULL;
    resident = resident_new(scheduler, id, run.family, queue_lane(scheduler->queue, run.project));
    start_reading(resident);
    return resident;
}

/* Answers and frees an errand that repeats an earlier one. Returns whether it did; or -1. */
static int answer_repeat(struct db *db, struct errand *errand, struct error *err)
{
    const struct claim *claim = &errand->claim;
    char run[ID_SIZE];
    int found =
        claim->key ? runs_find_key(db, claim->project, claim->key, claim->request, run, err) : 0;

    if (found > 0) {
        errand->done(errand->arg, run, NULL);
        errand_free(errand);
    }
    return found;
}

static int submit_new(struct scheduler *scheduler, const char *source, struct errand *errand,
                      struct error *err)
{
    struct run_brief parent = {0};
    char id[ID_SIZE];

    if (source && find_run(scheduler, source, &parent, err) < 0)
        return -1;
    if (!source && !errand->project)
        return error_set(err, ERR_INTERNAL, "internal_error",
                         "a new run needs its caller's project");
    struct lane *lane = queue_lane(scheduler->queue, source ? parent.project : errand->project);
    errand->claim.project = lane->project;
    int repeated = answer_repeat(store_loop_db(scheduler->host.parts->store), errand, err);
    if (repeated)
        return repeated < 0 ? -1 : 0;
    /* A sub-agent, whose id is given, is part of work that has been accepted. */
    if (!*errand->id && lane_admit(lane, err) < 0)
        return -1;
    memcpy(errand->source, parent.id, ID_SIZE);
    memcpy(id, errand->id, ID_SIZE);
    if (!*id)
        id_new("run", id);
    struct resident *resident = resident_new(scheduler, id, source ? parent.family : id, lane);
    resident_set_arriving(resident, true);
    resident->origin = errand;
    STAILQ_INSERT_TAIL(&resident->errands, errand, link);
    if (source || json_present(json_get(json_of(&errand->body), "inputs")))
        start_reading(resident);
    else
        on_read(resident,
                make_record(store_loop_db(scheduler->host.parts->store), resident, err) < 0 ? err
                                                                                            : NULL);
    return 0;
}

/* A sub-agent's id comes from a journal, which may have been imported. */
static int check_same_project(const struct resident *resident, const char *parent,
                              struct error *err)
{
    struct db *db = store_loop_db(resident->scheduler->host.parts->store);

    return runs_check_project(db, resident->lane->project, parent, err);
}

static int submit(struct scheduler *scheduler, const char *run, struct errand *errand,
                  struct error *err)
{
    if (scheduler->stopping || (scheduler->draining && errand->make && !*errand->id))
        return error_set(err, ERR_UNAVAILABLE, "shutting_down", "the server is shutting down");
    if (errand->make && !*errand->id)
        return submit_new(scheduler, run, errand, err);
    struct resident *resident =
        resident_find_or_read(scheduler, errand->make ? errand->id : run, err);
    if (!resident && errand->make && err->kind == ERR_NOT_FOUND)
        return submit_new(scheduler, run, errand, err);
    if (!resident || (errand->make && check_same_project(resident, run, err) < 0))
        return -1;
    STAILQ_INSERT_TAIL(&resident->errands, errand, link);
    if (resident->driver)
        run_errands(resident);
    return 0;
}

void scheduler_submit(struct scheduler *scheduler, const char *run, struct errand *errand)
{
    struct error err;

    if (submit(scheduler, run, errand, &err) < 0)
        errand_fail(errand, &err);
}
