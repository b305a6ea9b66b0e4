/* Requests about the workers' pods to the API server, on an event loop. */
#pragma once

#include "base/ip.h"
#include "server/sandbox/kubernetes/cluster.h"

struct kube_call;

struct kube_api {
    struct event_base *base;
    struct http_client *http;
    struct cluster *cluster;
    /* Where the last reply came from. Streams go there too, so names are looked up in one way. */
    struct ip address;
    int64_t wary_until; /* See kube_note_outage(). */
};

struct kube_reply {
    int status; /* 0 if there was no whole reply. */
    struct json body;
    char trouble[600]; /* "" after success; otherwise the cause, fit to be shown. */
};

/* Runs once unless the call is cancelled, and never before it has been returned. */
typedef void kube_done(void *arg, const struct kube_reply *reply);
/* An event of a watch. Must not cancel the call. */
typedef void kube_event(void *arg, struct json event);

/* Borrows `cluster`. */
void kube_open(struct kube_api *api, struct event_base *base, struct cluster *cluster);
/* Every call must be done or cancelled. */
void kube_close(struct kube_api *api);

/* `path` goes on from the namespace's collection of pods. Pods come whole only from a GET of one;
 * other replies have their metadata. */
struct kube_call *kube_call(struct kube_api *api, const char *method, const char *path,
                            struct json body, kube_done *done, void *arg);
struct kube_call *kube_watch(struct kube_api *api, const char *path, kube_event *event,
                             kube_done *done, void *arg);
/* Accepts NULL. */
void kube_cancel(struct kube_call *call);

/* Fills `trouble` from a status and a body. */
void kube_explain(struct kube_reply *reply, const char *body, size_t len);
/* An API server that has just started refuses everyone until it has read its roles. So for a minute
 * after a connection has broken, a refusal is not taken as final. */
void kube_note_outage(struct kube_api *api);
/* Whether the same request may fare better later. */
bool kube_may_pass(const struct kube_api *api, const struct kube_reply *reply);
