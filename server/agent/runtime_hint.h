/* Names the runtime that has a module which a step could not import. No I/O. */
#pragma once

#include "server/policy/catalog.h"

/* Starts what is added. It depends on today's configuration, so a replay does not compare it. */
#define RUNTIME_HINT_START ". Another runtime has it"

/* `message` is that of a `missing_dependency` error, and `current` names the run's runtime. Adds to
 * the message if the recipe of another of the project's runtimes lists the module's package. */
void runtime_hint_add(struct buf *message, const struct catalog *catalog, struct json current);
