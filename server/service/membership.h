/* What this server tells the others that share its database. */
#pragma once

#include "base/error.h"

#include <stdbool.h>

#define ADVERTISE_VARIABLE "REPRISE_ADVERTISE_URL"

struct address;
struct store;

/* Fails unless it is http://HOST[:PORT] or https://HOST[:PORT]. */
int membership_check_url(const char *url, struct error *err);
/* Where others reach this server: at `advertised`, or if that is NULL, at the address that it
 * listens on. For a wildcard, that is its own end of the route to the database. Blocks. The caller
 * frees it. */
char *membership_url(struct store *store, const char *advertised, const struct address *listening,
                     bool has_tls, struct error *err);
