/* What becomes of a write. Private to this folder. */
#pragma once

#include "server/machine/internal.h"

/* The run's "writes", or absent. */
struct json writes_setting(const struct machine *machine);
/* What the run's own journal settles. Returns whether it did. */
bool judge_by_journal(struct machine *machine, struct open_call *open);
/* Acts on the answer; or returns the write in flight whose outcome must come first. */
const struct recorded_write *judge_by_ledger(struct machine *machine, struct open_call *open,
                                             const struct ledger_answer *answer);
