/* Threads for work that would block the event loop. Call everything here on the loop. */
#pragma once

#include "base/error.h"

#include <stdbool.h>
#include <stddef.h>

#define OFFLOAD_MIN_BYTES ((size_t)64 << 10)

struct event_base;
struct offload;

/* Runs off the loop, so it touches only what `arg` alone owns. */
typedef int offload_job(void *arg, struct error *err);
/* Runs once on the loop, never before the call that queued the job returns. May be NULL. */
typedef void offload_done(void *arg, const struct error *err);

struct offload *offload_new(struct event_base *base, int threads, struct error *err);
/* Drains first. */
void offload_free(struct offload *pool);

/* Projects share the threads as base/fair_queue.h says: one fills half of them at most. `project`
 * is copied, and is NULL for the server's own work. Long work should go in short jobs. */
void offload_run(struct offload *pool, const char *project, offload_job *job, offload_done *done,
                 void *arg);
/* The same for work that grows with `bytes`. Up to OFFLOAD_MIN_BYTES, or with a NULL pool, the job
 * and `done` run before this returns. */
void offload_if_large(struct offload *pool, const char *project, size_t bytes, offload_job *job,
                      offload_done *done, void *arg);
/* Waits until every queued job, and any that its completion queues, has completed. Returns whether
 * there was one. Accepts NULL. */
bool offload_drain(struct offload *pool);
