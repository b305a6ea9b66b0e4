/* Threads for work that would block the event loop. Call everything here on the loop. */
#pragma once

#include "base/error.h"

struct event_base;
struct offload;

/* Runs off the loop, so it touches only what `arg` alone owns. */
typedef int offload_job(void *arg, struct error *err);
/* Runs once on the loop, never before the call that queued the job returns. May be NULL. */
typedef void offload_done(void *arg, const struct error *err);

struct offload *offload_new(struct event_base *base, int threads, struct error *err);
/* Drains first. */
void offload_free(struct offload *pool);

/* Jobs start in the order queued. Long work takes turns with the rest by going in short jobs. */
void offload_run(struct offload *pool, offload_job *job, offload_done *done, void *arg);
/* Waits until every queued job, and any that its completion queues, has completed. */
void offload_drain(struct offload *pool);
