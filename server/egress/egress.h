/* Sends the HTTP requests of sandboxes. All on the event loop. */
#pragma once

#include "server/policy/tool_outcome.h"

struct credentials;
struct egress;
struct egress_call;
struct event_base;
struct offload;

/* `ceiling` is today's allow_hosts, and is borrowed. `secrets` is the configuration's object of
 * that name, or absent. */
struct egress *egress_new(struct event_base *base, struct json ceiling, struct json secrets,
                          struct error *err);
/* Every call must be done or cancelled, and its pool drained. */
void egress_free(struct egress *egress);
/* Whether a call, even a cancelled one, still uses it. */
bool egress_is_busy(const struct egress *egress);
/* As vault_describe(). */
struct json egress_secrets(const struct egress *egress);

/* Like tool_start(), for a call that exchange_check() has passed. An address that may not be
 * reached fails with ERR_FORBIDDEN. No secret is in the outcome. */
struct egress_call *egress_start(struct egress *egress, struct offload *pool, const char *project,
                                 struct json target, struct json arguments, const char *effect_id,
                                 const struct credentials *credentials, tool_done *done, void *arg);
/* No callback follows. Not to be called from `done`. */
void egress_cancel(struct egress_call *call);
