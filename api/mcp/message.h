/* MCP's JSON-RPC messages, in the revision without a handshake and in those with one. No I/O. */
#pragma once

#include "base/json/json.h"

#define MCP_SESSION_HEADER "Mcp-Session-Id"
#define MCP_MAX_ID 256 /* Bytes of JSON, for a request's id and for a progress token. */

enum mcp_error {
    MCP_PARSE_ERROR = -32700,
    MCP_INVALID_REQUEST = -32600,
    MCP_METHOD_NOT_FOUND = -32601,
    MCP_INVALID_PARAMS = -32602,
    MCP_INTERNAL_ERROR = -32603,
    MCP_CANCELLED = -32800,
    MCP_REFUSED = -32000, /* For what HTTP's status says. */
    MCP_RESOURCE_NOT_FOUND = -32002,
    MCP_HEADER_MISMATCH = -32020,
    MCP_UNSUPPORTED_VERSION = -32022,
};

/* Borrows the text that it was read from. */
struct mcp_message {
    struct json id; /* Absent in a notification. */
    struct json params, arguments, cursor, progress_token;
    struct json cancelled; /* The id that notifications/cancelled names. */
    char method[64];       /* "" in a response. */
    char name[256];        /* Of the tool or the resource. */
    char version[32];      /* What it states in "_meta", or else asks `initialize` for; or "". */
    bool is_stateless;     /* It states a revision in "_meta". */
};

/* Those of a request. Each may be NULL. */
struct mcp_headers {
    const char *version, *method, *name;
};

/* These return 0, or an mcp_error with `err`. After a failure, `id` is set if it could be read. */
int mcp_message_read(const char *text, size_t len, struct mcp_message *message, struct error *err);
int mcp_message_check(const struct mcp_message *message, const struct mcp_headers *headers,
                      struct error *err);

/* The revision to answer `initialize` with. */
const char *mcp_agreed_version(const struct mcp_message *message);
void mcp_put_versions(struct buf *out, const char *key);
void mcp_put_server_info(struct buf *out, const char *key);

/* Leaves the result open for its members. */
void mcp_open_result(struct buf *out, struct json id, bool is_stateless);
void mcp_close_result(struct buf *out);
/* `version` is the one that was asked for, and is read only for MCP_UNSUPPORTED_VERSION. */
void mcp_write_error(struct buf *out, struct json id, enum mcp_error code, const char *message,
                     const char *version);
void mcp_write_progress(struct buf *out, struct json token, int64_t count, const struct buf *text);
