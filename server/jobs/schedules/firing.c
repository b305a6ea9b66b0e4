/*
 * A firing is planned from a snapshot, and stored only if its schedule is still as it was then:
 * with its run's first events if it has a run, and otherwise by itself.
 */
#include "server/jobs/schedules/internal.h"

#include "base/log.h"
#include "base/mem.h"
#include "server/cluster/outage.h"
#include "server/request/projects.h"
#include "server/runner/timers/alarms.h"
#include "storage/credentials/key.h"
#include "storage/credentials/rows.h"
#include "storage/store.h"

#include <stdio.h>
#include <string.h>
#include <sys/param.h>

#define AFTER_ERROR_MS 2000
#define POSTPONED_MS 10000

struct firing {
    struct schedules *schedules;
    struct pass *pass; /* NULL for a run that was asked for. */
    struct db *db;
    char project[NAME_SIZE], author[NAME_SIZE];
    char *name;
    int64_t revision, handled_at;
    struct due_times due;
    struct buf body;    /* Of its run, if it is to make one. */
    struct error fault; /* Why it makes none, if there is a `code`. */
    bool is_postponed;  /* The fault may pass, so its times stay due. */
    bool is_skipped;

    char *asker, *idempotency_key; /* These are for a run that was asked for. */
    runner_done *done;
    void *arg;
};

/* One batch of the schedules that are due. */
struct pass {
    struct schedules *schedules;
    struct db *db;
    struct firing **firings;
    size_t count, unfinished;
    int64_t first_due;
    bool has_failed;
};

static void firing_free(struct firing *firing)
{
    buf_free(&firing->body);
    free(firing->name);
    free(firing->asker);
    free(firing->idempotency_key);
    free(firing);
}

static int check_overlap(const struct schedule_row *row, struct error *err)
{
    return *row->unfinished_run && json_is(json_get(row->definition, "overlap"), "skip")
               ? error_set(err, ERR_CONFLICT, "schedule_busy",
                           "the schedule's overlap is \"skip\", and %s has not ended",
                           row->unfinished_run)
               : 0;
}

/* If its credentials are lost, the run waits for them as any would. */
static int write_run(struct firing *firing, const struct schedule_row *row, const struct zone *zone,
                     struct error *err)
{
    const char *key = credential_key_text(firing->schedules->parts.credential_key);
    scoped_free char *name = schedule_credentials_row(row->project, row->name);
    scoped_buf struct buf stored = {0};

    if (credentials_find(firing->db, name, name, 0, &stored, err) < 0)
        return -1;
    scoped_credentials struct credentials *credentials =
        stored.len ? credentials_decrypt(&stored, key, name) : NULL;
    definition_write_run(&firing->body, row->name, row->definition, zone, firing->due.to_run,
                         credentials);
    return 0;
}

static int plan(void *arg, const struct schedule_row *row, struct error *err)
{
    struct firing *firing = arg;
    scoped_timetable struct timetable timetable = {0};
    int64_t now = clock_unix_ms();

    snprintf(firing->author, sizeof(firing->author), "%s", row->author);
    firing->revision = row->revision;
    firing->handled_at = row->handled_at;
    firing->is_postponed = timetable_of(row, &timetable, &firing->fault) < 0;
    if (firing->is_postponed)
        return 0;
    firing->due = firing->pass ? timetable_due(&timetable, json_get(row->definition, "missed"),
                                               row->handled_at, now)
                               : (struct due_times){.to_run = now};
    if (!firing->due.to_run || schedule_check_key(row, &firing->fault) < 0)
        return 0;
    /* A request that is sent again must get its run, so for one this is left to the commit. */
    firing->is_skipped = firing->pass && check_overlap(row, IGNORE_ERROR) < 0;
    return firing->is_skipped ? 0 : write_run(firing, row, timetable.zone, err);
}

static int check_unchanged(void *arg, const struct schedule_row *row, struct error *err)
{
    const struct firing *firing = arg;

    if (row->revision != firing->revision ||
        (firing->pass && row->handled_at != firing->handled_at))
        return error_set(err, ERR_CONFLICT, "schedule_changed",
                         "the schedule was changed meanwhile; send the request again");
    return firing->body.len && (schedule_check_key(row, err) < 0 || check_overlap(row, err) < 0)
               ? -1
               : 0;
}

static bool is_stale(const struct error *err)
{
    return err->kind == ERR_NOT_FOUND || strcmp(err->code, "schedule_changed") == 0;
}

/* `run` is NULL if it has made none. */
static int store_firing(struct db *db, void *arg, const char *run, struct error *err)
{
    struct firing *firing = arg;
    const struct due_times *due = &firing->due;
    const char *project = firing->project, *name = firing->name;
    scoped_buf struct buf error = {0};

    if (schedules_get(db, project, name, check_unchanged, firing, err) < 0)
        return -1;
    if (firing->fault.code)
        schedule_put_error(&error, NULL, &firing->fault);
    if (firing->is_postponed)
        return schedules_advance(db, project, name, firing->handled_at,
                                 clock_unix_ms() + POSTPONED_MS, json_of(&error), err);
    const struct schedule_entry missed = {
        due->first_missed, due->last_missed > due->first_missed ? due->last_missed : 0, "missed"};
    const char *outcome = run ? "started" : firing->is_skipped ? "skipped" : "failed";
    const struct schedule_entry own = {due->to_run,    0, outcome, run, firing->asker,
                                       json_of(&error)};
    if ((missed.at && schedules_note(db, project, name, &missed, err) < 0) ||
        (own.at && schedules_note(db, project, name, &own, err) < 0))
        return -1;
    int64_t handled_at = due->to_run ?: due->last_missed ?: firing->handled_at;
    return firing->pass
               ? schedules_advance(db, project, name, handled_at, due->next, (struct json){0}, err)
               : 0;
}

static void make_run(struct firing *firing, runner_done *done)
{
    runner_create_claimed(firing->schedules->parts.runner,
                          &(struct run_request){.body = json_of(&firing->body),
                                                .author = firing->author,
                                                .idempotency_key = firing->idempotency_key,
                                                .project = firing->project},
                          store_firing, done, firing);
}

static void count_finished(struct pass *pass)
{
    struct alarm *alarm = pass->schedules->alarm;

    if (--pass->unfinished)
        return;
    if (alarm && (pass->has_failed || pass->count))
        alarm_set(alarm, pass->has_failed ? AFTER_ERROR_MS : 0);
    else if (alarm && pass->first_due < INT64_MAX)
        alarm_set_at(alarm, pass->first_due);
    if (alarm)
        alarm_done(alarm);
    for (size_t i = 0; i < pass->count; i++)
        firing_free(pass->firings[i]);
    schedules_release(pass->schedules);
    free(pass->firings);
    free(pass);
}

static void on_stored(void *arg, const struct error *err)
{
    const struct firing *firing = arg;
    scoped_free char *subject = xprintf("the schedule %s of %s", firing->name, firing->project);
    char time[TIME_TEXT_SIZE];

    if (err && !is_stale(err)) {
        log_failure(err, NULL, "%s cannot go on for now: %s", subject, err->message);
        firing->pass->has_failed = true;
    }
    if (!err && firing->fault.code)
        log_error(NULL, "%s cannot make its run%s: %s", subject,
                  firing->is_postponed ? ", and will try again" : "", firing->fault.message);
    if (!err && firing->due.first_missed && !firing->is_postponed)
        log_warn(NULL, "%s missed its times up to %s", subject,
                 clock_format(firing->due.last_missed, time));
    if (!err && firing->is_skipped)
        log_warn(NULL, "%s skipped a time, since its last run has not ended", subject);
    count_finished(firing->pass);
}

static int store_alone(struct db *db, void *firing, struct error *err)
{
    return store_firing(db, firing, NULL, err);
}

static void go_without_run(struct firing *firing)
{
    buf_free(&firing->body);
    store_write(firing->schedules->parts.store, store_alone, on_stored, firing);
}

static void on_run_made(void *arg, const char *run, const struct error *err)
{
    struct firing *firing = arg;

    if (!err || error_is_outage(err)) {
        on_stored(firing, err);
    } else if (strcmp(err->code, "shutting_down") == 0 || strcmp(err->code, "schedule_busy") == 0) {
        count_finished(firing->pass);
    } else {
        firing->fault = *err;
        firing->is_postponed = error_is_ours(err) || err->kind == ERR_RATE ||
                               err->kind == ERR_UNAVAILABLE ||
                               strcmp(err->code, "tool_unavailable") == 0;
        go_without_run(firing);
    }
}

static void on_pass_planned(void *arg, const struct error *err)
{
    struct pass *pass = arg;
    const struct schedules_parts *parts = &pass->schedules->parts;

    if (err)
        log_failure(err, NULL, "cannot look for schedules that are due: %s", err->message);
    pass->has_failed = err != NULL;
    for (size_t i = 0; !err && parts->runner && i < pass->count; i++) {
        struct firing *firing = pass->firings[i];
        /* Its handover has begun since, or is not yet in the database. */
        if (!runner_holds(parts->runner, firing->project)) {
            pass->has_failed = true;
            continue;
        }
        pass->unfinished++;
        if (firing->body.len && !projects_find(parts->projects, firing->project))
            error_set(&firing->fault, ERR_INVALID, "unknown_project",
                      "the project %s is no longer in the configuration", firing->project);
        if (firing->body.len && !firing->fault.code)
            make_run(firing, on_run_made);
        else
            go_without_run(firing);
    }
    count_finished(pass);
}

static int plan_due(void *arg, const struct schedule_row *row, struct error *err)
{
    struct pass *pass = arg;
    struct firing *firing = *array_push(pass->firings, pass->count) =
        xnew(struct firing, pass->schedules, pass, pass->db, .name = xstrdup(row->name));

    snprintf(firing->project, sizeof(firing->project), "%s", row->project);
    return plan(firing, row, err);
}

static int plan_pass(struct db *db, void *arg, struct error *err)
{
    struct pass *pass = arg;

    pass->db = db;
    return schedules_due(db, clock_unix_ms(), plan_due, pass, err) < 0
               ? -1
               : schedules_first_due(db, &pass->first_due, err);
}

static void on_alarm(void *arg)
{
    struct schedules *schedules = arg;

    /* A runner that is paused or draining stays so. */
    if (schedules->parts.is_idle || runner_ready(schedules->parts.runner, IGNORE_ERROR) < 0) {
        alarm_done(schedules->alarm);
        return;
    }
    schedules->holders++;
    store_read(schedules->parts.store, NULL, plan_pass, on_pass_planned,
               xnew(struct pass, schedules, .unfinished = 1));
}

static void answer(void *arg, const char *run, const struct error *err)
{
    struct firing *firing = arg;

    firing->done(firing->arg, run, err);
    schedules_release(firing->schedules);
    firing_free(firing);
}

static int plan_asked(struct db *db, void *arg, struct error *err)
{
    struct firing *firing = arg;

    firing->db = db;
    return schedules_get(db, firing->project, firing->name, plan, firing, err);
}

static void on_asked_planned(void *arg, const struct error *err)
{
    struct firing *firing = arg;

    if (!firing->schedules->parts.runner)
        error_set(&firing->fault, ERR_UNAVAILABLE, "shutting_down", "the server is shutting down");
    if (err || firing->fault.code)
        answer(firing, NULL, err ? err : &firing->fault);
    else
        make_run(firing, answer);
}

void schedules_run_now(struct schedules *schedules, const char *name,
                       const struct run_request *request, runner_done *done, void *arg)
{
    struct firing *firing = xnew(struct firing, schedules, .name = xstrdup(name),
                                 .asker = xstrdup(request->author), .done = done, .arg = arg);

    snprintf(firing->project, sizeof(firing->project), "%s", request->project);
    /* No caller's key has a line break. */
    if (request->idempotency_key)
        firing->idempotency_key = xprintf("schedule\n%s\n%s", name, request->idempotency_key);
    schedules->holders++;
    store_read(schedules->parts.store, firing->project, plan_asked, on_asked_planned, firing);
}

struct schedules *schedules_new(const struct schedules_parts *parts)
{
    struct schedules *schedules = xnew(struct schedules, *parts, .holders = 1);

    schedules->alarm = alarm_new(runner_alarms(parts->runner), on_alarm, schedules);
    return schedules;
}

void schedules_release(struct schedules *schedules)
{
    if (--schedules->holders == 0)
        free(schedules);
}

void schedules_free(struct schedules *schedules)
{
    if (!schedules)
        return;
    alarm_free(schedules->alarm);
    schedules->alarm = NULL;
    schedules->parts.runner = NULL;
    schedules_release(schedules);
}
