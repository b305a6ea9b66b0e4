/* Follows one pod's state: reads it, watches it from there, and starts over when a watch ends. */
#pragma once

#include "server/sandbox/kubernetes/api.h"
#include "server/sandbox/kubernetes/pod.h"

struct pod_watch;

/* Has the latest state, so some may be skipped, and one may come twice. May free the watch, and
 * with it `state`. */
typedef void pod_watch_handler(void *arg, const struct pod_state *state);

/* Borrows `name`. */
struct pod_watch *pod_watch_new(struct kube_api *api, const char *name, pod_watch_handler *handler,
                                void *arg);
/* Accepts NULL. */
void pod_watch_free(struct pod_watch *watch);
