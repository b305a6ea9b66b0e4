/*
 * All that the runner does to the world, as tables of functions: real ones in the server, simulated
 * ones in its tests. Each gets the environment's `arg`. Unless it says otherwise, a function is
 * called on the event loop, and no callback runs before the call that led to it returns.
 */
#pragma once

#include "base/io/offload.h"
#include "server/egress/credentials.h"
#include "server/model/model.h"
#include "server/policy/catalog.h"
#include "server/policy/tool_outcome.h"
#include "server/runner/files/run_sandbox.h"
#include "server/runner/preview.h"
#include "storage/store.h"

/* As in storage/store.h and base/io/offload.h. */
typedef void store_reader(void *arg, const char *project, store_job *job, store_done *done,
                          void *job_arg);
typedef void store_writer(void *arg, store_job *job, store_done *done, void *job_arg);
struct runner_store {
    store_reader *read, *lookup;
    store_writer *write, *write_urgent;
    void (*compute)(void *arg, const char *project, offload_job *job, offload_done *done,
                    void *job_arg);
    /* Waits for the jobs of all of these, and runs their completions. */
    void (*drain)(void *arg);
    /* As reserve_room(). Called in a job. */
    int64_t (*room)(void *arg);
};

struct runner_clock {
    /* These two are called on any thread. */
    int64_t (*unix_ms)(void *arg);
    int64_t (*monotonic_ms)(void *arg);
    void *(*timer_new)(void *arg, void (*fire)(void *fire_arg), void *fire_arg);
    /* Fires once. A delay of 0 is as soon as possible, and a negative one is never. */
    void (*timer_set)(void *timer, int64_t delay_ms);
    void (*timer_free)(void *timer);
};

/* As in server/model/model.h. `text` may be NULL. */
struct runner_model {
    void *(*start)(void *arg, const char *project, const char *name, struct json request,
                   model_done *done, void (*text)(void *arg, const char *text, size_t len),
                   void *done_arg);
    void (*cancel)(void *request);
    struct model_spending (*spent)(const void *request); /* May be NULL, for a free model. */
};

/* As in server/tools/tools.h, for a tool or a host. */
struct runner_tools {
    void *(*start)(void *arg, const char *project, const struct call *call,
                   const struct credentials *credentials, tool_done *done, void *done_arg);
    void (*cancel)(const struct call *call, void *request);
};

/* As in run_sandbox.h, preview.h and headroom.h. */
struct runner_sandbox {
    /* Fails if the run's runtime cannot be had. */
    void *(*start)(void *arg, const struct catalog *catalog, const struct record *record,
                   const struct policy *policy, const struct run_sandbox_handlers *handlers,
                   void *handlers_arg, struct error *err);
    void (*send)(void *sandbox, struct json header, double cpu_seconds);
    void (*pause)(void *sandbox, bool paused);
    bool (*is_missing)(void *sandbox);
    void (*stop)(void *sandbox);
    void *(*preview)(void *arg, const char *project, struct json request, preview_done *done,
                     preview_delayed *delayed, void *done_arg);
    void (*cancel_preview)(void *preview);
    int (*headroom)(void *arg, int running, const char **cause);
    void (*move)(void *sandbox, const struct record *record, void *handlers_arg);
};

struct environment {
    const struct runner_store *store;
    const struct runner_clock *clock;
    const struct runner_model *model;
    const struct runner_tools *tools;
    const struct runner_sandbox *sandbox;
    void *arg;
};

/* What the real environment is made of. All borrowed, and must outlive it. */
struct services {
    struct event_base *base;
    struct store *store;
    struct offload *pool; /* For work that only computes. */
    struct blobs *blobs;
    struct sandbox_pool *sandboxes; /* Already checked. */
    struct runtimes *runtimes;
    struct models *models;
    struct tools *tools;
    struct egress *egress;
    struct oauth *oauth;
    struct credentials *former_secrets; /* Replaced by a reload, and still scrubbed. */
    struct sandbox_spec usual;          /* What a run with the default policy gets. */
};

struct environment *environment_new(const struct services *services);
/* Requests that begin from now on use these. */
void environment_renew(struct environment *environment, const struct services *services);
/* After the runner. Accepts NULL. */
void environment_free(struct environment *environment);
