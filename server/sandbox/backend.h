/*
 * What a back end does: start an isolated Python on the boot program, hand over its standard
 * streams, and destroy it. The protocol, deadlines and the warm pool are the same for all, and are
 * not its concern. Every function is called on the event loop, and none but `open` and `close`
 * may block.
 */
#pragma once

#include "server/sandbox/sandbox.h"

#define WORKER_FOLDER "server/worker/"
#define WORKER_BOOT WORKER_FOLDER "boot.py"
/* Members of the "sandbox" object that the pool reads, for a back end's list of known ones. */
#define POOL_FIELDS "backend", "warm_workers", "extra_warm_workers", "warm_seconds"

struct bufferevent;

/* None is called before `start` returns, nor after `stop`. Any may call `stop`. */
struct worker_handlers {
    /* `stream` carries the worker's bare standard input and output. It stays the back end's, and
     * is valid until `stop`. */
    void (*attached)(void *arg, struct bufferevent *stream);
    /* The worker could not be started, or has been examined. `why` is `memory_limit` if that ended
     * it, and `sandbox_lost` if its machine or its stream was taken away. Otherwise its message is
     * what is known, with the remedy if there is one, or is empty. */
    void (*ended)(void *arg, const struct error *why);
    /* As that of sandbox_handlers, and only before `attached`. */
    void (*delayed)(void *arg, const char *cause);
};

struct backend {
    /* Checks `config`, the "sandbox" object, and removes the leftovers of `instance`. */
    void *(*open)(struct event_base *base, struct json config, const char *instance,
                  struct error *err);
    /* Waits until every worker, all of which have been stopped, is gone. */
    void (*close)(void *state);
    /* Returns a worker at once. */
    void *(*start)(void *state, const struct sandbox_spec *spec,
                   const struct worker_handlers *handlers, void *arg);
    /* Of a worker that has said hello: writes the `limits` of sandbox_handlers.ready. */
    void (*describe_limits)(void *worker, struct buf *out, const char *key);
    /* A new allowance of processor time starts. NULL where `cpu_seconds` is never behind. */
    void (*begin_allowance)(void *worker);
    /* Of an attached worker: processor time used so far, or a negative number if unknown. */
    double (*cpu_seconds)(void *worker);
    /* Finds out why an attached worker's stream ended, and calls `ended`, at once or later. */
    void (*examine)(void *worker, bool said_hello);
    /* Kills the worker, at any stage, and frees it in the background. */
    void (*stop)(void *worker);

    /* The next two are for a back end that can fork, and are otherwise as `start`. */

    /* The worker is isolated but for what it needs to confine its children. They outlive it. */
    void *(*start_template)(void *state, const struct sandbox_spec *spec,
                            const struct worker_handlers *handlers, void *arg);
    /* `template` has said hello. The new worker is as confined as one from `start`, or ends. */
    void *(*fork)(void *template, const struct sandbox_spec *spec,
                  const struct worker_handlers *handlers, void *arg);

    /* The rest are for a back end whose workers are on other machines. */

    /* How many may be starting. If 0, this machine's processors decide. */
    int starts_at_once;
    /* It ends a worker that takes too long to be attached, and says why. */
    bool keeps_deadline;
    /* As sandbox_is_missing(). */
    bool (*is_missing)(void *worker);
};

extern const struct backend bubblewrap_backend;
extern const struct backend docker_backend;
extern const struct backend kubernetes_backend;

/* Processor time that is known only from samples. What was used between the last sample before an
 * allowance and the first within it may be an earlier step's, and so is charged to neither. */
struct cpu_meter {
    double charged;
    double sample;
    bool sample_is_current; /* Cleared when an allowance begins. */
};

void cpu_meter_add(struct cpu_meter *meter, double total_seconds);

/* Reasons for `ended`. `errors` is what the worker wrote to standard error. */
void backend_explain_memory(struct error *why, const struct sandbox_spec *spec);
void backend_explain_death(struct error *why, const char *errors, size_t len);
