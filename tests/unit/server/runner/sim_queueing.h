/* Priorities, start times and concurrency keys in the simulation. */
#pragma once

#include "tests/unit/server/runner/sim.h"

/* Adds some of the three to a request, which is a whole object. */
void sim_add_queueing(struct sim *sim, struct buf *request);
/* Checks from the journals alone, in the order of their commits, that no run started early, and
 * that two holders of a key never overlapped. Returns how often a run had to wait for a key. */
int sim_check_queueing(struct sim *sim);
