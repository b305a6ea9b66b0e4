/*
 * How a run begins: a request is checked, and becomes the first events of a new record, which pin
 * all that the run depends on. Safe on any thread. The caller frees the record.
 */
#pragma once

#include "server/journal/record.h"
#include "server/policy/catalog.h"

struct origin {
    const char *id; /* Of the new run. */
    int64_t at;
    const char *author;
    struct json body; /* As docs/reference/api/http.md describes. */
    const struct catalog *catalog;
    const struct record *source; /* The run that this one comes from, if any. */
    struct db *db; /* Of inputs, stored agents and earlier turns. May be NULL if there are none. */
    const char *traceparent; /* A valid one, or NULL. */
};

typedef struct record *origin_function(const struct origin *origin, struct error *err);

origin_function origin_create;
origin_function origin_replay;
origin_function origin_fork;
origin_function origin_retry;
origin_function origin_follow_up;
/* Its `body` is the number of the source's call that the child answers. */
origin_function origin_sub_agent;

/* Checks a fork's own fields, and gives the first step that it does anew. */
int origin_fork_step(const struct record *source, struct json body, int *from_step,
                     struct error *err);
