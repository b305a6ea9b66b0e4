/* Where the writes that a trial would have made differ from those of its original. */
#pragma once

#include "server/views/view.h"

/* {"of", "writes": {"same", "changed", "added", "missing"}, "reads": {"recorded", "live",
 * "withheld"}, "differences"}. Reads whole journals. Fails with `not_a_trial`, or
 * `run_not_finished`. */
view_function view_trial;
