/* POST /mcp: Reprise as an MCP server. See docs/reference/api/mcp-server.md. */
#pragma once

#include "api/api.h"

route_handler mcp_post;
route_error_extra mcp_error_extra;

/* After the listener has been freed, and before the runner is. Runs go on at the next start. */
void mcp_calls_end(struct api *api);
/* Forgets the project's calls that have no client, as a restart would. Returns whether none is
 * left: the next holder must find the row of each delivered reply gone. */
bool mcp_calls_leave(struct api *api, const char *project);
