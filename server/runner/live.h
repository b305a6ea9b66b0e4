/* What runs say before it is in their journals: model tokens and output. Nothing is kept, so a
 * listener hears only what comes while it listens. All on the event loop. */
#pragma once

#include "base/json/json.h"

struct live;
struct live_listener;
struct record;

/* Borrowed until the handler returns. docs/reference/api/streams.md lists the types. */
struct live_event {
    const char *type;
    struct json data;
    int64_t after; /* How many events the run's journal had by then. */
};

/* May remove its own listener, and no other. */
typedef void live_handler(void *arg, const struct live_event *event);

struct live *live_new(void);
/* Every listener must have been removed. */
void live_free(struct live *live);

struct live_listener *live_listen(struct live *live, const char *run, live_handler *handler,
                                  void *arg);
void live_unlisten(struct live_listener *listener);
bool live_has_listeners(const struct live *live, const char *run);

/* A piece of the model's reply for that step. A NULL `text` withdraws the pieces so far. */
void live_token(struct live *live, const struct record *record, int step, const char *text,
                size_t len);
/* A frame from the worker that runs that step. It is not trusted, and only output is passed on. */
void live_frame(struct live *live, const struct record *record, int step, struct json header,
                const char *body, size_t len);
