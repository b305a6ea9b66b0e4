/*
 * Deletes pods: those that this server is done with, and orphans. An orphan is a pod of this server
 * that it does not keep, or a worker of any server that has ended. Every worker ends once its
 * server has gone, so even a server that never comes back leaves nothing.
 */
#pragma once

#include "server/sandbox/kubernetes/api.h"

struct collector;

/* Looks for orphans every half minute. */
struct collector *collector_new(struct api *api);
/* Abandons the deletions under way. */
void collector_free(struct collector *collector);

/* Call before the pod is created. */
void collector_keep(struct collector *collector, const char *name);
/* A deletion that fails, or that overtakes the pod's creation, is made good by the next look. */
void collector_remove(struct collector *collector, const char *name);

/* Deletes every pod of this server, and the other orphans. Blocks, on a loop of its own. */
int collector_clear(struct cluster *cluster, struct error *err);
