/* Follows one pod's state: reads it, watches it from there, and starts over when a watch ends. */
#pragma once

#include "server/sandbox/kubernetes/api.h"
#include "server/sandbox/kubernetes/pod.h"

struct observer;

/* Has the latest state, so some may be skipped, and one may come twice. May free the observer, and
 * with it `state`. */
typedef void observer_handler(void *arg, const struct pod_state *state);

/* Borrows `name`. */
struct observer *observer_new(struct api *api, const char *name, observer_handler *handler,
                              void *arg);
/* Accepts NULL. */
void observer_free(struct observer *observer);
