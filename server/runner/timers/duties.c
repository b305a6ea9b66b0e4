/* What the runner looks for without being asked. Each duty has an alarm, a job that looks, and a
 * function that acts on what it found. */
#include "server/runner/internal.h"

#include "base/log.h"
#include "base/mem.h"
#include "storage/credentials/rows.h"
#include "storage/index/wake_times.h"
#include "storage/tables/damaged_runs.h"
#include "storage/tables/ledger.h"
#include "storage/tables/runs.h"

#include <string.h>
#include <sys/param.h>

#define AGAIN_MS 500

/* A run or a project, and what the duty needs to know of it. */
struct finding {
    char *name, *detail;
    int64_t time;
    struct queue_place place;
};

struct duty {
    const struct duty_kind *kind;
    struct runner *runner;
    struct alarm *alarm;
    /* The job's own while it runs. */
    struct finding *findings;
    size_t count;
    int64_t figure;
};

struct duty_kind {
    const char *subject;
    store_job *look;
    void (*act)(struct duty *duty);
    /* Any commit may give it work, and it looks again for as long as it finds some. */
    bool follows_commits;
    /* May be NULL. Returns whether there is anything to look for. */
    bool (*prepare)(struct duty *duty);
};

static void note(struct duty *duty, const char *name, const char *detail, int64_t time)
{
    *array_push(duty->findings, duty->count) =
        (struct finding){xstrdup(name), xstrdup(detail), time};
}

static void note_project(void *duty, const char *project)
{
    note(duty, project, "", 0);
}

static void note_run(void *duty, const char *run, const char *detail)
{
    note(duty, run, detail, 0);
}

static void note_awaiting(void *duty, const char *model, const char *run, int64_t retry_at)
{
    note(duty, run, model, retry_at);
}

static int find_projects(struct db *db, void *duty, struct error *err)
{
    return wake_times_projects(db, note_project, duty, err);
}

static void start_waking(struct duty *duty)
{
    for (size_t i = 0; i < duty->count; i++)
        waking_add_project(duty->runner, duty->findings[i].name);
}

/* One whose last reading failed is still being read. */
static bool choose_unread(struct duty *duty)
{
    bool any = false;

    for (struct project_queue *line = queue_projects(duty->runner->queue); line;
         line = line->next) {
        line->is_being_read |= line->is_unread;
        line->is_unread = false;
        any |= line->is_being_read;
    }
    return any;
}

static void note_unfinished(void *arg, const char *run, const char *project,
                            struct queue_place place)
{
    struct duty *duty = arg;

    note(duty, run, project, 0);
    duty->findings[duty->count - 1].place = place;
}

/* The runs that wait for a model come first, and `figure` counts them. */
static int find_unfinished(struct db *db, void *arg, struct error *err)
{
    struct duty *duty = arg;
    const struct environment *env = &duty->runner->env;

    if (runs_awaiting_models(db, 1, note_awaiting, duty, err) < 0)
        return -1;
    duty->figure = (int64_t)duty->count;
    return queue_index_find_all(db, env->clock->unix_ms(env->arg), note_unfinished, duty, err);
}

/* As runner_new() does for a store that is not shared. */
static void queue_unfinished(struct duty *duty)
{
    struct runner *runner = duty->runner;

    for (size_t i = 0; i < duty->count; i++) {
        const struct finding *run = &duty->findings[i];
        if (i < (size_t)duty->figure) {
            outages_admit(&runner->outages, run->detail, INT64_MAX, 0);
            continue;
        }
        struct project_queue *line = queue_of_project(runner->queue, run->detail);
        if (line->is_being_read)
            queue_add(runner->queue, line, run->name, run->place);
    }
    for (struct project_queue *line = queue_projects(runner->queue); line; line = line->next)
        line->is_being_read = false;
    runner->env.clock->timer_set(runner->loop_timer, 0);
}

static int find_resolved(struct db *db, void *duty, struct error *err)
{
    return ledger_find_resolved(db, note_run, duty, err);
}

static void end_doubts(struct duty *duty)
{
    for (size_t i = 0; i < duty->count; i++) {
        struct input *input = input_new(INPUT_RESOLVED, NULL, (struct json){0});
        buf_puts(&input->text, duty->findings[i].detail);
        runner_submit(duty->runner, duty->findings[i].name, NULL, input);
    }
}

static int find_orphans(struct db *db, void *duty, struct error *err)
{
    return damaged_runs_find_orphans(db, note_run, duty, err);
}

static void cancel_orphans(struct duty *duty)
{
    for (size_t i = 0; i < duty->count; i++) {
        const struct finding *orphan = &duty->findings[i];
        runner_cancel(duty->runner, &(struct run_request){orphan->name, .author = orphan->detail},
                      NULL, NULL);
    }
}

static int find_awaiting(struct db *db, void *duty, struct error *err)
{
    return runs_awaiting_models(db, OUTAGE_BATCH, note_awaiting, duty, err);
}

static void retry_models(struct duty *duty)
{
    struct runner *runner = duty->runner;
    int64_t now = runner->env.clock->monotonic_ms(runner->env.arg);
    int64_t calendar = runner->env.clock->unix_ms(runner->env.arg);

    for (size_t i = 0; i < duty->count; i++) {
        const struct finding *run = &duty->findings[i];
        if (outages_admit(&runner->outages, run->detail, now + (run->time - calendar), now))
            runner_submit(runner, run->name, NULL,
                          input_new(INPUT_RETRY_MODEL, NULL, (struct json){0}));
    }
}

static int find_first_end(struct db *db, void *arg, struct error *err)
{
    struct duty *duty = arg;

    return credentials_first_end(db, &duty->figure, err);
}

/* Those of a run that has yet to end last at least the whole retention from now. */
static void erase_credentials(struct duty *duty)
{
    struct runner *runner = duty->runner;
    int64_t calendar = runner->env.clock->unix_ms(runner->env.arg);
    int64_t left_ms = MIN(duty->figure - calendar, 0) + runner->parts.credentials.retention_ms;

    if (left_ms <= 0 && duty->figure <= calendar)
        custody_erase_expired(runner);
    alarm_set(duty->alarm, MAX(left_ms, AGAIN_MS));
}

/* This is also how an idle server learns that a full disk has room again. */
static int measure_disk(struct db *db, void *arg, struct error *err)
{
    struct duty *duty = arg;
    const struct environment *env = &duty->runner->env;

    duty->figure = env->store->room(env->arg);
    return 0;
}

/* The machine's resources come back without a word. */
static void retry_for_resources(struct duty *duty)
{
    disk_wait_on_room(duty->runner, duty->figure);
    scheduler_on_tick(duty->runner);
    alarm_set(duty->alarm, TICK_MS);
}

static const struct duty_kind kinds[] = {
    {"runs that have a time to wake", find_projects, start_waking},
    {"runs of projects that were taken", find_unfinished, queue_unfinished,
     .prepare = choose_unread},
    {"doubts that another run has ended", find_resolved, end_doubts, .follows_commits = true},
    {"sub-agents of damaged runs", find_orphans, cancel_orphans, .follows_commits = true},
    {"runs that wait for a model", find_awaiting, retry_models, .follows_commits = true},
    {"credentials to erase", find_first_end, erase_credentials},
    {"room on the disk", measure_disk, retry_for_resources},
};

/* Nothing can be done for a run that is too new, however often it is found. */
static void act(struct duty *duty)
{
    size_t kept = 0;

    for (size_t i = 0; i < duty->count; i++) {
        struct finding *finding = &duty->findings[i];
        if (!map_get(&duty->runner->too_new, finding->name)) {
            duty->findings[kept++] = *finding;
            continue;
        }
        free(finding->name);
        free(finding->detail);
    }
    duty->count = kept;
    duty->kind->act(duty);
}

static void on_looked(void *arg, const struct error *err)
{
    struct duty *duty = arg;

    duty->runner->jobs--;
    alarm_done(duty->alarm);
    if (err)
        log_failure(err, NULL, "cannot look for %s: %s", duty->kind->subject, err->message);
    else
        act(duty);
    if (err || (duty->kind->follows_commits && duty->count))
        alarm_set(duty->alarm, AGAIN_MS);
    for (size_t i = 0; i < duty->count; i++) {
        free(duty->findings[i].name);
        free(duty->findings[i].detail);
    }
    free(duty->findings);
    duty->findings = NULL;
    duty->count = 0;
}

static void on_alarm(void *arg)
{
    struct duty *duty = arg;
    struct runner *runner = duty->runner;
    const struct runner_store *store = runner->env.store;

    if (duty->kind->prepare && !duty->kind->prepare(duty)) {
        alarm_done(duty->alarm);
        return;
    }
    runner->jobs++;
    (duty->kind->prepare ? store->read : store->lookup)(runner->env.arg, NULL, duty->kind->look,
                                                        on_looked, duty);
}

void duties_start(struct runner *runner)
{
    runner->duties = xalloc(countof(kinds) * sizeof(*runner->duties));
    for (size_t i = 0; i < countof(kinds); i++) {
        struct duty *duty = &runner->duties[i];
        *duty = (struct duty){&kinds[i], runner, alarm_new(runner->alarms, on_alarm, duty)};
    }
}

void runner_review_waits(struct runner *runner)
{
    for (size_t i = 0; i < countof(kinds); i++)
        if (kinds[i].follows_commits)
            alarm_set(runner->duties[i].alarm, AGAIN_MS);
}
