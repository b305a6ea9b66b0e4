/* Batches of retries as the API shows them. server/jobs/retries.h carries them out. */
#pragma once

#include "server/views/view.h"

#define MAX_BATCH_RUNS 5000

/* The runs that a batch with this body would have, and what their retries would do about writes.
 * Reads their whole journals. */
view_function view_retry_plan;
/* Stores the batch that was planned for the query's body, unless the same request has one that is
 * running, or had one and there is nothing more to retry. Gives that batch. For a write job. */
int retry_batch_create(struct db *db, const struct view_query *query, struct json plan,
                       struct buf *out, struct error *err);

/* For these three, the query's `run` is a batch's id. */
view_function view_retry_batch;
/* A page of its runs: those with the query's `status`, or all. */
view_function view_retry_batch_runs;
/* For a write job. Gives the batch. */
view_function retry_batch_cancel;
/* A page of batches, newest first. */
view_function view_retry_batches;

/* Why a run is skipped, as the API shows it. */
void retry_put_error(struct buf *out, const char *key, const struct error *err);
