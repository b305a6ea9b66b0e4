/* From a URL to a connection of libpq's. No error here quotes the URL, which may hold a password.
 */
#pragma once

#include "base/error.h"

#include <libpq-fe.h>

/* Refuses what libpq cannot read, or would read with part of a password as something else. */
int pg_url_check(const char *url, struct error *err);
/* After that check. Blocks for at most `connect_timeout` for each address. The connection itself
 * does not block. Fails with `database_unavailable`. */
PGconn *pg_url_connect(const char *url, struct error *err);
