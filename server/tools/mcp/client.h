/* The conversation with one MCP server: the handshake of either revision, deadlines, and starting
 * again after a failure. A request that the server may have acted on is sent again only with
 * the state that the server gave for that. */
#pragma once

#include "server/tools/mcp/link.h"

struct mcp_client;
struct mcp_request;

/* Copied, but for `method`, a literal, and `schema`, which must outlive the request. */
struct mcp_ask {
    const char *method;
    struct json params; /* An object on one line. */
    struct json schema;
    const char *effect_id;
    int64_t timeout_ms; /* With any wait for a handshake. */
};

/* Reads the transport's fields of `config`. Nothing is started until the first request.
 * `patience_ms` bounds a handshake, and the check of a server that left a request unanswered. */
struct mcp_client *mcp_client_new(struct event_base *base, struct http_client *http,
                                  struct json config, const char *path, int64_t patience_ms,
                                  struct error *err);
/* Another conversation with the same server, as mcp_transport.copy has it. */
struct mcp_client *mcp_client_copy(const struct mcp_client *first,
                                   const struct credentials *credentials, bool lists);
/* Every request must be done or cancelled. */
void mcp_client_free(struct mcp_client *client);
/* May be added to until the first request. */
struct secrets *mcp_client_secrets(const struct mcp_client *client);
/* NULL for a server on stdio. */
const struct endpoint *mcp_client_endpoint(const struct mcp_client *client);
bool mcp_client_is_idle(const struct mcp_client *client);

/* `done` runs once, and never before this returns. */
struct mcp_request *mcp_request_start(struct mcp_client *client, const struct mcp_ask *ask,
                                      mcp_replied *done, void *arg);
/* No callback follows. */
void mcp_request_cancel(struct mcp_request *request);

/* Why a reply has no result, without secrets. The caller frees it. */
char *mcp_reply_fault(const struct mcp_client *client, const struct mcp_reply *reply);
