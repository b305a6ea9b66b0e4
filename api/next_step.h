/* Running one step in an interactive run, when the run is ready for one, and following it. */
#pragma once

#include "api/api.h"

struct credentials;
struct next_step;

/* Runs off the loop. `outcome` is the data of the step's `step.finished`, and `notice` what the run
 * has to tell its caller, or "". */
typedef void next_step_render(struct buf *out, struct json outcome, const char *notice);

struct next_step_handlers {
    /* The run has taken the code as the step of that number. */
    void (*accepted)(void *arg, int number);
    /* The data of one of its `live.output` events; see docs/reference/api/streams.md. */
    void (*output)(void *arg, struct json data);
    /* It waits for someone else. `why` is a `run_waiting` error, with the link to decide at; or
     * NULL once that wait is over. */
    void (*waiting)(void *arg, const struct error *why);
    /* Last, and the step is freed after it. `rendered` may be taken. Fails with `run_waiting` if an
     * earlier step waits for someone else, and with `run_ended`. */
    void (*done)(void *arg, struct buf *rendered, const struct error *err);
};

/* Only `handlers` and `arg` are borrowed. */
struct next_step_order {
    const struct caller *caller;
    const char *run;
    const char *origin; /* By which the caller reaches the server, for links. */
    next_step_render *render;
    const struct next_step_handlers *handlers;
    void *arg;
    const struct credentials *credentials; /* Their masks are taken off the outcome. */
    struct json masks;                     /* Those in the code. */
    /* It asks no step to yield, and stays in line while an earlier one waits for someone else. */
    bool is_patient;
};

/* The decision to run that code, less its id. The work grows with the code. */
struct buf next_step_decision(const struct buf *code);
/* Takes the decision. No handler runs before this returns. Those that wait for one run go in
 * the order of their starts. */
struct next_step *next_step_start(struct api *api, const struct next_step_order *order,
                                  struct buf *decision);
/* As next_step_leave(), but kills the step if the run has taken it, unless it is waiting. */
void next_step_interrupt(struct next_step *step);
/* No handler follows. A step that the run has taken goes on. Not from a handler. Accepts NULL. */
void next_step_leave(struct next_step *step);
