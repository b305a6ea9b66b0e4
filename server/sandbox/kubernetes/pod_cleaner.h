/*
 * Deletes pods: those that this server is done with, and orphans. An orphan is a pod of this server
 * that it does not keep, or a worker of any server that has ended. Every worker ends once its
 * server has gone, so even a server that never comes back leaves nothing.
 */
#pragma once

#include "server/sandbox/kubernetes/api.h"

struct pod_cleaner;

/* Looks for orphans every half minute. */
struct pod_cleaner *pod_cleaner_new(struct kube_api *api);
/* Abandons the deletions under way. */
void pod_cleaner_free(struct pod_cleaner *cleaner);

/* Call before the pod is created. */
void pod_cleaner_keep(struct pod_cleaner *cleaner, const char *name);
/* A deletion that fails, or that overtakes the pod's creation, is made good by the next look. */
void pod_cleaner_remove(struct pod_cleaner *cleaner, const char *name);

/* Deletes every pod of this server, and the other orphans. Blocks, on a loop of its own. */
int pod_cleaner_clear(struct kube_cluster *cluster, struct error *err);
