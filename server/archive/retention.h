/* Deleting families: on request, and in the background once they are old. All on the event loop. */
#pragma once

#include "server/runner/runner.h"

struct retention;

/* `deleted` is an array of ids, borrowed until this returns; it is absent with an error. */
typedef void retention_done(void *arg, struct json deleted, const struct error *err);

/* Deletes the run's family; unless `whole_family`, only if that is the run alone. Fails with
 * `family_busy` or `has_family`. Calls `done` once, after it has returned. */
void retention_delete(struct retention *retention, const char *run, bool whole_family,
                      retention_done *done, void *arg);

/* All borrowed. */
struct retention_parts {
    struct event_base *base;
    struct store *store;
    struct blobs *blobs;
    struct runner *runner;
    struct json corpora;    /* As in catalog.h. Their blobs are kept. */
    int64_t retention_days; /* Or 0. */
    bool paused;            /* Nothing is done unasked. */
    bool sweeps_all;        /* The first sweep takes strays however many they are. */
};

struct retention *retention_new(const struct retention_parts *parts);
/* Completes outstanding deletions. Accepts NULL. */
void retention_free(struct retention *retention);
