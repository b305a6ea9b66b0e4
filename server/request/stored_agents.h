/* Agents that are stored under a name, as requests use them. */
#pragma once

#include "storage/tables/agents.h"

/* `reference` is NAME or NAME@VERSION. Fails with `not_found`. */
int stored_agent_find(struct db *db, const char *project, const char *reference,
                      agent_visitor *visit, void *arg, struct error *err);

/* Writes a request's "agent" with every stored agent that it names filled in, so that a run does
 * not depend on later versions. Writes nothing for an absent one. */
int stored_agents_expand(struct db *db, const char *project, struct json agent, struct buf *out,
                         struct error *err);
