/* One sandbox's pod: what is asked for, and what its status means. No I/O. */
#pragma once

#include "server/sandbox/kubernetes/cluster.h"
#include "server/sandbox/sandbox.h"

#define WORKER_LABEL "app.kubernetes.io/name"
#define WORKER_LABEL_VALUE "reprise-worker"
#define INSTANCE_LABEL "reprise.instance"
#define POD_CONTAINER "worker"

enum pod_phase {
    POD_PENDING,      /* Or its state could not be read just now. */
    POD_HIDDEN,       /* The server may not read it. */
    POD_NO_RESOURCES, /* The server lacks a descriptor or memory to read it. */
    POD_RUNNING,
    POD_FAILED, /* It cannot start, or its container ended by a fault of its own. */
    POD_OUT_OF_MEMORY,
    POD_LOST, /* Deleted, evicted, past its deadline, cut off, or gone with its node. */
};

struct pod_state {
    enum pod_phase phase;
    char cause[900]; /* "" if it runs, or is pending in the ordinary way. */
};

/* What asks for the pod. The caller frees it. */
cJSON *pod_manifest(const struct kube_cluster *cluster, const char *name,
                    const struct sandbox_spec *spec);
/* A NULL `pod` is one that no longer exists. */
void pod_read(const cJSON *pod, struct pod_state *state);
