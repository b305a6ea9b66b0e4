/* Ends the run of a sandbox whose time has come, as its caller would: by `finish` between steps,
 * and otherwise by cancelling. The row goes only after that, so a crash repeats the attempt. */
#include "api/e2b/e2b.h"

#include "base/clock.h"
#include "base/json/write.h"
#include "base/map.h"
#include "base/mem.h"
#include "server/journal/format.h"
#include "server/runner/runner.h"
#include "server/runner/timers/alarms.h"
#include "server/views/view.h"
#include "storage/fronts/e2b_sandboxes.h"
#include "storage/store.h"

#include <string.h>

#define BATCH 32
#define RETRY_MS 1000

struct ending {
    struct e2b_timeouts *timeouts;
    struct e2b_sandbox sandbox;
    char wait[2 * ID_SIZE]; /* For the next step; or "". */
    bool ended;
};

struct e2b_timeouts {
    struct store *store;
    struct runner *runner;
    struct alarm *alarm; /* NULL once freed. */
    bool busy;           /* With a round, whose jobs own the rest. */
    int64_t first_at;
    struct ending due[BATCH];
    int count, pending;
    struct map too_new; /* Runs whose rows are left for a newer server. */
};

static void release(struct e2b_timeouts *timeouts)
{
    map_free(&timeouts->too_new);
    free(timeouts);
}

static void end_round(struct e2b_timeouts *timeouts, int64_t again_at)
{
    timeouts->busy = false;
    if (!timeouts->alarm) {
        release(timeouts);
        return;
    }
    if (again_at != INT64_MAX)
        alarm_set_at(timeouts->alarm, again_at);
    alarm_done(timeouts->alarm);
}

static int forget_ended(struct db *db, void *arg, struct error *err)
{
    const struct e2b_timeouts *timeouts = arg;

    for (int i = 0; i < timeouts->count; i++)
        if (timeouts->due[i].ended &&
            e2b_sandboxes_delete(db, timeouts->due[i].sandbox.run, err) < 0)
            return -1;
    return 0;
}

static void on_forgotten(void *arg, const struct error *err)
{
    struct e2b_timeouts *timeouts = arg;
    bool failed = err;

    for (int i = 0; i < timeouts->count; i++)
        failed |= !timeouts->due[i].ended;
    end_round(timeouts, clock_unix_ms() + (failed ? RETRY_MS : 0));
}

static void count_down(struct e2b_timeouts *timeouts)
{
    if (--timeouts->pending == 0)
        store_write_urgent(timeouts->store, forget_ended, on_forgotten, timeouts);
}

static void on_ended(void *arg, const char *run, const struct error *err)
{
    struct ending *ending = arg;

    /* A run whose journal is damaged can do no more either. */
    ending->ended = !err || err->kind == ERR_NOT_FOUND || !strcmp(err->code, "journal_damaged");
    if (err && error_is_too_new(err))
        map_put(&ending->timeouts->too_new, ending->sandbox.run, ending->timeouts);
    count_down(ending->timeouts);
}

static void end_run(struct ending *ending)
{
    scoped_buf struct buf body = {0};

    if (*ending->wait) {
        json_open(&body, NULL, '{');
        json_put_str(&body, "id", ending->wait);
        json_put_str(&body, "decision", "finish");
        json_close(&body, '}');
    }
    (*ending->wait ? runner_decide : runner_cancel)(
        ending->timeouts->runner,
        &(struct run_request){ending->sandbox.run, json_of(&body), ending->sandbox.author},
        on_ended, ending);
}

static void on_claimed(void *arg, const struct error *err)
{
    struct e2b_timeouts *timeouts = arg;

    if (err || !timeouts->alarm) {
        end_round(timeouts, clock_unix_ms() + RETRY_MS);
        return;
    }
    timeouts->pending = timeouts->count + 1;
    for (int i = 0; i < timeouts->count; i++)
        end_run(&timeouts->due[i]);
    count_down(timeouts);
}

static int add_if_due(void *arg, const struct e2b_sandbox *sandbox, struct error *err)
{
    struct e2b_timeouts *timeouts = arg;

    if (sandbox->ends_at > clock_unix_ms())
        return 1;
    if (map_get(&timeouts->too_new, sandbox->run))
        return 0;
    timeouts->due[timeouts->count++] = (struct ending){timeouts, *sandbox};
    return timeouts->count == BATCH;
}

/* A write, so that a new timeout comes either before it or too late. */
static int claim_due(struct db *db, void *arg, struct error *err)
{
    struct e2b_timeouts *timeouts = arg;

    timeouts->count = 0;
    if (e2b_sandboxes_ending(db, add_if_due, timeouts, err) < 0)
        return -1;
    for (struct ending *ending = timeouts->due; ending < timeouts->due + timeouts->count;
         ending++) {
        scoped_buf struct buf run = {0};
        ending->sandbox.ends_at = 0;
        if (e2b_sandboxes_put(db, &ending->sandbox, err) < 0)
            return -1;
        /* One that cannot be read is cancelled. */
        if (view_run(db, &(struct view_query){.run = ending->sandbox.run}, &run, IGNORE_ERROR) < 0)
            continue;
        struct json waiting = json_get(json_of(&run), "waiting");
        if (json_is(json_get(waiting, "reason"), "next_step"))
            json_copy(json_get(waiting, "id"), ending->wait, sizeof(ending->wait));
    }
    return 0;
}

static int note_first(void *arg, const struct e2b_sandbox *sandbox, struct error *err)
{
    struct e2b_timeouts *timeouts = arg;

    if (map_get(&timeouts->too_new, sandbox->run))
        return 0;
    timeouts->first_at = sandbox->ends_at;
    return 1;
}

static int find_first(struct db *db, void *timeouts, struct error *err)
{
    return e2b_sandboxes_ending(db, note_first, timeouts, err);
}

static void on_found(void *arg, const struct error *err)
{
    struct e2b_timeouts *timeouts = arg;

    if (err)
        end_round(timeouts, clock_unix_ms() + RETRY_MS);
    else if (!timeouts->alarm || timeouts->first_at > clock_unix_ms())
        end_round(timeouts, timeouts->first_at);
    else
        store_write_urgent(timeouts->store, claim_due, on_claimed, timeouts);
}

static void ring(void *arg)
{
    struct e2b_timeouts *timeouts = arg;

    timeouts->busy = true;
    timeouts->first_at = INT64_MAX;
    store_lookup(timeouts->store, NULL, find_first, on_found, timeouts);
}

struct e2b_timeouts *e2b_timeouts_new(struct store *store, struct runner *runner)
{
    struct e2b_timeouts *timeouts = xnew(struct e2b_timeouts, store, runner);

    timeouts->alarm = alarm_new(runner_alarms(runner), ring, timeouts);
    return timeouts;
}

void e2b_timeouts_note(struct e2b_timeouts *timeouts, int64_t ends_at)
{
    if (timeouts)
        alarm_set_at(timeouts->alarm, ends_at);
}

void e2b_timeouts_free(struct e2b_timeouts *timeouts)
{
    if (!timeouts)
        return;
    alarm_free(timeouts->alarm);
    timeouts->alarm = NULL;
    if (!timeouts->busy)
        release(timeouts);
}
