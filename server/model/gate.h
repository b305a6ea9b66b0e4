/* A first-come queue that limits a model's requests in flight and their rate. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/queue.h>

struct event;
struct event_base;

/* Set `admit` and `arg`, and leave the rest zero. */
struct ticket {
    void (*admit)(void *arg);
    void *arg;
    struct gate *gate; /* NULL unless waiting or admitted. */
    bool admitted;
    TAILQ_ENTRY(ticket) link;
};

/* Set the limits, where 0 is none, and leave the rest zero. Must not move once entered. */
struct gate {
    int64_t max_concurrency;
    double per_minute;
    int64_t in_flight;
    double next_ms; /* The earliest start of another request, on the monotonic clock. */
    struct event *timer;
    TAILQ_HEAD(, ticket) waiting;
};

/* `admit` runs in the ticket's turn, never before this returns. */
void gate_enter(struct gate *gate, struct event_base *base, struct ticket *ticket);
/* Gives up the ticket's place or slot, if it has one. */
void gate_leave(struct ticket *ticket);
/* Every ticket must have left. */
void gate_free(struct gate *gate);
