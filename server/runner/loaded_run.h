/* What the scheduler's two files share: loaded_run.c brings runs into memory and hands them their
 * run_commands, and scheduler.c gives out the slots. */
#pragma once

#include "server/runner/queue.h"
#include "server/runner/scheduler.h"

/* While any member is in memory, this ledger is the truth, since it is ahead of the database. */
struct family {
    char id[ID_SIZE];
    struct ledger ledger;
    bool loaded;
    int members;
};

/* A run that is in memory, or being read. */
struct loaded_run {
    TAILQ_ENTRY(loaded_run) link;
    struct scheduler *scheduler;
    char id[ID_SIZE];
    struct family *family;
    struct driver *driver; /* NULL while it is being read. */
    STAILQ_HEAD(, run_command) run_commands;
    struct lane *lane; /* Its project's. */
    bool has_slot, arriving, committed;

    /* The reading job's own, until it ends. */
    struct run_command *origin;
    bool read_ledger;
    struct record *record, *tape;
    struct ledger ledger;
};

/* A run that could not be read, and will be queued again. */
struct unread {
    struct lane *lane;
    char id[ID_SIZE];
};

struct scheduler {
    struct driver_host host;
    void (*committed)(void *arg, const char *run, bool settled);
    void *committed_arg;
    struct map loaded_runs_by_id, families, locked_families;
    TAILQ_HEAD(, loaded_run) loaded_runs;
    int loaded_run_count, slots_taken;
    struct queue *queue; /* A run that needs no slot by its turn is passed over. */
    struct unread *unread;
    size_t unread_count;
    unsigned polls;
    struct children *children;
    struct event *dispatch, *expiry;
    bool stopping, draining;
    void (*stopped)(void *arg);
    void *stopped_arg;
};

/* Starts reading the run, unless it is in memory. */
struct loaded_run *loaded_run_find_or_read(struct scheduler *scheduler, const char *id,
                                           struct error *err);
void loaded_run_free(void *owner);

/* These two keep the lane's and the scheduler's counts. */
void loaded_run_set_slot(struct loaded_run *loaded_run, bool held);
void loaded_run_set_arriving(struct loaded_run *loaded_run, bool arriving);
void scheduler_dispatch_soon(struct scheduler *scheduler);
/* Queues a run that could not be read again, if the fault may pass. */
void scheduler_retry_later(struct scheduler *scheduler, struct lane *lane, const char *id,
                           const struct error *err);
