/* The engine as the rest of the server sees it: commands that change runs. All on the event loop.
 * To read runs, see view.h. */
#pragma once

#include "base/json/json.h"
#include "server/policy/policy.h"

struct engine;
struct engine_watch;
struct event_base;
struct seal_key;

/* All borrowed, and must outlive the engine. */
struct engine_parts {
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
    int max_active_runs;    /* With 0, the engine is paused. */
    int64_t retention_days; /* Or 0. */
};

/* Takes up every run that an earlier process left unfinished. */
struct engine *engine_new(const struct engine_parts *parts, struct error *err);
/* Starts no more work, lets writes in flight settle and commits, then calls `stopped`, perhaps at
 * once. Unfinished runs go on at the next start. Later commands fail with `shutting_down`. */
void engine_stop(struct engine *engine, void (*stopped)(void *arg), void *arg);
/* From the first call on, refuses new runs and starts none. Returns how many are still active. */
int engine_drain(struct engine *engine);
/* Fails, with ERR_UNAVAILABLE and the cause, if a new run would not be carried out. */
int engine_ready(const struct engine *engine, struct error *err);
struct retention *engine_retention(const struct engine *engine);
/* Completes outstanding commands. Every watch must have been removed by the time they have. */
void engine_free(struct engine *engine);
/* What this server seals journals with. */
const struct seal_key *engine_key(const struct engine *engine);

/* What the server offers each project, and one of them. Both live as long as the engine. */
const struct projects *engine_projects(const struct engine *engine);
const struct catalog *engine_catalog(const struct engine *engine, const char *project);

/* Copied by the command that takes it. */
struct engine_request {
    const char *run;             /* The run acted on; NULL for engine_create(). */
    struct json body;            /* As docs/api.md describes; may be absent. */
    const char *author;          /* The name of the caller's key. */
    const char *idempotency_key; /* Or NULL. Only for the commands that make a run. */
    const char *traceparent;     /* That header's value, or NULL. Likewise. */
    const char *project;         /* The caller's. Only engine_create() reads it. */
};

/* Runs once, when the change is on disk or has been refused; perhaps before the command returns.
 * `run` is the run made or acted on, unless there is an error. */
typedef void engine_done(void *arg, const char *run, const struct error *err);
typedef void engine_command(struct engine *engine, const struct engine_request *request,
                            engine_done *done, void *arg);

engine_command engine_create;
engine_command engine_replay;
engine_command engine_fork;
engine_command engine_follow_up;
engine_command engine_decide;
/* Cancelling a run that has ended changes nothing, and is no error. */
engine_command engine_cancel;

/* Calls `changed` after each commit to the run's journal. `settled` says that the run has ended
 * or is waiting. `changed` may remove its own watch, and no other. */
struct engine_watch *engine_watch(struct engine *engine, const char *run,
                                  void (*changed)(void *arg, bool settled), void *arg);
void engine_unwatch(struct engine_watch *watch);
