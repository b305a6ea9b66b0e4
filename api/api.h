/* The JSON routes of docs/reference/api/http.md. */
#pragma once

#include "server/http/router.h"

/* The routes' context. It must outlive the runner and the store, whose last completions use it. */
struct api {
    struct event_base *base;
    struct store *store;
    struct cluster *cluster;
    struct blobs *blobs;
    struct runner *runner;
    struct retention *retention;
    struct retries *retries;
    struct schedules *schedules;
    struct e2b_timeouts *e2b_timeouts;
    struct sandbox_pool *sandboxes;
    struct live *live;
    struct run_cache *run_cache;
    struct auth *auth;
    struct handover *handover; /* NULL unless the store is shared. */
    char start[DIGEST_SIZE];   /* Random: names this start of this server. */
    bool stopping;
    struct request **reloads; /* Those that wait for one. The service answers them. */
    size_t reload_count;
    struct upload *uploads;    /* Newest first; see files.h. */
    LIST_HEAD(, task) imports; /* Under way. */
    LIST_HEAD(, chat_claim) chat_claims;
    LIST_HEAD(, mcp_call) mcp_calls;
    LIST_HEAD(, next_step) next_steps; /* That no run has taken yet, newest first. */
};

extern const struct route api_routes[];

/* Answers a request among `reloads`. `needs_restart` is an array, unless there is an error. */
void reload_answer(struct request *request, struct json needs_restart, const struct error *err);

/* Leaves `*out` alone if the header is absent. It is valid until the handler returns. */
int read_idempotency_key(const struct request *request, const char **out, struct error *err);
