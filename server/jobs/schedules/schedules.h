/*
 * Makes runs at the times of cron expressions; see docs/reference/runs/schedules.md. A run's first
 * commit also moves its schedule past that time, so each time has one run whatever fails. All on
 * the event loop.
 */
#pragma once

#include "server/runner/runner.h"

struct schedules;
struct store;

/* All borrowed. */
struct schedules_parts {
    struct store *store;
    struct runner *runner;
    const struct projects *projects;
    struct credential_key *credential_key;
    bool is_idle; /* No time is acted on. */
};

struct schedules *schedules_new(const struct schedules_parts *parts);
/* Before the runner is freed. What is under way frees itself when it completes. Accepts NULL. */
void schedules_free(struct schedules *schedules);

enum schedule_change {
    SCHEDULE_PUT,
    SCHEDULE_ADD, /* The same, but fails with `schedule_exists` rather than replace one. */
    SCHEDULE_PAUSE,
    SCHEDULE_RESUME,
    SCHEDULE_DELETE,
};

/* `schedule` is as view_schedule() gives it. Its bytes may be taken. */
typedef void schedules_done(void *arg, struct buf *schedule, const struct error *err);

/* These copy the name and the request, and call `done` once, after they have returned. */
void schedules_change(struct schedules *schedules, enum schedule_change change, const char *name,
                      const struct run_request *request, schedules_done *done, void *arg);
/* Makes a run at once, even if the schedule is paused. Takes an idempotency key. */
void schedules_run_now(struct schedules *schedules, const char *name,
                       const struct run_request *request, runner_done *done, void *arg);
