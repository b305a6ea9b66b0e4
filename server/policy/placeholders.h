/* What code holds in place of a secret, and where in a request it may stand. */
#pragma once

#include "server/policy/exchange.h"

#define PLACEHOLDER_LEAD "reprise_secret_"
#define BASIC "Basic "

/* Depends on the name alone, and needs no escaping anywhere. The caller frees it. */
char *placeholder_of(const char *name);
/* The name whose placeholder `text` starts with, for the caller to free; or NULL. */
char *placeholder_name(const char *text);
/* Succeeds if every placeholder in the request is among the names `granted`, and stands where its
 * value may go. `described` is from vault_describe(). */
int placeholders_check(struct json described, struct json granted, const struct exchange *exchange,
                       struct error *err);
/* The "user:password" of Basic credentials, for the caller to free; NULL for any other value. */
char *basic_credentials(const char *value);
