/*
 * A machine's whole surroundings, in memory and driven by a seed: the disk, the model, the sandbox,
 * the tools and an honest operator. It checks the machine's promises as it goes.
 */
#pragma once

#include "server/request/origin.h"
#include "tests/unit/server/runner/sim_mail.h"
#include "tests/unit/server/runner/sim_worker.h"

/* What outlives a crash and is shared by a family. */
struct crash_outside {
    const struct sim_program *program;
    uint64_t seed;
    int64_t now;
    int writes[SIM_WRITES];         /* How often each took place. */
    char keys[SIM_WRITES][ID_SIZE]; /* Under which effect id. */
    int model_requests, tool_requests;
    int crashes, losses, doubts, approvals, resends;
    bool approves;            /* Otherwise the operator cancels a run that asks. */
    bool sends_mail, cancels; /* The run's caller does, at any moment. */
    struct sim_mail mail;
};

/*
 * Makes a run and takes it to its end, crashing when `crash_at` events are durable (0 for never),
 * and perhaps again later. Returns the run as the disk has it, for the caller to free.
 */
struct record *crash_run(struct crash_outside *outside, origin_function *make, struct json body,
                         const struct record *source, int64_t crash_at);
