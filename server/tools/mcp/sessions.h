/* The conversations with one MCP server: one for each set of credentials that its headers take, so
 * that no session is shared between two. */
#pragma once

#include "server/tools/mcp/client.h"

struct mcp_sessions;

/* Takes `first`, which is the only one if the headers take no credential. */
struct mcp_sessions *mcp_sessions_new(struct event_base *base, struct mcp_client *first);
/* One more holder, which calls mcp_sessions_free() too. */
struct mcp_sessions *mcp_sessions_hold(struct mcp_sessions *sessions);
/* Accepts NULL. */
void mcp_sessions_free(struct mcp_sessions *sessions);

/* The client for calls with these credentials, or else for listing tools. It lasts while it has a
 * request. */
struct mcp_client *mcp_sessions_client(struct mcp_sessions *sessions,
                                       const struct credentials *credentials, bool lists);
