/* Requests about the workers' pods to the API server, on an event loop. */
#pragma once

#include "base/ip.h"
#include "server/sandbox/kubernetes/cluster.h"

struct api_call;

struct api {
    struct event_base *base;
    struct http_client *http;
    struct cluster *cluster;
    /* Where the last reply came from. Streams go there too, so names are looked up in one way. */
    struct ip address;
    int64_t wary_until; /* See api_note_outage(). */
};

struct api_reply {
    int status; /* 0 if there was no whole reply. */
    struct json body;
    char trouble[600]; /* "" after success; otherwise the cause, fit to be shown. */
};

/* Runs once unless the call is cancelled, and never before it has been returned. */
typedef void api_done(void *arg, const struct api_reply *reply);
/* An event of a watch. Must not cancel the call. */
typedef void api_event(void *arg, struct json event);

/* Borrows `cluster`. */
void api_open(struct api *api, struct event_base *base, struct cluster *cluster);
/* Every call must be done or cancelled. */
void api_close(struct api *api);

/* `path` goes on from the namespace's collection of pods. Pods come whole only from a GET of one;
 * other replies have their metadata. */
struct api_call *api_call(struct api *api, const char *method, const char *path, struct json body,
                          api_done *done, void *arg);
struct api_call *api_watch(struct api *api, const char *path, api_event *event, api_done *done,
                           void *arg);
/* Accepts NULL. */
void api_cancel(struct api_call *call);

/* Fills `trouble` from a status and a body. */
void api_explain(struct api_reply *reply, const char *body, size_t len);
/* An API server that has just started refuses everyone until it has read its roles. So for a minute
 * after a connection has broken, a refusal is not taken as final. */
void api_note_outage(struct api *api);
/* Whether the same request may fare better later. */
bool api_may_pass(const struct api *api, const struct api_reply *reply);
