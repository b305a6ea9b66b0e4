/* Taking parts of one run's journal into another's, marked "source": "journal". No I/O. */
#pragma once

#include "server/journal/record.h"

/* Each adds what `to` lacks, so that a copy cut by a crash can be finished. */

/* The step up to its execution: message, reply, proposal, review, start and clock readings. */
void copy_step_opening(struct record *to, const struct step *step, int64_t at);
/* The call's request and outcome, in the last step of `to`. Returns the copy. */
struct call *copy_call(struct record *to, const struct call *call, int64_t at);
/* All of a finished step of `from`. */
void copy_step(struct record *to, const struct record *from, const struct step *step, int64_t at);
/* What the model was told after the step, if it was told anything. */
void copy_observation(struct record *to, const struct step *step, int64_t at);
