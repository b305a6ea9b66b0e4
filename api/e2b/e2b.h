/* E2B's routes, in which a sandbox is an interactive run. See docs/reference/api/e2b.md. */
#pragma once

#include "api/api.h"

struct route_table e2b_route_table(struct api *api);

/* Ends the runs of sandboxes that have been killed or have timed out. */
struct e2b_timeouts *e2b_timeouts_new(struct store *store, struct runner *runner);
/* After a commit that made one end at that time. Both accept NULL. */
void e2b_timeouts_note(struct e2b_timeouts *timeouts, int64_t ends_at);
/* Before the runner is freed. */
void e2b_timeouts_free(struct e2b_timeouts *timeouts);
