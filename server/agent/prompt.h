/* The text that a model reads. A run stores it, so a change here never alters an old run. No I/O.
 */
#pragma once

#include "base/json/json.h"

/* `agent` is the resolved agent: "instructions", "max_steps" and "policy" among others. `tools` is
 * an array of what tools_describe() lists. `runtime` is {"python", "packages"?}. */
void prompt_system(struct buf *out, struct json agent, struct json tools, struct json runtime);
/* The same for a model elsewhere, whose code comes as the steps of an interactive run. */
void prompt_sandbox(struct buf *out, struct json agent, struct json tools, struct json runtime);

/* `task` is a string, and `variables` an object or absent. Large values are only described. */
void prompt_task(struct buf *out, struct json task, struct json variables);

/* Follows the task. `inputs` is an array of {"path", "size"}, or absent; a long one is cut. */
void prompt_inputs(struct buf *out, struct json inputs);

struct observation {
    /* The data of the step's `step.finished` event: "stdout", "stderr", "result_text", "error"
     * (null, or "code", "message" and perhaps "traceback") and "killed" (the sandbox was lost, and
     * this step's variables and files with it). A reply without code has the code `no_code`,
     * or `reply_cut_short` if it hit its token limit. "notice" is from prompt_state(). */
    struct json outcome;
    /* The step's writes that took place: an array of {"target", "arguments", "result"?}, or absent.
     */
    struct json writes;
    struct json reused, in_doubt; /* Likewise those that a record answered, and those in doubt. */
    struct json waited;           /* Likewise the sleeps and waits for signals that were over. */
    int steps_left;
    bool has_vision;
    const char *verdict;  /* What became of the step's final answer, if it gave one; or NULL. */
    struct json diff;     /* A string, if the code that ran was not the model's own. */
    struct json comments; /* An array of what reviewers said when they let something through. */
    struct json rejected; /* The calls that they or a rule refused: [{"target", "error"}]. */
    struct json recorded_results; /* From calling_put_results(), if the step gave none itself. */
};

/* Asks for the code with its syntax error mended. Both are strings. */
void prompt_repair(struct buf *out, struct json code, struct json problem);

/* Says what a resume has not brought back. Both are arrays of strings, or absent. Adds nothing if
 * they are empty. */
void prompt_state(struct buf *out, struct json lost, struct json changed);

/* Takes those members of an observation. Each line ends with a newline. */
void prompt_writes(struct buf *out, struct json reused, struct json in_doubt);
/* The part of an observation that is not what the step printed or gave. */
void prompt_notes(struct buf *out, const struct observation *observation);
/* What a step printed or gave, and those notes, for a model elsewhere. Bounded likewise. */
void prompt_outcome(struct buf *out, const struct observation *observation);
/* What the model is told after a step. Bounded, whatever the step printed. */
void prompt_observation(struct buf *out, const struct observation *observation);
