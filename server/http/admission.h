/*
 * What a request with a key passes before its handler: the project's rate limit, and the ownership
 * of every id in its path. A request is then known here until it is answered, so that revoking
 * its key can end it. All on the event loop.
 */
#pragma once

#include "server/http/request.h"
#include "storage/store.h"

struct admission;

/* Borrows the store and the projects of `auth`. */
struct admission *admission_new(const struct auth *auth);
/* Once every request has been answered. Accepts NULL. */
void admission_free(struct admission *admission);

/* Takes one request from the project's allowance, or fails with `rate_limited`. */
int admission_charge(struct admission *admission, struct request *request, struct error *err);
/* Refuses with `not_found` if the path names a run or an artifact outside the caller's project.
 * `done` gets the request, perhaps before this returns. The client may have left by then. */
void admission_grant(struct admission *admission, struct request *request, store_done *done);
/* Ends the requests of the key with that digest: a stream stops, and any other gets a 401. */
void admission_revoke(struct admission *admission, const char *digest);
