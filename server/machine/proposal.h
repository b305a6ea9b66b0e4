/* From a model's reply to the code that it proposes, by the agent's style. No I/O. */
#pragma once

#include "server/journal/record.h"
#include "server/policy/model_reply.h"

/* Opens the data of step.proposed, which follows from the step's reply. */
struct buf proposal_from_reply(const struct record *record, const struct step *step);
bool step_was_cut_short(const struct step *step);
bool step_was_unfinished(const struct step *step);
/* Writes the answer that a run out of steps was given, in words or by a call; or nothing. */
void proposal_put_best_effort(struct buf *answer, const struct record *record,
                              const struct model_reply *reply, bool cut_short);
