/* The "sandbox" configuration of the Kubernetes back end: where the cluster is, how to be let in,
 * and what its pods are to be like. */
#pragma once

#include "base/json/tree.h"

struct kube_cluster {
    char *server; /* An https URL, without a closing slash. */
    char *host;   /* Of that URL; an IPv6 address has its brackets. */
    int port;
    char *prefix;    /* Its path, or "". */
    char *authority; /* A file, or NULL for the system's authorities. */
    struct buf credentials;
    char *token;

    char *namespace;
    char instance[17]; /* The value of INSTANCE_LABEL on this server's pods. */
    char *image;
    char *runtime_image; /* A repository, whose tags are runtimes' digests. */
    char *seccomp_profile;
    double cpu_request, cpu_limit;
    int64_t start_seconds, deadline_seconds;
    cJSON *placement; /* The members of a pod's spec that the operator chose. */
};

/* Call kube_cluster_free() even if this fails. */
int kube_cluster_read(struct kube_cluster *cluster, struct json config, const char *instance,
                      struct error *err);
void kube_cluster_free(struct kube_cluster *cluster);
/* The header that carries today's token, for the caller to free. A token's file is read each time,
 * as the kubelet replaces it; in a pod it is in memory. */
char *kube_cluster_authorization(struct kube_cluster *cluster);
