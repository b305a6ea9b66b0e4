/* What the routes keep in memory about a project, when it comes to this server or leaves it. */
#pragma once

#include "api/api.h"

/* For a shared store. Borrows `api`, which has its cluster. */
struct handover *handover_new(struct api *api);
/* Before the runner is freed. Both accept NULL. */
void handover_stop(struct handover *handover);
/* After the cluster and the store have gone. */
void handover_free(struct handover *handover);
