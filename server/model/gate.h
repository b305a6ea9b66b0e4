/* Limits a model's requests in flight and their rate. Projects that wait take turns. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct event;
struct event_base;

/* Set `project`, `admit` and `arg`, and leave the rest zero. */
struct ticket {
    const char *project;
    void (*admit)(void *arg);
    void *arg;
    struct gate *gate; /* NULL unless waiting or admitted. */
    bool admitted;
};

/* Set the limits, where 0 is none, and leave the rest zero. Must not move once entered. */
struct gate {
    int64_t max_concurrency;
    double per_minute;
    int64_t in_flight;
    double next_ms; /* The earliest start of another request, on the monotonic clock. */
    struct event *timer;
    struct fair_queue *waiting;
};

/* `admit` runs in the ticket's turn, never before this returns. */
void gate_enter(struct gate *gate, struct event_base *base, struct ticket *ticket);
/* Gives up the ticket's place or slot, if it has one. */
void gate_leave(struct ticket *ticket);
/* Every ticket must have left. */
void gate_free(struct gate *gate);
