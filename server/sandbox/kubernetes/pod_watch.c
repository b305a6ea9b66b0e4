#include "server/sandbox/kubernetes/pod_watch.h"

#include "base/io/http_client.h"
#include "base/mem.h"

#include <event2/event.h>
#include <stdio.h>

#define AGAIN_SECONDS 1

struct pod_watch {
    struct kube_api *api;
    const char *name;
    pod_watch_handler *handler;
    void *arg;
    struct kube_call *call;
    struct pod_state state;
    struct event *again;
    struct event *tell; /* The handler runs from here, as a watch cannot be ended from inside. */
};

static void on_tell(evutil_socket_t fd, short what, void *arg)
{
    struct pod_watch *watch = arg;

    watch->handler(watch->arg, &watch->state);
}

static void take_pod(struct pod_watch *watch, const cJSON *pod)
{
    pod_read(pod, &watch->state);
    event_active(watch->tell, EV_TIMEOUT, 0);
}

static void take_trouble(struct pod_watch *watch, const struct kube_reply *reply)
{
    watch->state.phase = kube_may_pass(watch->api, reply) ? POD_PENDING : POD_HIDDEN;
    if (reply->exhausted)
        watch->state.phase = POD_NO_RESOURCES;
    snprintf(watch->state.cause, sizeof(watch->state.cause), "%s", reply->trouble);
    event_active(watch->tell, EV_TIMEOUT, 0);
}

static void on_change(void *arg, const cJSON *event)
{
    const cJSON *type = TREE_GET(event, "type");

    if (tree_is(type, "MODIFIED"))
        take_pod(arg, TREE_GET(event, "object"));
    else if (tree_is(type, "DELETED"))
        take_pod(arg, NULL);
}

static void on_watch_ended(void *arg, const struct kube_reply *reply)
{
    struct pod_watch *watch = arg;

    watch->call = NULL;
    if (reply->status == 401 || reply->status == 403 || reply->exhausted)
        take_trouble(watch, reply);
    evtimer_add(watch->again, &(struct timeval){.tv_sec = AGAIN_SECONDS});
}

static void watch_from(struct pod_watch *watch, const cJSON *pod)
{
    scoped_free char *version = url_escape(TREE_TEXT(pod, "metadata", "resourceVersion"));
    scoped_free char *path = xprintf(
        "?watch=1&fieldSelector=metadata.name%%3D%s&resourceVersion=%s", watch->name, version);

    watch->call = kube_watch(watch->api, path, on_change, on_watch_ended, watch);
}

static void on_read(void *arg, const struct kube_reply *reply)
{
    struct pod_watch *watch = arg;

    watch->call = NULL;
    if (reply->status == 404) {
        take_pod(watch, NULL);
    } else if (*reply->trouble || !reply->body) {
        take_trouble(watch, reply);
        evtimer_add(watch->again, &(struct timeval){.tv_sec = AGAIN_SECONDS});
    } else {
        take_pod(watch, reply->body);
        watch_from(watch, reply->body);
    }
}

static void on_again(evutil_socket_t fd, short what, void *arg)
{
    struct pod_watch *watch = arg;
    scoped_free char *path = xprintf("/%s", watch->name);

    watch->call = kube_call(watch->api, "GET", path, NULL, on_read, watch);
}

struct pod_watch *pod_watch_new(struct kube_api *api, const char *name, pod_watch_handler *handler,
                                void *arg)
{
    struct pod_watch *watch = xalloc(sizeof(*watch));

    *watch = (struct pod_watch){
        .api = api,
        .name = name,
        .handler = handler,
        .arg = arg,
        .again = evtimer_new(api->base, on_again, watch),
        .tell = evtimer_new(api->base, on_tell, watch),
    };
    event_active(watch->again, EV_TIMEOUT, 0);
    return watch;
}

void pod_watch_free(struct pod_watch *watch)
{
    if (!watch)
        return;
    kube_cancel(watch->call);
    event_free(watch->again);
    event_free(watch->tell);
    free(watch);
}
