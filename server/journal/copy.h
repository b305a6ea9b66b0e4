/* Taking parts of one run's journal into another's, marked "source": "journal". No I/O. */
#pragma once

#include "server/journal/record.h"

/* Where copies go. Once `to` has refused one, `err.code` is set and no more are made. */
struct copier {
    struct record *to;
    int64_t at;
    struct error err;
};

/* Each adds what `to` lacks, so that a copy cut by a crash can be finished. */

/* The step up to its execution: message, reply, proposal, review, start and clock readings. */
void copy_step_opening(struct copier *copier, const struct step *step);
/* The call's request and outcome, in the last step of `to`. */
void copy_call(struct copier *copier, const struct call *call);
/* What the step said of replies that the code did not wait for. Its calls must have been copied. */
void copy_notices(struct copier *copier, const struct record *from, const struct step *step);
/* All of a finished step of `from`. */
void copy_step(struct copier *copier, const struct record *from, const struct step *step);
/* What the model was told after the step, if it was told anything. */
void copy_observation(struct copier *copier, const struct step *step);

/* These two are for a new fork or replay, whose own steps begin at `from_step`. What `from` had
 * from that step on, or never had, is unread in the copy. */
void copy_messages(struct copier *copier, const struct record *from, int from_step);
/* With its callbacks, and the waits that the copy need not sit through again. */
void copy_signals(struct copier *copier, const struct record *from, int from_step);
