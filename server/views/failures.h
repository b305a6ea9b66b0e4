/* Open failures as the API shows them: {"cause", "count", "first_at", "last_at", "runs"}. */
#pragma once

#include "server/views/view.h"
#include "storage/tables/failures.h"

/* A page of groups, largest first. `cause`, `agent`, `created` and metadata in `body` narrow it. */
view_function view_failures;
/* Call in a store_write() job. Takes `author` and a `body` of {"filter", "note", "last_at"}. */
view_function dismissals_add;

/* Reads a request's "filter". The result borrows `given`; failure_filter_free() it in any case. */
int failure_filter_read(struct json given, const char *project, struct failure_filter *filter,
                        struct error *err);
void failure_filter_free(struct failure_filter *filter);
#define scoped_failure_filter __attribute__((cleanup(failure_filter_free)))
