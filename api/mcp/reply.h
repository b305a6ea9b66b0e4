/* The way back to the client of one tools/call: a plain reply, or a stream if it wants progress. */
#pragma once

#include "api/api.h"
#include "api/mcp/message.h"

struct mcp_reply;

/* Takes the request. Borrows `message`. Calls `left` if the client leaves, its key is revoked,
 * the request is let go or the server stops, and the reply is then gone. Returns NULL if that time
 * has already come. */
struct mcp_reply *mcp_reply_open(struct api *api, struct request *request,
                                 const struct mcp_message *message,
                                 void (*left)(void *arg, bool by_server), void *arg);
/* Passes on what the run does from now on, as progress: of a session, only what that step does. */
void mcp_reply_follow(struct mcp_reply *reply, const char *run, int step);
/* These end the reply. The first takes the bytes of a whole response; `delivered` may be NULL. */
void mcp_reply_send(struct mcp_reply *reply, struct buf *response, delivery_done *delivered,
                    void *arg);
/* For a fault of the server's, after which the call may be sent again. */
void mcp_reply_fail(struct mcp_reply *reply, const struct error *err);
