/* The run browser of docs/reference/api/browser.md. */
#pragma once

#include "server/http/router.h"

/* The routes' context. It must outlive the runner and the store, whose last completions use it. */
struct web {
    struct store *store;
    struct blobs *blobs;
    struct runner *runner;
    struct retries *retries;
    struct schedules *schedules;
    char public_key[DIGEST_SIZE]; /* Of this server's seals. */
    const struct auth *auth;
};

extern const struct route web_routes[];
/* The route table's `fail`. */
void web_fail(struct request *request, void *web, const struct error *err);
