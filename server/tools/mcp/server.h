/* One configured MCP server, and its tools. */
#pragma once

#include "server/tools/kind.h"

struct mcp_server;

extern const struct tool_kind mcp_tool_kind;

/* Nothing is started yet. */
struct mcp_server *mcp_server_new(struct event_base *base, struct http_client *http,
                                  const char *name, struct json config, struct error *err);
void mcp_server_free(struct mcp_server *server);

/* Shares the other's process and sessions, if it has the same name, settings and secrets. */
void mcp_server_take_over(struct mcp_server *server, const struct mcp_server *earlier);

/* Asks for the list of tools. The caller runs the loop until mcp_server_is_listing() is false. */
void mcp_server_list(struct mcp_server *server, struct oauth *oauth);
bool mcp_server_is_listing(const struct mcp_server *server);
/* Adds the listed tools. If the listing failed, it is tried again until it succeeds; the tools are
 * added then, and tools_announce() is called. */
void mcp_server_offer(struct mcp_server *server, struct tools *tools);
/* Writes this server's member of tools_servers(). */
void mcp_server_summarize(const struct mcp_server *server, struct buf *summary);
