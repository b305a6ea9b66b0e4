/*
 * Carries out batches of retries. All that a batch knows is in the database, and starting a retry
 * twice gives the same run, so a batch goes on after a crash. All on the event loop.
 */
#pragma once

#include "server/runner/runner.h"

struct event_base;
struct retries;
struct store;

/* Takes up the batches that an earlier process left running. Borrows all three. */
struct retries *retries_new(struct event_base *base, struct store *store, struct runner *runner);
/* Before the runner is freed. What is under way frees itself when it completes. Accepts NULL. */
void retries_free(struct retries *retries);

/* `batch` is as view_retry_batch() or, for a forecast, view_retry_plan() gives it. Its bytes may be
 * taken. */
typedef void retries_done(void *arg, struct buf *batch, const struct error *err);

/* Makes a batch, or finds the one that the same request made. Copies the request's `body`,
 * `author` and `project`. Calls `done` once, after it has returned. */
void retries_start(struct retries *retries, const struct run_request *request, retries_done *done,
                   void *arg);
/* The same, but only forecasts. */
void retries_forecast(struct retries *retries, const struct run_request *request,
                      retries_done *done, void *arg);
