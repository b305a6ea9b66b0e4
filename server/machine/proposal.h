/* From a model's reply to the code that it proposes, by the agent's style. No I/O. */
#pragma once

#include "server/journal/record.h"

/* Writes the members of step.proposed that follow from the step's reply. */
void proposal_from_reply(struct buf *data, const struct record *record, const struct step *step);
bool step_was_cut_short(const struct step *step);
