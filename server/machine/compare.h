/* Telling whether two executions of a step did the same. No I/O. */
#pragma once

#include "base/json/json.h"

struct difference {
    const char *field; /* NULL if there is none. */
    struct json recorded, replayed;
};

/* Appends the text with each object address, the digits of " at 0x7f…", taken out. */
void compare_mask_addresses(struct buf *out, struct json value);
/* Whether a traceback or a warning in it names the worker's files, which differ between releases.
 */
bool compare_has_worker_frames(struct json value);
/* Whether two calls' arguments differ in nothing but such frames and addresses. */
bool compare_arguments_alike(struct json recorded, struct json made);
/* Whether one step raised or gave the final answer, and the other did not, or raised otherwise.
 * Both take the data of step.finished events. */
struct difference compare_outcome(struct json recorded, struct json replayed);
/* The same for what was printed, the result and the error's text. */
struct difference compare_output(struct json recorded, struct json replayed);
/* The files that were captured, which only a replay does again. */
struct difference compare_artifacts(struct json recorded, struct json replayed);
/* Writes {"step", "field", "recorded", "replayed"}, with long values cut to where they part. */
void difference_write(struct buf *out, const char *key, int step, const struct difference *found);
