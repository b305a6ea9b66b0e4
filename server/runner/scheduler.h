/*
 * Which runs are in memory, and which of those hold one of the `max_active_runs` slots. A queued
 * or parked run costs a row, and at most its id. For this folder alone.
 */
#pragma once

#include "server/request/origin.h"
#include "server/runner/driver.h"

struct scheduler;

/* Something to do to a run once it is in memory. */
struct run_command {
    STAILQ_ENTRY(run_command) link;
    /* Set for a command that makes a new run, from `source` unless that is "". */
    origin_function *make;
    char source[ID_SIZE];
    char id[ID_SIZE]; /* Unless "", the new run's id; if that run exists, it is the one acted on. */
    const char *project; /* Of a run that has no source. Read before scheduler_submit() returns. */
    struct claim claim;
    char *traceparent; /* Or NULL. */
    /* An input for the machine, or NULL. */
    int (*apply)(struct machine *machine, const struct run_command *run_command, struct error *err);

    char *author;
    bool may_review;
    struct buf body;
    runner_done *done; /* Or NULL. */
    void *arg;
};

/* `committed` is called after each commit. The parts and the projects are borrowed. */
struct scheduler *scheduler_new(const struct runner_parts *parts, const struct projects *projects,
                                const struct seal_key *key,
                                void (*committed)(void *arg, const char *run, bool settled),
                                void *arg, struct error *err);
/* As runner_stop() and runner_free(). */
void scheduler_stop(struct scheduler *scheduler, void (*stopped)(void *arg), void *arg);
void scheduler_free(struct scheduler *scheduler);
/* As runner_drain(). */
int scheduler_drain(struct scheduler *scheduler);

/* Keeps a family out of memory, so that it gains no member and no event. Fails with `family_busy`
 * if it is there now, or is locked already; and so do run_commands for it, until it is unlocked. */
int scheduler_lock_family(struct scheduler *scheduler, const char *family, struct error *err);
void scheduler_unlock_family(struct scheduler *scheduler, const char *family);
/* Whether a new run whose id sorts before `horizon` has yet to reach the disk. */
bool scheduler_is_making(const struct scheduler *scheduler, const char *horizon);

/* Takes the run_command. `run` is the run to act on or to start from, or NULL to create one. */
void scheduler_submit(struct scheduler *scheduler, const char *run,
                      struct run_command *run_command);
