/* PostgreSQL's errors as ours. */
#pragma once

#include "base/error.h"

#include <libpq-fe.h>

/* Returns -1 with `database_unavailable`. `cause` may have several lines. */
int pg_unavailable(struct error *err, const char *what, const char *cause);
/* Fills in `err` from a failed result. Returns whether the connection is of no more use. */
bool pg_error(const PGresult *result, struct error *err);
/* Whether a connection was refused only because the database has as many as it allows. */
bool pg_is_crowded(const struct error *err);
