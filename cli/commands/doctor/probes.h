/* What `reprise doctor` tries in real sandboxes, to see that they hold. */
#pragma once

#include "server/sandbox/sandbox.h"

struct probe_site {
    struct event_base *base;
    struct sandbox_pool *pool;
    struct sandbox_spec spec;
    const char *const *private_paths; /* Absolute; code must see none. NULL-terminated. */
};

struct probe {
    const char *name;
    const char *finding; /* What has been shown if it passes. */
    /* Runs the loop until it knows. */
    int (*run)(const struct probe_site *site, struct error *err);
};

/* Ended by an entry with no name. */
extern const struct probe probes[];
