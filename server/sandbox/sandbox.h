/*
 * Sandboxes: each is a new, isolated Python worker with one framed stream, described in
 * docs/contributing/worker-protocol.md. Everything here runs on the event loop, and no callback
 * runs before the call that led to it returns.
 */
#pragma once

#include "base/id.h"
#include "base/json/json.h"
#include "server/policy/policy.h"

#define FRAME_MAX_HEADER (17 * 1024 * 1024)
#define FRAME_MAX_BODY (1024 * 1024)

struct event_base;
struct runtime;
struct sandbox;
struct sandbox_pool;

/* What is fixed when a sandbox starts. */
struct sandbox_spec {
    int64_t memory_mb;
    int64_t max_processes;
    int64_t workspace_mb;
    const struct runtime *runtime; /* See runtime.h. NULL is the standard library alone. */
    /* It may be forked from a template that serves this project alone. If "", it is not. */
    char project[NAME_SIZE];
    struct json preload; /* From runtimes_preload(), or absent. */
};

static inline struct sandbox_spec sandbox_spec_of(const struct policy *policy)
{
    return (struct sandbox_spec){policy->memory_mb, policy->max_processes, policy->workspace_mb};
}

struct sandbox_handlers {
    /* The worker has said hello. `info` is {"backend", "python", "forked", "limits": {…}}, where
     * `limits` says how memory_mb, max_processes, workspace_mb and step_cpu_seconds are enforced.
     */
    void (*ready)(void *arg, struct json info);
    /* A frame whose header is a valid JSON object; nothing else about it has been checked.
     * `died` frames are not passed on: they become `closed`. */
    void (*frame)(void *arg, struct json header, const char *body, size_t body_len);
    /* The last callback, after every frame that came whole. The owner still releases the sandbox.
     * Codes: `sandbox_unavailable` (it never became ready), `worker_died`, `worker_protocol`,
     * `memory_limit`, `step_cpu_limit`, and `sandbox_lost`, which is no fault of the code's.
     * The kind is ERR_EXHAUSTED if no code ran because descriptors, processes or memory were short.
     * The message then says which, and a later sandbox may start. */
    void (*closed)(void *arg, const struct error *why);
    /* Before `ready`, and again and again while the start is held up. May be NULL. */
    void (*delayed)(void *arg, const char *cause);
};

/* `config` is the configuration's "sandbox" object, or absent. Workers that fit `usual` are kept
 * warm. `instance` names this server's data directory, so that its leftovers can be told from
 * another server's. Call from the main thread: workers die with the thread that started them. */
struct sandbox_pool *sandbox_pool_new(struct event_base *base, struct json config,
                                      const struct sandbox_spec *usual, const char *instance,
                                      struct error *err);
/* Kills and reaps every worker. Every acquired sandbox must have been released. */
void sandbox_pool_free(struct sandbox_pool *pool);
/* Runs the loop until a worker has started, or fails with the cause and its remedy. Call once,
 * before serving. */
int sandbox_pool_check(struct sandbox_pool *pool, struct error *err);
/* After that check, runs the loop until a sandbox of `spec` has been forked, or fails with the
 * reason why such sandboxes start a fresh interpreter. */
int sandbox_pool_check_forking(struct sandbox_pool *pool, const struct sandbox_spec *spec,
                               struct error *err);
/* Gives up the warm workers that demand has added. */
void sandbox_pool_shrink(struct sandbox_pool *pool);
/* False while warm workers keep being lost, and none is left. */
bool sandbox_pool_healthy(const struct sandbox_pool *pool);
/* What `ready` said of the worker that the check started. */
struct json sandbox_pool_info(const struct sandbox_pool *pool);

/* Never fails: trouble is reported to `closed`. `handlers` must outlive the sandbox. */
struct sandbox *sandbox_acquire(struct sandbox_pool *pool, const struct sandbox_spec *spec,
                                const struct sandbox_handlers *handlers, void *arg);
/* Queues a frame, after `ready`. Does nothing once the sandbox has closed. A worker that leaves
 * too much unread is closed with `worker_protocol`. */
void sandbox_send(struct sandbox *sandbox, struct json header, const char *body, size_t body_len);
/* While paused, no frame is passed on or read, so the worker is made to wait. */
void sandbox_pause(struct sandbox *sandbox, bool paused);
/* Closes the sandbox with `step_cpu_limit` once its processes have used `seconds` more of
 * processor time, not counting up to a hundredth of that at first. Replaces the earlier allowance.
 */
void sandbox_limit_cpu(struct sandbox *sandbox, double seconds);
/* Whether it has been silent for longer than a sound one is, though not yet for long enough to be
 * closed as lost. */
bool sandbox_is_missing(const struct sandbox *sandbox);
/* Kills every process in the sandbox. No callback follows. May be called from its callbacks. */
void sandbox_release(struct sandbox *sandbox);
