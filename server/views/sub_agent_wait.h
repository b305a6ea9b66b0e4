/* What a run's sub-agents wait for, which its own journal does not say. */
#pragma once

#include "storage/tables/runs.h"

/* Adds "sub_agent_waiting" to the object being written, if a sub-agent of the run, at any depth,
 * waits for a decision, or else for a signal. Of several, it is the oldest run's. */
int sub_agent_wait_put(struct db *db, const struct run_row *row, struct buf *out,
                       struct error *err);
