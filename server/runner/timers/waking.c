/*
 * Wakes the runs whose `wake_at` has come, soonest first. Each project has an alarm and a pace of
 * its own, so none waits for another's backlog, and what is not yet woken stays on disk. So has
 * each of its bands: the runs of low, of default and of high priority.
 *
 * A cursor moves through the project's part of the index. It passes over a run that fails to wake,
 * and starts again, after a pause, once it has passed all that are due.
 */
#include "server/runner/internal.h"

#include "base/log.h"
#include "base/mem.h"
#include "storage/index/wake_times.h"

#include <stdio.h>
#include <string.h>
#include <sys/param.h>

#define BANDS 3
/* Of a band's runs, how many may be: being read and committed; */
#define MAX_WAKING 32
/* woken, and in line for a slot; */
#define MAX_QUEUED 4096
/* and held in memory by a commit that fails. */
#define MAX_STALLED 256
#define HELD_BACK_MS 500
#define FIRST_PAUSE_MS 500
#define LONGEST_PAUSE_MS ((int64_t)30000)

struct waker {
    struct runner *runner;
    struct project_queue *queue;
    int band; /* The sign of its runs' priority. */
    struct alarm *alarm;
    struct map woken; /* Those that count as `waking` or `queued`, by id. */
    int waking, queued;
    bool is_behind; /* Runs may be due that it had no room for. */

    struct wake_place cursor;
    int64_t back_to; /* A time before which the cursor is to be put, or INT64_MAX. */
    bool has_failed; /* Since the cursor last started again. */
    int64_t retry_at, pause_ms;

    /* The job's own while it runs. */
    struct wake_time found[MAX_WAKING + 1];
    int room, found_count;
};

struct woken_run {
    struct waker *waker;
    char id[ID_SIZE];
    bool is_waking, has_committed, is_queued;
};

static int64_t now(const struct waker *waker)
{
    return waker->runner->env.clock->monotonic_ms(waker->runner->env.arg);
}

static void note_failure(struct waker *waker)
{
    if (waker->has_failed)
        return;
    bool is_recurring = now(waker) - waker->retry_at < LONGEST_PAUSE_MS;
    waker->pause_ms = is_recurring ? MIN(2 * waker->pause_ms, LONGEST_PAUSE_MS) : 0;
    waker->pause_ms = MAX(waker->pause_ms, FIRST_PAUSE_MS);
    waker->has_failed = true;
    waker->retry_at = now(waker) + waker->pause_ms;
    alarm_set(waker->alarm, waker->pause_ms);
}

static void set_queued(struct woken_run *run, bool is_queued)
{
    run->waker->queued += is_queued - run->is_queued;
    run->is_queued = is_queued;
}

static void release_if_done(struct woken_run *run)
{
    struct waker *waker = run->waker;

    if (run->is_waking)
        return;
    if (waker->is_behind)
        alarm_set(waker->alarm, 0);
    if (run->is_queued)
        return;
    map_remove(&waker->woken, run->id);
    free(run);
}

static void on_woken(void *arg, const char *id, const struct error *err)
{
    struct woken_run *run = arg;

    run->is_waking = false;
    run->waker->waking--;
    if (err ? !error_is_too_new(err) : !run->has_committed)
        note_failure(run->waker);
    release_if_done(run);
}

static void wake(struct waker *waker, const char *id)
{
    const struct loaded_run *loaded = map_get(&waker->runner->runs_by_id, id);

    if (map_get(&waker->woken, id) || (loaded && loaded->stalled)) {
        note_failure(waker);
        return;
    }
    struct woken_run *run = xnew(struct woken_run, waker, .is_waking = true);
    struct input *input = input_new(INPUT_TIME, NULL, (struct json){0});
    snprintf(run->id, sizeof(run->id), "%s", id);
    map_put(&waker->woken, id, run);
    waker->waking++;
    input->done = on_woken;
    input->arg = run;
    runner_submit(waker->runner, id, waker->queue->project, input);
}

static void retry_failures(struct waker *waker)
{
    if (!waker->has_failed)
        return;
    alarm_set(waker->alarm, waker->retry_at - now(waker));
    if (now(waker) < waker->retry_at)
        return;
    waker->has_failed = false;
    waker->back_to = INT64_MIN;
}

static void on_found(void *arg, const struct error *err)
{
    struct waker *waker = arg;
    const struct environment *env = &waker->runner->env;
    int64_t calendar = env->clock->unix_ms(env->arg);

    waker->runner->jobs--;
    alarm_done(waker->alarm);
    if (err) {
        log_failure(err, NULL, "cannot look for runs that are due: %s", err->message);
        alarm_set(waker->alarm, FIRST_PAUSE_MS);
        return;
    }
    waker->is_behind = false;
    if (waker->queue->is_elsewhere)
        return;
    for (int i = 0; i < waker->found_count; i++) {
        const struct wake_time *next = &waker->found[i];
        if (next->place.at > calendar) {
            alarm_set_at(waker->alarm, next->place.at);
            break;
        }
        if (i == waker->room) {
            waker->is_behind = true;
            alarm_set(waker->alarm, 0);
            return;
        }
        waker->cursor = next->place;
        wake(waker, next->run);
    }
    retry_failures(waker);
}

static int find(struct db *db, void *arg, struct error *err)
{
    struct waker *waker = arg;

    waker->found_count = wake_times_after(db, waker->queue->project, waker->band, waker->cursor,
                                          waker->found, waker->room + 1, err);
    return waker->found_count < 0 ? -1 : 0;
}

static int count_stalled(const struct waker *waker)
{
    const struct loaded_run *run;
    int count = 0;

    TAILQ_FOREACH (run, &waker->runner->runs, link)
        count += run->stalled && run->queue == waker->queue;
    return count;
}

/* Woken runs leave room in the project's queue for new ones. */
static int room_to_wake(const struct waker *waker)
{
    const struct project_queue *queue = waker->queue;
    int64_t share = queue->catalog->limits.max_queued_runs / (waker->band ? 8 : 2);
    int most = (int)MIN(MAX(share, 1), MAX_QUEUED);
    bool lacks_slots = queue_ready(waker->runner->queue) || !project_has_room(queue);

    return MIN(MAX_WAKING, most - (lacks_slots ? waker->queued : 0)) - waker->waking;
}

static void on_alarm(void *arg)
{
    struct waker *waker = arg;
    struct runner *runner = waker->runner;

    if (waker->queue->is_elsewhere) {
        alarm_done(waker->alarm);
        return;
    }
    waker->room = room_to_wake(waker);
    if (runner->stopping || waker->room <= 0 || count_stalled(waker) >= MAX_STALLED) {
        waker->is_behind = true;
        alarm_set(waker->alarm, HELD_BACK_MS);
        alarm_done(waker->alarm);
        return;
    }
    if (waker->back_to <= waker->cursor.at)
        waker->cursor = (struct wake_place){waker->back_to};
    waker->back_to = INT64_MAX;
    runner->jobs++;
    runner->env.store->lookup(runner->env.arg, waker->queue->project, find, on_found, waker);
}

void waking_add_project(struct runner *runner, const char *project)
{
    if (map_get(&runner->wakers, project))
        return;
    struct waker *wakers = xalloc(BANDS * sizeof(*wakers));
    for (int i = 0; i < BANDS; i++)
        wakers[i] = (struct waker){runner,
                                   queue_of_project(runner->queue, project),
                                   i - 1,
                                   alarm_new(runner->alarms, on_alarm, &wakers[i]),
                                   .cursor = {INT64_MIN},
                                   .back_to = INT64_MAX};
    map_put(&runner->wakers, project, wakers);
}

void waking_rewind(struct runner *runner, const char *project)
{
    waking_add_project(runner, project);
    struct waker *wakers = map_get(&runner->wakers, project);
    for (int i = 0; i < BANDS; i++)
        wakers[i].back_to = INT64_MIN;
}

bool waking_forget(struct runner *runner, const char *project)
{
    struct waker *wakers = map_get(&runner->wakers, project);

    for (int i = 0; wakers && i < BANDS; i++) {
        if (wakers[i].waking)
            return false;
        map_free_with_values(&wakers[i].woken);
        wakers[i].queued = 0;
    }
    return true;
}

static void expect(struct loaded_run *run, int64_t wake_at)
{
    int priority = run->record->priority;

    waking_add_project(run->runner, run->queue->project);
    struct waker *wakers = map_get(&run->runner->wakers, run->queue->project);
    struct waker *waker = &wakers[1 + (priority > 0) - (priority < 0)];
    waker->back_to = MIN(waker->back_to, wake_at);
    alarm_set_at(waker->alarm, wake_at);
}

void waking_on_committed(struct loaded_run *run, enum run_status status, int64_t wake_at)
{
    const struct waker *wakers = map_get(&run->runner->wakers, run->queue->project);
    struct woken_run *woken = NULL;

    if (wake_at)
        expect(run, wake_at);
    /* A damaged run has no record to say which band it is in. */
    for (int i = 0; wakers && i < BANDS && !woken; i++)
        woken = map_get(&wakers[i].woken, run->id);
    if (!woken)
        return;
    woken->has_committed = true;
    /* One that waits for its concurrency key is in nobody's way. */
    bool is_blocked = concurrency_lacks_key(run) && !queue_has(run->runner->queue, run->id);
    set_queued(woken, status == RUN_QUEUED && !wake_at && !is_blocked);
    release_if_done(woken);
}

static void free_wakers(void *arg, const char *project, void *wakers)
{
    for (int i = 0; i < BANDS; i++)
        map_free_with_values(&((struct waker *)wakers)[i].woken);
}

void waking_free(struct runner *runner)
{
    map_each(&runner->wakers, free_wakers, NULL);
    map_free_with_values(&runner->wakers);
}
