/*
 * Runs as the API shows them. Each function appends one JSON document, and fails with `not_found`
 * for an unknown run. Call them in a store_read() job; view_run() also suits store_lookup().
 */
#pragma once

#include "base/clock.h"
#include "base/json/json.h"

struct catalog;
struct db;

struct view_query {
    const char *run;
    const char *project;                         /* The caller's. Lists hold only what is in it. */
    const char *author;                          /* The name of the caller's key. */
    const char *status, *kind, *family, *search; /* Filters of view_runs(); NULL for all. */
    const char *agent; /* Likewise, and so are `created`, and metadata in `body`. */
    struct time_span created;
    const char *cause, *tool, *write_outcome, *waiting_for; /* Likewise. */
    bool for_person;               /* Only the runs whose wait is a person's to decide. */
    const struct catalog *catalog; /* The project's. */
    const char *cursor; /* An earlier page's "next_cursor", or NULL. For steps, calls and events it
                           is the number of the last item already seen. */
    int limit;          /* 0 for the default. A page may end early to bound its size. */
    struct json body;   /* The request's, for the functions that say so. */
};

typedef int view_function(struct db *db, const struct view_query *query, struct buf *out,
                          struct error *err);

view_function view_run;
/* These give {"data": […], "next_cursor"}. Runs come newest first. listing.h has the rest. */
view_function view_runs;
view_function view_artifacts;
/* What a run created with this body would be granted and told. */
view_function view_run_plan;
/* Which recorded writes a fork with this body would keep or could reuse. */
view_function view_fork_plan;
/* What the rules in this body would have done to the calls of the latest runs. */
view_function view_rules_test;
