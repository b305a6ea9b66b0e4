/* From a model's reply to the code that it proposes, by the agent's style. No I/O. */
#pragma once

#include "server/journal/record.h"

/* Opens the data of step.proposed, which follows from the step's reply. */
struct buf proposal_from_reply(const struct record *record, const struct step *step);
bool step_was_cut_short(const struct step *step);
