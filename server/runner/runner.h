/* The runner as the rest of the server sees it: commands that change runs. All on the event loop.
 * To read runs, see view.h. */
#pragma once

#include "base/json/json.h"
#include "server/policy/policy.h"

struct runner;
struct runner_watch;
struct event_base;
struct seal_key;

/* All borrowed, and must outlive the runner. */
struct runner_parts {
    struct event_base *base;
    struct store *store;
    struct blobs *blobs;
    struct sandbox_pool *sandboxes; /* Already checked. */
    struct runtimes *runtimes;
    struct models *models;
    struct tools *tools;
    struct egress *egress;
    struct live *live;
    struct webhooks *webhooks;
    struct traces *traces;
    struct json corpora;  /* As in catalog.h. */
    struct json projects; /* The configuration's. */
    struct policy ceiling;
    int max_active_runs;    /* With 0, the runner is paused. */
    int64_t retention_days; /* Or 0. */
};

/* Takes up every run that an earlier process left unfinished. */
struct runner *runner_new(const struct runner_parts *parts, struct error *err);
/* Starts no more work, lets writes in flight settle and commits, then calls `stopped`, perhaps at
 * once. Unfinished runs go on at the next start. Later commands fail with `shutting_down`. */
void runner_stop(struct runner *runner, void (*stopped)(void *arg), void *arg);
/* From the first call on, refuses new runs and starts none. Returns how many are still active. */
int runner_drain(struct runner *runner);
/* Fails, with ERR_UNAVAILABLE and the cause, if a new run would not be carried out. */
int runner_ready(const struct runner *runner, struct error *err);
struct retention *runner_retention(const struct runner *runner);
/* Completes outstanding commands. Every watch must have been removed by the time they have. */
void runner_free(struct runner *runner);
/* What this server seals journals with. */
const struct seal_key *runner_key(const struct runner *runner);

/* What the server offers each project, and one of them. Both live as long as the runner. */
const struct projects *runner_projects(const struct runner *runner);
const struct catalog *runner_catalog(const struct runner *runner, const char *project);

/* Copied by the command that takes it. */
struct run_request {
    const char *run;             /* The run acted on; NULL for runner_create(). */
    struct json body;            /* As docs/api.md describes; may be absent. */
    const char *author;          /* The name of the caller's key. */
    const char *idempotency_key; /* Or NULL. Only for the commands that make a run. */
    const char *traceparent;     /* That header's value, or NULL. Likewise. */
    const char *project;         /* The caller's. Only runner_create() reads it. */
    bool may_review;             /* The caller has that scope. Only runner_decide() reads it. */
};

/* Runs once, when the change is on disk or has been refused; perhaps before the command returns.
 * `run` is the run made or acted on, unless there is an error. */
typedef void runner_done(void *arg, const char *run, const struct error *err);
typedef void runner_action(struct runner *runner, const struct run_request *request,
                           runner_done *done, void *arg);

runner_action runner_create;
runner_action runner_replay;
runner_action runner_fork;
runner_action runner_follow_up;
runner_action runner_decide;
/* Cancelling a run that has ended changes nothing, and is no error. */
runner_action runner_cancel;

/* Calls `changed` after each commit to the run's journal. `settled` says that the run has ended
 * or is waiting. `changed` may remove its own watch, and no other. */
struct runner_watch *runner_watch(struct runner *runner, const char *run,
                                  void (*changed)(void *arg, bool settled), void *arg);
void runner_unwatch(struct runner_watch *watch);
