#include "server/sandbox/kubernetes/pod_watch.h"

#include "base/mem.h"

#include <curl/curl.h>
#include <event2/event.h>
#include <stdio.h>

#define AGAIN_SECONDS 1

struct observer {
    struct api *api;
    const char *name;
    observer_handler *handler;
    void *arg;
    struct api_call *call;
    struct pod_state state;
    struct event *again;
    struct event *tell; /* The handler runs from here, as a watch cannot be ended from inside. */
};

static void on_tell(evutil_socket_t fd, short what, void *arg)
{
    struct observer *observer = arg;

    observer->handler(observer->arg, &observer->state);
}

static void take_pod(struct observer *observer, struct json pod)
{
    pod_read(pod, &observer->state);
    event_active(observer->tell, EV_TIMEOUT, 0);
}

static void take_trouble(struct observer *observer, const struct api_reply *reply)
{
    observer->state.phase = api_may_pass(observer->api, reply) ? POD_PENDING : POD_HIDDEN;
    snprintf(observer->state.cause, sizeof(observer->state.cause), "%s", reply->trouble);
    event_active(observer->tell, EV_TIMEOUT, 0);
}

static void on_change(void *arg, struct json event)
{
    struct json type = json_get(event, "type");

    if (json_is(type, "MODIFIED"))
        take_pod(arg, json_get(event, "object"));
    else if (json_is(type, "DELETED"))
        take_pod(arg, (struct json){0});
}

static void on_watch_ended(void *arg, const struct api_reply *reply)
{
    struct observer *observer = arg;

    observer->call = NULL;
    if (reply->status == 401 || reply->status == 403)
        take_trouble(observer, reply);
    evtimer_add(observer->again, &(struct timeval){.tv_sec = AGAIN_SECONDS});
}

static void watch_from(struct observer *observer, struct json pod)
{
    char version[128];

    json_copy(json_get(json_get(pod, "metadata"), "resourceVersion"), version, sizeof(version));
    char *escaped = curl_easy_escape(NULL, version, 0);
    scoped_free char *path = xprintf(
        "?watch=1&fieldSelector=metadata.name%%3D%s&resourceVersion=%s", observer->name, escaped);
    curl_free(escaped);
    observer->call = api_watch(observer->api, path, on_change, on_watch_ended, observer);
}

static void on_read(void *arg, const struct api_reply *reply)
{
    struct observer *observer = arg;

    observer->call = NULL;
    if (reply->status == 404) {
        take_pod(observer, (struct json){0});
    } else if (*reply->trouble || !reply->body.text) {
        take_trouble(observer, reply);
        evtimer_add(observer->again, &(struct timeval){.tv_sec = AGAIN_SECONDS});
    } else {
        take_pod(observer, reply->body);
        watch_from(observer, reply->body);
    }
}

static void on_again(evutil_socket_t fd, short what, void *arg)
{
    struct observer *observer = arg;
    scoped_free char *path = xprintf("/%s", observer->name);

    observer->call = api_call(observer->api, "GET", path, (struct json){0}, on_read, observer);
}

struct observer *observer_new(struct api *api, const char *name, observer_handler *handler,
                              void *arg)
{
    struct observer *observer = xalloc(sizeof(*observer));

    *observer = (struct observer){
        .api = api,
        .name = name,
        .handler = handler,
        .arg = arg,
        .again = evtimer_new(api->base, on_again, observer),
        .tell = evtimer_new(api->base, on_tell, observer),
    };
    event_active(observer->again, EV_TIMEOUT, 0);
    return observer;
}

void observer_free(struct observer *observer)
{
    if (!observer)
        return;
    api_cancel(observer->call);
    event_free(observer->again);
    event_free(observer->tell);
    free(observer);
}
