/* A thread that does blocking jobs in order, so that the event loop does not. */
#pragma once

#include "base/error.h"

struct event_base;
struct jobs;

/* For each job, `work` runs on the thread, and then `done` on the loop. */
struct jobs *jobs_new(struct event_base *base, void (*work)(void *job), void (*done)(void *job),
                      struct error *err);
void jobs_add(struct jobs *jobs, void *job);
/* Waits for the work of every job and calls its `done`, which must not add to these jobs. */
void jobs_finish(struct jobs *jobs);
/* Finishes the jobs and ends the thread. Accepts NULL. */
void jobs_free(struct jobs *jobs);
