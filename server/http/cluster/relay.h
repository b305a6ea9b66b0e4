/*
 * One sending of a request to another server, and its reply passed back as fast as the client takes
 * it. For use within server/http/cluster/.
 */
#pragma once

#include "server/http/cluster/peers.h"

/* Runs once, if no part of a reply has gone to the client, and gives the request back. The relay
 * has been freed. Unless it `may_have_acted`, the other server surely did nothing. */
typedef void relay_failed(void *arg, bool may_have_acted, const struct error *err);

/* Takes the request, whose client is still there. Unless `failed` runs, it frees the request in the
 * end, and itself with it; but neither before this returns. */
struct relay *relay_start(struct event_base *base, struct peers *peers, const struct peer *holder,
                          struct request *request, relay_failed *failed, void *arg);
/* Where it went. */
const char *relay_url(const struct relay *relay);
bool relay_was_sent(const struct relay *relay);
/* For how long the other server has sent nothing, though there was room for more. */
int64_t relay_silence_ms(const struct relay *relay);
/* Ends it as if the connection to the other server had broken. */
void relay_abandon(struct relay *relay, const struct error *why);
/* Asks the other server to let the request go, as it would if it were stopping itself. */
void relay_let_go(struct relay *relay);
