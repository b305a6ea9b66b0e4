/* A reply of the engine that goes on, a JSON object a line, read on the event loop. */
#pragma once

#include "base/json/json.h"

struct event_base;
struct feed;

/* `item` is absent for the last call, when the feed has ended or was refused. Must not free it. */
typedef void feed_handler(void *arg, struct json item);

struct feed *feed_open(struct event_base *base, const char *socket_path, const char *path,
                       feed_handler *handler, void *arg, struct error *err);
/* Accepts NULL. */
void feed_free(struct feed *feed);
