/*
 * Commands that change runs; to read runs, see server/views. All on the event loop. A command only
 * queues an input, so any of these may be called from the runner's own callbacks, but for
 * runner_free().
 */
#pragma once

#include "server/egress/masks.h"
#include "server/journal/record.h"
#include "server/policy/catalog.h"

struct alarms;
struct cluster;
struct credential_key;
struct db;
struct environment;
struct live;
struct model_reply;
struct projects;
struct runner;
struct runner_watch;
struct seal_key;

/* How a commit ended. Its events are those numbered from `after` + 1 to `through`. */
struct commit_report {
    const struct record *record;
    int64_t after, through;
    int64_t ms;
    const struct error *err; /* NULL if they are durable. */
    const char *project;
};

/* Hears what runs do, and can add rows to their commits. */
struct runner_observer {
    /* The rows for the record's events numbered above `after`, or NULL. */
    void *(*prepare)(void *arg, const char *project, const struct record *record, int64_t after);
    /* In the commit's transaction, off the loop. `rows` may be NULL. */
    int (*store)(struct db *db, void *rows, struct error *err);
    /* Frees the rows. `report` is NULL if the run was not needed, as it repeats an earlier one. */
    void (*committed)(void *arg, void *rows, const struct commit_report *report);
    /* `reply` is NULL if the model failed. */
    void (*replied)(void *arg, const char *model, const struct model_reply *reply, int64_t ms);
    /* Runs hold one sandbox more, or one fewer. */
    void (*sandboxes_changed)(void *arg, int change);
    void *arg;
};

/* All borrowed, and must outlive the runner. */
struct runner_parts {
    const struct environment *environment;
    const struct runner_observer *observer;
    const struct projects *projects;
    const struct seal_key *key;
    struct live *live;
    int max_active_runs; /* With 0, the runner is paused. */
    struct {
        int64_t idle_ms, memory_mb;
    } keep; /* For how long, and up to what size in all, runs keep sandboxes without a slot. */
    struct {
        struct credential_key *key; /* May be NULL if no request has any. */
        int64_t retention_ms;
    } credentials;
    /* If the store is shared. The runner then works only on the projects that it holds, and
     * commands for others fail with `not_held`. */
    struct cluster *cluster;
};

/* Takes up every run that an earlier process left unfinished, and waits for the store. With a
 * cluster, it does that for each project as it is taken. */
struct runner *runner_new(const struct runner_parts *parts, struct error *err);
/* Starts no more work, lets writes in flight settle and commits, then calls `stopped`. Unfinished
 * runs go on at the next start. Later commands fail with `shutting_down`. */
void runner_stop(struct runner *runner, void (*stopped)(void *arg), void *arg);
/* From the first call on, refuses new runs and starts none. Returns how many are still active. */
int runner_drain(struct runner *runner);
int runner_active(const struct runner *runner);
/* After projects_replace(): each run goes by the new catalog from its next input on. */
void runner_renew_catalogs(struct runner *runner);
/* After a change to the ledger that no run made, which may have ended some doubts. */
void runner_review_waits(struct runner *runner);
/* Fails, with ERR_UNAVAILABLE and the cause, if it is paused, draining or stopping. */
int runner_ready(const struct runner *runner, struct error *err);
/* Completes outstanding commands. Every watch must have been removed by the time they have.
 * Accepts NULL. */
void runner_free(struct runner *runner);

/* For other work that is due at stored times. Each alarm must be freed before the runner is. */
struct alarms *runner_alarms(const struct runner *runner);
/* NULL unless the store is shared. */
struct cluster *runner_cluster(const struct runner *runner);
/* Whether work in the project may begin on this server. */
bool runner_holds(const struct runner *runner, const char *project);
/* What this server seals journals with. */
const struct seal_key *runner_key(const struct runner *runner);
/* What the server offers a project. */
const struct catalog *runner_catalog(const struct runner *runner, const char *project);

struct credentials;
struct db;

/* Stores credentials for the retry of `source`, if `author`, who gave them, starts it. For the
 * writer's thread. */
int runner_set_aside_credentials(struct db *db, const struct runner *runner, const char *source,
                                 const char *author, const struct credentials *set,
                                 struct error *err);

/* The credentials of a run that is no sub-agent, as last stored. For a job. */
int runner_read_credentials(struct db *db, const struct runner *runner, const char *run,
                            struct credentials **set, struct error *err);
/* With the salt for the masks of that project's key. */
struct masking runner_masking(const struct runner *runner, const char *project, const char *author);

/* Copied by the command that takes it. */
struct run_request {
    const char *run;             /* The run acted on; NULL for runner_create(). */
    struct json body;            /* As docs/reference/api/http.md describes; may be absent. */
    const char *author;          /* The name of the caller's key. */
    const char *idempotency_key; /* Or NULL. For making a run, a signal or a message. */
    const char *traceparent;     /* That header's value, or NULL. Likewise. */
    const char *project;         /* The caller's. Only runner_create() needs it. */
    bool may_review;             /* The caller has that scope. Only runner_decide() reads it. */
    struct json masks; /* Those in the body (server/egress/masks.h), for a new run or a decision. */
};

/* Runs once, when the change is on disk or has been refused; before the command returns only if the
 * server is shutting down, or the project is leaving. `run` is the run made or acted on, unless
 * there is an error. */
typedef void runner_done(void *arg, const char *run, const struct error *err);
/* `done` may be NULL. */
typedef void runner_action(struct runner *runner, const struct run_request *request,
                           runner_done *done, void *arg);

runner_action runner_create;
/* On the writer's thread, in the transaction that stores a new run. If it fails, there is no run.
 */
typedef int runner_claim(struct db *db, void *arg, const char *run, struct error *err);
/* As runner_create(), and `claim` gets `arg` too. Under one idempotency key, any bodies count as
 * the same. */
void runner_create_claimed(struct runner *runner, const struct run_request *request,
                           runner_claim *claim, runner_done *done, void *arg);
runner_action runner_replay;
runner_action runner_fork;
/* A run has one retry: the same request gives it again, and another fails with `already_retried`.
 */
runner_action runner_retry;
runner_action runner_follow_up;
runner_action runner_decide;
/* Cancelling a run that has ended changes nothing, and is no error. */
runner_action runner_cancel;
/* The body is a step's number; see machine_interrupt(). */
runner_action runner_interrupt;
/* The body is a step's number. Its sandbox is told that another is waiting, and need not heed that.
 */
runner_action runner_ask_to_yield;
/* A signal with no `author` has come through a callback URL. */
runner_action runner_signal;
runner_action runner_message;

/* `report` is {"data": […]} as docs/reference/api/http.md describes, and may be taken; or is empty
 * with `err`. */
typedef void runner_bulk_done(void *arg, struct buf *report, const struct error *err);
/* Decides each wait that the body's "decisions" name, among those of the request's project. The
 * caller must have the scope to review. */
void runner_decide_many(struct runner *runner, const struct run_request *request,
                        runner_bulk_done *done, void *arg);

/* Calls `changed` after each commit to the run's journal. `settled` says that the run has ended
 * or is waiting; it is also called, with that, when a sub-agent of the run waits. `changed` may
 * remove its own watch, and no other. */
struct runner_watch *runner_watch(struct runner *runner, const char *run,
                                  void (*changed)(void *arg, bool settled), void *arg);
/* Accepts NULL. */
void runner_unwatch(struct runner_watch *watch);

/* Keeps a family out of memory, so that it gains no member and no event: its commands wait until it
 * is unlocked. Fails with `family_busy` if it is there now, or is locked already. Runs that have
 * ended do not count, and give up their sandboxes. */
int runner_lock_family(struct runner *runner, const char *family, struct error *err);
void runner_unlock_family(struct runner *runner, const char *family);
/* The Unix time in milliseconds since which runs may have stored files that no commit names yet, or
 * INT64_MAX. A run that waits for the disk may take any time to name them. */
int64_t runner_storing_since(const struct runner *runner);
/* Whether a new run whose id sorts before `horizon` has yet to reach the disk. */
bool runner_is_making(const struct runner *runner, const char *horizon);
