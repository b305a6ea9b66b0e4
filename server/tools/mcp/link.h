/* How JSON-RPC messages reach an MCP server. No callback runs before its `send` returns. */
#pragma once

#include "base/io/endpoint.h"
#include "server/egress/credentials.h"
#include "server/tools/tools.h"

#define MCP_CURRENT "2026-07-28"
#define MCP_EARLIER "2025-11-25"
#define MCP_MAX_MESSAGE ((size_t)16 << 20)

/* The fields that every server has, for a transport's own fields_check(). */
#define MCP_COMMON_FIELDS                                                            \
    "timeout_seconds", "start_timeout_seconds", "tools", "excluded_tools", "prefix", \
        "trust_read_only_hint", "overrides"

/* Borrowed until `send` returns. */
struct mcp_message {
    struct json body;      /* On one line. */
    int64_t id;            /* 0 if no answer is expected. */
    const char *version;   /* NULL until one is agreed. */
    struct json schema;    /* Of the tool that is called, as the server gave it. */
    const char *effect_id; /* NULL unless it is a write. */
};

/* Borrowed until the callback returns. */
struct mcp_reply {
    struct json message; /* Has "result" or "error". If it is absent, `error` says why. */
    struct error error;
    bool in_doubt;   /* There is no result, and the server may have acted. */
    int http_status; /* Of a reply that was no success, or 0. */
    bool stale;      /* The server refused it because it no longer knows the session. */
};

/* The exchange is freed when this returns. */
typedef void mcp_replied(void *arg, const struct mcp_reply *reply);

struct mcp_link_parts {
    struct event_base *base;
    struct http_client *client;
    /* What was agreed in the handshake is gone. Runs before the open exchanges fail. */
    void (*lost)(void *arg);
    void *arg;
};

struct mcp_transport {
    /* Reads the fields of this transport, and refuses unknown ones. Returns the link's state. */
    void *(*open)(const struct mcp_link_parts *parts, struct json config, const char *path,
                  struct error *err);
    /* Every exchange with a `done` must be over or cancelled. */
    void (*close)(void *link);
    /* Starts the server if need be. With a NULL `done`, the link keeps the exchange to itself. */
    void *(*send)(void *link, const struct mcp_message *message, mcp_replied *done, void *arg);
    void (*cancel)(void *exchange);
    /* Gives up the process or the session. Open exchanges may fail before this returns. */
    void (*reset)(void *link);
    struct secrets *(*secrets)(void *link);
    /* These two are NULL for a transport that takes no credential. A copy has no session yet, and
     * sends those that it is given; if it `lists`, also the headers that are only for that. */
    const struct endpoint *(*endpoint)(const void *link);
    void *(*copy)(const void *link, const struct mcp_link_parts *parts,
                  const struct credentials *credentials, bool lists);
};

extern const struct mcp_transport mcp_http_transport, mcp_stdio_transport;

/* Whether `message` answers a request, rather than making one. */
bool mcp_is_response(struct json message);
/* Absent if `response` is an error. */
struct json mcp_result(struct json response);
/* Whether `response` is an error that may have come after the server began to act. */
bool mcp_broke_off(struct json response);
/* The state to send the request again with, if that is all that `response` asks for; else absent.
 */
struct json mcp_continuation(struct json response);
/* If the server's `message` is a request, writes the answer and returns true. */
bool mcp_answer_request(struct json message, struct buf *out);
