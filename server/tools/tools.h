/* The tools that the operator configured, and sending one call to one. All on the event loop. */
#pragma once

#include "base/json/json.h"
#include "server/policy/tool_outcome.h"

#define TOOL_MAX_SOURCE ((size_t)256 << 10)

struct credentials;
struct event_base;
struct http_client;
struct oauth;
struct offload;
struct tool_call;
struct tools;

struct tool_inspector {
    /* Writes the {"description", "parameters"} of a Python tool. `source` is a JSON string. */
    int (*inspect)(void *arg, const char *name, struct json source, struct buf *found,
                   struct error *err);
    void *arg;
};

/* `config` is the configuration's "tools" object, or absent, and is borrowed. Blocks while it
 * reads the documents of `openapi` entries. */
struct tools *tools_new(struct http_client *client, struct json config, struct error *err);
/* The same for "mcp_servers". None is started yet. */
int tools_add_servers(struct tools *tools, struct event_base *base, struct json config,
                      struct error *err);
/* Runs the loop until every tool is defined. Call once, before serving and before the functions
 * that describe or call. An MCP server that fails is logged and tried again, and is no error.
 * `oauth` is borrowed, for listing a server's tools. A server that `earlier` has with the same
 * settings keeps its process and its sessions. That may be NULL. */
int tools_discover(struct tools *tools, const struct tool_inspector *inspector, struct oauth *oauth,
                   const struct tools *earlier, struct error *err);
/* For a check without tools_discover(): runs the loop until each MCP server has listed its tools or
 * failed, after which tools_servers() says which. */
void tools_try_servers(struct tools *tools, struct oauth *oauth);
/* `grown` is called when such a server has added its tools, and what tools_describe() and
 * tools_servers() gave before is gone. No tool is ever changed or removed. NULL ends the watch. */
void tools_watch(struct tools *tools, void (*grown)(void *arg), void *arg);
/* Whether a call, even a cancelled one, still uses them. */
bool tools_are_busy(const struct tools *tools);
/* Every call must be done or cancelled, and its pool drained. */
void tools_free(struct tools *tools);
/* {NAME: {"name", "type", "description", "parameters", "effect", "idempotent", "approval"}, …}:
 * what a run pins and a model may see, so no URL and no secret. `approval` is a boolean. A tool of
 * an MCP server or an API has `server` too, and perhaps `tag`; a Python tool `source`; and one
 * under the egress policy `host`. */
struct json tools_describe(const struct tools *tools);
/* {NAME: {"tools": [NAME…], "error"}, …}, where `error` is null once it has listed its tools. An
 * `openapi` entry is among them, with `about`. */
struct json tools_servers(const struct tools *tools);
/* {NAME: {"method", "url", "server"}, …}, by which rules know a request that goes round a tool. */
struct json tools_addresses(const struct tools *tools);

/* Sends one call, once, with such of `credentials` as its headers name. None of them is in the
 * result. `effect_id` is NULL for a read. Returns NULL for an unlisted or Python tool. A large
 * result is read on `pool`, for `project`. Both are borrowed until the pool is drained, and the
 * rest is copied. `done` runs once, and never before this returns. */
struct tool_call *tool_start(struct tools *tools, struct offload *pool, const char *project,
                             const char *name, struct json arguments, const char *effect_id,
                             const struct credentials *credentials, tool_done *done, void *arg);
/* No callback follows. Not to be called from `done`. */
void tool_cancel(struct tool_call *call);
