/* A server's catalog and a run's first events, built by hand so that tests link only the machine.
 */
#pragma once

#include "server/machine/machine.h"

#define RUN_ID "run_00000000000000000000000000"

/* Has the model "default", the read `lookup` and the write `charge`. */
struct catalog test_catalog(void);
/* A run with those tools and the sub-agent `helper`. `members` are the rest of its run.created,
 * from "kind" on. The caller frees it. */
struct record *test_record(const char *members);
