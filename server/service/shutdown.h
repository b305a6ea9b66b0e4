/*
 * How a server stops: it drains, hands its projects to other servers if there are any, and then
 * stops its runner. All on the event loop.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct api;
struct shutdown;

struct shutdown_handlers {
    void (*closing)(void *arg); /* It is to accept no more connections. */
    void (*stopped)(void *arg); /* Its runner has stopped, or will not be waited for. */
    void *arg;
};

/* Borrows `api`, and sets its `stopping`. */
struct shutdown *shutdown_new(struct api *api, const struct shutdown_handlers *handlers);
/* Accepts NULL. */
void shutdown_free(struct shutdown *shutdown);

/* Active runs get `drain_ms` to end. A second call ends that time. Returns false if there is no
 * time left to end. */
bool shutdown_begin(struct shutdown *shutdown, int64_t drain_ms);
bool shutdown_has_begun(const struct shutdown *shutdown);
