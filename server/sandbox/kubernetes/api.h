/* Requests about the workers' pods to the API server, on an event loop. */
#pragma once

#include "base/ip.h"
#include "server/sandbox/kubernetes/cluster.h"

struct kube_call;

struct kube_api {
    struct event_base *base;
    struct http_client *http;
    struct kube_cluster *cluster;
    /* Where the last reply came from. Streams go there too, so names are looked up in one way. */
    struct ip address;
    int64_t wary_until; /* See kube_note_outage(). */
};

struct kube_reply {
    int status;        /* 0 if there was no whole reply. */
    const cJSON *body; /* NULL if it is not JSON. */
    bool exhausted;    /* The server lacked a descriptor or memory to send the request. */
    char trouble[600]; /* "" after success; otherwise the cause, fit to be shown. */
};

/* Runs once unless the call is cancelled, and never before it has been returned. */
typedef void kube_done(void *arg, const struct kube_reply *reply);

/* Borrows `cluster`. */
void kube_open(struct kube_api *api, struct event_base *base, struct kube_cluster *cluster);
/* Every call must be done or cancelled. */
void kube_close(struct kube_api *api);

/* `path` goes on from the namespace's collection of pods. Pods come whole only from a GET of one;
 * other replies have their metadata. Frees `body`, which may be NULL. */
struct kube_call *kube_call(struct kube_api *api, const char *method, const char *path, cJSON *body,
                            kube_done *done, void *arg);
/* `event` must not cancel the call. */
struct kube_call *kube_watch(struct kube_api *api, const char *path, tree_handler *event,
                             kube_done *done, void *arg);
/* Accepts NULL. */
void kube_cancel(struct kube_call *call);

/* Fills `trouble` from a status and a body. */
void kube_explain(struct kube_reply *reply, const char *body);
/* An API server that has just started refuses everyone until it has read its roles. So for a minute
 * after a connection has broken, a refusal is not taken as final. */
void kube_note_outage(struct kube_api *api);
/* Whether the same request may fare better later. */
bool kube_may_pass(const struct kube_api *api, const struct kube_reply *reply);
