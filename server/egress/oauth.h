/* The operator's OAuth clients, whose tokens are credentials of every run. All on the event loop.
 */
#pragma once

#include "server/egress/credentials.h"

struct http_client;
struct oauth;
struct oauth_wait;

/* `config` is the configuration's "oauth_clients" object, or absent. Nothing is fetched yet. */
struct oauth *oauth_new(struct http_client *http, struct json config, struct error *err);
/* Nobody may be waiting. Accepts NULL. */
void oauth_free(struct oauth *oauth);
bool oauth_is_busy(const struct oauth *oauth);

bool oauth_has(const struct oauth *oauth, const char *name);
/* Each client's token, if it has one that is not due; the caller frees the set. Its other values,
 * and the clients' secrets, are only scrubbed. `oauth` may be NULL. */
struct credentials *oauth_tokens(const struct oauth *oauth);
/* The next to ask for that client's token gets a new one, unless it already has another. */
void oauth_discard(struct oauth *oauth, const char *name, const char *rejected);

/* `token` has the one token, even if that is due at once; it is NULL with an error. */
typedef void oauth_done(void *arg, const struct credentials *token, const struct error *err);
/* Fetches the client's token, in one request for all who wait. `done` runs once, and never before
 * this returns. */
struct oauth_wait *oauth_fetch(struct oauth *oauth, const char *name, oauth_done *done, void *arg);
/* No callback follows. */
void oauth_cancel(struct oauth_wait *wait);
