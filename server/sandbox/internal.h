/* What is shared by pool.c, which decides when sandboxes start, warm_pools.c and templates.c, which
 * prepare for that, and sandbox.c, which runs one. */
#pragma once

#include "server/sandbox/backend.h"
#include "server/sandbox/bundle.h"

#include <sys/queue.h>

TAILQ_HEAD(sandbox_list, sandbox);

enum sandbox_state {
    SANDBOX_QUEUED,   /* Waits for its turn to start. */
    SANDBOX_STARTING, /* Has not said hello. */
    SANDBOX_WARM,     /* Has said hello, and no owner has been told. */
    SANDBOX_ACTIVE,
    SANDBOX_ENDING, /* Its stream has ended, and the back end is finding out why. */
    SANDBOX_CLOSED,
};

struct sandbox {
    struct sandbox_pool *pool;
    struct sandbox_list *list; /* The pool's list that holds it, or NULL. */
    TAILQ_ENTRY(sandbox) link;
    struct warm_pool *warm_pool; /* While it is a spare. */
    struct sandbox_spec spec;
    bool may_start_template;
    bool preloads; /* It is to import `spec.preload` before it says hello, unless it is forked. */
    bool is_preloading;
    bool is_template;
    uint64_t template_number;                /* Of the one that it is forked from, or 0. */
    const struct sandbox_handlers *handlers; /* NULL while it is a spare. */
    void *arg;

    enum sandbox_state state;
    void *worker;
    struct bufferevent *stream;
    struct event *turn;  /* Resumes work on the loop's next round. */
    struct event *timer; /* The start's deadline, and then the next look at processor time. */
    struct buf info;
    double cpu_allowed; /* In total, since the start. */
    double cpu_granted; /* A new allowance, until its count begins. */
    struct error why;   /* Once it has a code, the sandbox closes after the frames read. */
    bool input_ended;
    bool paused;
    bool in_callback;
    bool released;
};

struct warm_pools {
    TAILQ_HEAD(, warm_pool) all; /* The one that was used last is last. */
    int count;
    struct warm_pool *usual;
    int64_t usual_spares;
    int64_t extra_spares; /* How many more all pools together may have. */
    int64_t wanted;       /* By all of them. */
    struct event *trim;
};

struct templates {
    TAILQ_HEAD(, template) all; /* Newest first. */
    int count;
    uint64_t started;
    struct error failure; /* Of the last that never worked. */
};

struct sandbox_pool {
    struct event_base *base;
    const struct backend *backend;
    const char *backend_name;
    void *backend_state;
    struct sandbox_spec usual;
    long processors;

    struct sandbox_list queued;   /* Owned, and not started. */
    struct sandbox_list awaiting; /* The same, while their templates start. */
    struct warm_pools warm;
    struct templates templates;
    int64_t warm_ms; /* How long a template lasts, and a warm pool that is not used. */
    long starting;   /* Without templates, which could hold every place for long. */
    struct event *schedule;
    struct event *backoff; /* No usual spare is started while this is pending. */
    int64_t backoff_ms;
    struct bundles bundles;
    struct buf info;
};

struct sandbox *sandbox_new(struct sandbox_pool *pool, const struct sandbox_spec *spec);
/* Forks `template`, or starts an interpreter if that is NULL. */
void sandbox_start(struct sandbox *sandbox, const struct sandbox *template);
/* If the sandbox is warm, `ready` follows on the loop's next round. */
void sandbox_adopt(struct sandbox *sandbox, const struct sandbox_handlers *handlers, void *arg);

/* Has the loop's next round start what there is room for. */
void pool_schedule(struct sandbox_pool *pool);
/* A template has become ready, has failed or has gone. */
void pool_template_changed(struct sandbox_pool *pool);
/* Releases a spare that has closed. */
void pool_spare_closed(struct sandbox *sandbox, const struct error *why);
void pool_enlist(struct sandbox_list *list, struct sandbox *sandbox);
/* Takes the sandbox off whichever list holds it. */
void pool_unlist(struct sandbox *sandbox);

void warm_pools_init(struct sandbox_pool *pool, const struct sandbox_spec *usual);
/* Until this gives the usual pool its first spare, nothing is kept warm. */
void warm_pools_open(struct sandbox_pool *pool, struct sandbox *first);
void warm_pools_free(struct sandbox_pool *pool);
/* A spare, which may still be starting, or NULL. Says whether the spec was asked for lately. */
struct sandbox *warm_pools_take(struct sandbox_pool *pool, const struct sandbox_spec *spec,
                                bool *is_repeated);
/* A new spare for the caller to start, or NULL if none is needed now. */
struct sandbox *warm_pools_next_spare(struct sandbox_pool *pool);
/* Releases a spare, and returns whether it was the usual pool's, which will replace it. */
bool warm_pools_lose(struct sandbox *spare);
bool warm_pools_have_usual(const struct sandbox_pool *pool);
void warm_pool_add(struct warm_pool *warm, struct sandbox *spare);
/* For pool_unlist(). */
void warm_pool_forget(struct sandbox *spare);

bool templates_would_share(const struct sandbox_spec *a, const struct sandbox_spec *b);
/* Starts a successor to the spec's template if that is due, or with `may_start` a first one.
 * Returns whether a sandbox should wait for pool_template_changed(). */
bool templates_prepare(struct sandbox_pool *pool, const struct sandbox_spec *spec, bool may_start);
bool templates_can_fork(const struct sandbox_pool *pool, const struct sandbox_spec *spec);
/* Starts it from its template, or with a fresh interpreter if none is ready. */
void templates_start_sandbox(struct sandbox *sandbox);
/* A forked sandbox has said hello, or has failed to with `why`. */
void templates_fork_ended(const struct sandbox *sandbox, const struct error *why);
void templates_free(struct sandbox_pool *pool);
