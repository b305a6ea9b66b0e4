/* The functions that an agent is granted: configured tools, built-in ones, the caller's own tools
 * and sub-agents. For agent_spec.c. */
#pragma once

#include "server/request/agent_spec.h"

/* Writes `spec->tools`, and the agent's members "tools", "bind", "caller_tools" and "agents". */
int agent_tools_resolve(struct json request, const struct catalog *catalog, struct agent_spec *spec,
                        struct error *err);
/* Fails with `code`, listing the names that the object `offered` has. */
int agent_unknown_name(const char *code, const char *key, const char *name, struct json offered,
                       struct error *err);
