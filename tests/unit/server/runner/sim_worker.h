/* Generated programs, and a worker that runs them by the protocol of
 * docs/contributing/worker-protocol.md. */
#pragma once

#include "base/json/json.h"

#define SIM_STEPS 5
#define SIM_THREADS 3
#define SIM_CALLS 3
#define SIM_WRITES (SIM_STEPS * SIM_THREADS * SIM_CALLS)

enum sim_ending {
    SIM_RETURNS,
    SIM_RAISES,
    SIM_HANGS
};

struct sim_call {
    const char *target; /* NULL ends a thread. "helper" is a sub-agent, whose task is `name`. */
    int name;           /* Below SIM_WRITES. A step that retries a killed one repeats its names. */
};

struct sim_step {
    struct sim_call threads[SIM_THREADS][SIM_CALLS + 1];
    bool reads_clock; /* The reading goes into every call's arguments. */
    enum sim_ending ending;
};

/* The code of step N is the text of N. The last step gives the final answer, and so does any
 * after it. */
struct sim_program {
    int step_count;
    struct sim_step steps[SIM_STEPS];
    int number;    /* Goes into every call. */
    bool restless; /* Its worker never says that it is idle. */
};

void sim_program_generate(struct sim_program *program, uint64_t *seed);
/* Makes sleeps and waits for signals of about half its calls. */
void sim_program_add_waits(struct sim_program *program, uint64_t *seed);
bool sim_call_waits(const struct sim_call *call);

/* `{0}` with a program is a fresh one. */
struct sim_worker {
    const struct sim_program *program;
    int64_t state; /* Depends on every result so far, and goes into every call. */
    int step;      /* 0 between steps. */
    bool saves;    /* It takes checkpoints, of which some fail and some cannot be restored. */
    bool frozen, asked_to_save;
    const char *owed; /* The type of the frame that it has to send between steps, or NULL. */
    int64_t clock, gained;
    bool clock_is_new;
    int position[SIM_THREADS];
    bool blocked[SIM_THREADS];
    int signals[SIM_THREADS][SIM_CALLS]; /* What each call was given, or 0. */
    int64_t probe;
};

void sim_worker_receive(struct sim_worker *worker, struct json frame, int64_t now);
/* Writes the next frame of a thread chosen at random. Returns false if all are blocked. */
bool sim_worker_speak(struct sim_worker *worker, uint64_t *seed, struct buf *frame);
