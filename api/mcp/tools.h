/* The tools that a project offers an MCP client. Their fixed texts are in tools.json. */
#pragma once

#include "server/views/view.h"

/* What a model should know of the server as a whole, as a JSON string. */
struct json mcp_instructions(void);

/* Writes the "agent" of a new Python session: the stored one that `name` names, or with NULL one
 * that has every tool of the catalog. */
void mcp_put_python_agent(struct buf *out, const char *key, const char *name,
                          const struct catalog *catalog);

/* Adds the members of a tools/list result. Takes `cursor`, and as `agent` the name above. */
view_function mcp_put_tools;
