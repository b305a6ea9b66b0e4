/* The ways in which a route answers later. */
#pragma once

#include "api/api.h"
#include "server/runner/runner.h"
#include "server/views/view.h"

struct run_reply;

/* Prepares to answer with a run, after the request's ?wait. Takes the request, unless it fails. */
struct run_reply *run_reply_new(struct api *api, struct request *request, int status,
                                struct error *err);
/* Says which run, or that there is none. A run outside the caller's project is not found. `arg` is
 * the run_reply, which this takes. */
runner_done run_reply_start;

/* Reads the request's ?limit, the size of a page, into `query`. */
int view_read_limit(const struct request *request, struct view_query *query, struct error *err);
/* Answers with the page that ?limit, ?cursor and ?search ask for, as view_reply() does. */
int list_reply(struct api *api, struct request *request, view_function *view, struct error *err);

/* Takes the request, and answers with a view that is read off the loop. The body of `query` is
 * copied; its strings must last as long as the request. Its author, project and catalog are
 * the caller's. */
void view_reply(struct api *api, struct request *request, view_function *view,
                const struct view_query *query);
/* The same for a view that reads whole journals. */
void long_view_reply(struct api *api, struct request *request, view_function *view,
                     const struct view_query *query);
/* The same for a function that writes: the answer comes once the change is durable. */
void change_reply(struct api *api, struct request *request, view_function *change,
                  const struct view_query *query, int status);
/* The same, where checking is slow and so must not hold the writer. What `check` gives is the body
 * of the change. */
void checked_change_reply(struct api *api, struct request *request, view_function *check,
                          view_function *change, const struct view_query *query);
