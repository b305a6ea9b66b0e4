/* The only ways in which the browser finds runs, so the one place to say which a caller may see. */
#pragma once

#include "server/http/auth.h"
#include "server/journal/record.h"
#include "server/views/view.h"

/* Fails with `not_found`. */
int access_run(struct db *db, const struct caller *caller, const char *id, struct error *err);
struct record *access_record(struct db *db, const struct caller *caller, const char *id,
                             struct error *err);
int access_view(struct db *db, const struct caller *caller, view_function *view,
                struct view_query query, struct buf *out, struct error *err);
