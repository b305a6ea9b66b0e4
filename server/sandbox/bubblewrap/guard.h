/*
 * Kills sandboxes that are still starting when the server dies.
 *
 * bwrap's --die-with-parent holds only once a sandbox is set up; if its first process dies before
 * then, the second waits for it for ever. So every bwrap starts in the process group of a guard,
 * which kills that group when a pipe from the server ends. A child keeps the pipe open until it
 * has joined the group, so none is missed.
 */
#pragma once

#include "server/sandbox/bubblewrap/process.h"

struct guard {
    struct process process; /* Its pid is the group's id. */
    int lifeline;
};

#define NO_GUARD ((struct guard){.process = NO_PROCESS, .lifeline = -1})

int guard_start(struct guard *guard, struct error *err);
/* Accepts NO_GUARD. */
void guard_stop(struct guard *guard);
