/*
 * What a request passes first where servers share a database: it is served here if this server
 * holds its project, forwarded if another does, and kept waiting for a while if none does. One that
 * has been forwarded is never forwarded again. All on the event loop.
 */
#pragma once

#include "server/http/router.h"

struct cluster;
struct event_base;

/* Borrows all but `secret`, which is the same on every server. `auth` has its `access`. */
struct gateway *gateway_new(struct event_base *base, struct cluster *cluster,
                            const struct route_table *tables, const struct auth *auth,
                            const char *secret);
/* After the listener, the cluster and the store have gone. Accepts NULL. */
void gateway_free(struct gateway *gateway);
/* Whether it is forwarding a request that would fail if this server stopped. Accepts NULL. */
bool gateway_is_needed(const struct gateway *gateway);

/* The rest is for server/http/. */

/* For a new request. Returns false, having answered it, if it is not for the router. */
bool gateway_receive(struct gateway *gateway, struct request *request);
/* For a request whose route has been sought and whose caller has been identified, unless there is
 * a `refusal`. Returns false if it has taken the request, which it may later dispatch again. */
bool gateway_admits(struct request *request, const struct error *refusal);
/* Notes that the request only reads the database, and so may outlast its project's lease. */
void gateway_detach(struct request *request);
/* As request_confirm() and request_confirm_hangup(), for a request that `is_from_peer`. */
void gateway_confirm(const struct request *request, delivery_done *done, void *arg);
/* For a request that is being freed. */
void gateway_forget(struct request *request);

/* The server is stopping: forwarded requests are let go, and no request waits for a holder any
 * more. Calls `changed` whenever gateway_is_quiet() becomes true. */
void gateway_drain(struct gateway *gateway, void (*changed)(void *arg), void *arg);
/* Whether it owes no word to another server. */
bool gateway_is_quiet(const struct gateway *gateway);
/* Once every connection has closed. */
void gateway_close(struct gateway *gateway);
