/* What pool.c, which decides when sandboxes start, shares with sandbox.c, which runs one. */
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
    struct sandbox_spec spec;
    const struct sandbox_handlers *handlers; /* NULL while it is a spare. */
    void *arg;

    enum sandbox_state state;
    void *worker;
    struct bufferevent *stream;
    struct event *turn;  /* Resumes work on the loop's next round. */
    struct event *timer; /* The start's deadline, and then the next look at processor time. */
    struct buf info;
    double cpu_allowed; /* In total, since the start. */
    struct error why;   /* Once it has a code, the sandbox closes after the frames read. */
    bool input_ended;
    bool paused;
    bool in_callback;
    bool released;
};

struct sandbox_pool {
    struct event_base *base;
    const struct backend *backend;
    const char *backend_name;
    void *backend_state;
    struct sandbox_spec usual;
    long processors;

    struct sandbox_list queued; /* Owned, and not started. */
    struct sandbox_list spares; /* Unowned; starting or warm, oldest first. */
    /* Spares too: one for each spec with a runtime that was used lately. */
    struct sandbox_list recent;
    int64_t spare_count;
    int64_t spares_wanted;
    long starting;
    struct event *schedule;
    struct event *refill;  /* While this is pending, a spare is started only if none is left. */
    struct event *backoff; /* No spare is started while this is pending. */
    int64_t backoff_ms;
    struct bundles bundles;
    struct buf info;
};

struct sandbox *sandbox_new(struct sandbox_pool *pool, const struct sandbox_spec *spec);
void sandbox_start(struct sandbox *sandbox);
/* If the sandbox is warm, `ready` follows on the loop's next round. */
void sandbox_adopt(struct sandbox *sandbox, const struct sandbox_handlers *handlers, void *arg);

/* A sandbox has left SANDBOX_STARTING. */
void pool_start_ended(struct sandbox_pool *pool);
/* Releases a spare that has closed, and replaces it after a pause. */
void pool_spare_closed(struct sandbox *sandbox, const struct error *why);
/* Takes the sandbox off whichever list holds it. */
void pool_unlist(struct sandbox *sandbox);
