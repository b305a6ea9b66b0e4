#include "server/sandbox/kubernetes/pod_cleaner.h"

#include "base/log.h"
#include "base/map.h"
#include "base/mem.h"
#include "server/sandbox/kubernetes/pod.h"

#include <curl/curl.h>
#include <event2/event.h>
#include <string.h>
#include <sys/queue.h>

#define SWEEP_SECONDS 30
#define PAGE "100"
#define MAX_DELETING 16
#define MAX_CLEARING_SWEEPS 3

/* What a sweep lists, in this order. */
enum list {
    SWEEP_OURS,
    SWEEP_ENDED,
    SWEEP_DONE,
};

struct deletion {
    TAILQ_ENTRY(deletion) link;
    struct collector *collector;
    char *path;
    struct api_call *call;
};

TAILQ_HEAD(deletions, deletion);

struct collector {
    struct api *api;
    struct map kept;
    struct deletions waiting, under_way;
    int deleting;

    struct event *sweep;
    struct api_call *listing;
    enum list list;
    int found;            /* Pods of this server, in the last sweep. */
    struct error trouble; /* The last, if it has a code. */
};

static void note_trouble(struct collector *collector, const char *doing,
                         const struct api_reply *reply)
{
    error_set(&collector->trouble, ERR_UNAVAILABLE, "sandbox_unavailable",
              "cannot %s pods in the namespace %s: %s", doing, collector->api->cluster->namespace,
              reply->trouble);
}

static void deletion_free(struct deletions *list, struct deletion *deletion)
{
    TAILQ_REMOVE(list, deletion, link);
    free(deletion->path);
    free(deletion);
}

static api_done on_deleted;

static void delete_more(struct collector *collector)
{
    struct deletion *deletion;

    while (collector->deleting < MAX_DELETING && (deletion = TAILQ_FIRST(&collector->waiting))) {
        TAILQ_REMOVE(&collector->waiting, deletion, link);
        TAILQ_INSERT_TAIL(&collector->under_way, deletion, link);
        collector->deleting++;
        deletion->call = api_call(collector->api, "DELETE", deletion->path, (struct json){0},
                                  on_deleted, deletion);
    }
}

static void on_deleted(void *arg, const struct api_reply *reply)
{
    struct deletion *deletion = arg;
    struct collector *collector = deletion->collector;

    if (*reply->trouble && reply->status != 404)
        note_trouble(collector, "delete", reply);
    deletion_free(&collector->under_way, deletion);
    collector->deleting--;
    delete_more(collector);
}

void collector_keep(struct collector *collector, const char *name)
{
    map_put(&collector->kept, name, collector);
}

static void delete_pod(struct collector *collector, const char *name, const char *query)
{
    struct deletion *deletion = xalloc(sizeof(*deletion));

    deletion->collector = collector;
    deletion->path = xprintf("/%s%s", name, query);
    TAILQ_INSERT_TAIL(&collector->waiting, deletion, link);
    delete_more(collector);
}

void collector_remove(struct collector *collector, const char *name)
{
    map_remove(&collector->kept, name);
    delete_pod(collector, name, "");
}

static api_done on_listed;

static void list_from(struct collector *collector, const char *place)
{
    char *escaped = curl_easy_escape(NULL, place, 0);
    scoped_free char *selector =
        collector->list == SWEEP_OURS
            ? xprintf(INSTANCE_LABEL "%%3D%s", collector->api->cluster->instance)
            : xstrdup(WORKER_LABEL
                      "%3D" WORKER_LABEL_VALUE
                      "&fieldSelector=status.phase!%3DPending,status.phase!%3DRunning");
    scoped_free char *path =
        xprintf("?limit=" PAGE "&continue=%s&labelSelector=%s", escaped, selector);

    curl_free(escaped);
    collector->listing =
        api_call(collector->api, "GET", path, (struct json){0}, on_listed, collector);
}

static void on_listed(void *arg, const struct api_reply *reply)
{
    struct collector *collector = arg;
    struct json pods = json_get(reply->body, "items");
    scoped_free char *more = json_strdup(json_get(json_get(reply->body, "metadata"), "continue"));

    collector->listing = NULL;
    if (*reply->trouble) {
        note_trouble(collector, "list", reply);
        return;
    }
    json_each (pod, pods) {
        scoped_free char *name = json_strdup(json_get(json_get(pod, "metadata"), "name"));
        collector->found += collector->list == SWEEP_OURS;
        /* With a grace period, a pod whose node is gone would stay for ever. */
        if (name && !map_get(&collector->kept, name))
            delete_pod(collector, name, "?gracePeriodSeconds=0");
    }
    if (more && *more)
        list_from(collector, more);
    else if (++collector->list < SWEEP_DONE)
        list_from(collector, "");
}

static bool is_busy(const struct collector *collector)
{
    return collector->listing || collector->deleting;
}

static void begin_sweep(struct collector *collector)
{
    collector->trouble.code = NULL;
    collector->found = 0;
    collector->list = SWEEP_OURS;
    list_from(collector, "");
}

static void on_sweep(evutil_socket_t fd, short what, void *arg)
{
    struct collector *collector = arg;

    if (collector->trouble.code)
        log_warn(NULL, "%s", collector->trouble.message);
    /* What waits to be deleted would be found again, and wait twice. */
    if (!collector->listing && TAILQ_EMPTY(&collector->waiting))
        begin_sweep(collector);
}

struct collector *collector_new(struct api *api)
{
    struct collector *collector = xalloc(sizeof(*collector));

    collector->api = api;
    TAILQ_INIT(&collector->waiting);
    TAILQ_INIT(&collector->under_way);
    collector->sweep = event_new(api->base, -1, EV_PERSIST, on_sweep, collector);
    event_add(collector->sweep, &(struct timeval){.tv_sec = SWEEP_SECONDS});
    return collector;
}

static void abandon(struct deletions *list)
{
    for (struct deletion *deletion = TAILQ_FIRST(list), *next; deletion; deletion = next) {
        next = TAILQ_NEXT(deletion, link);
        api_cancel(deletion->call);
        deletion_free(list, deletion);
    }
}

void collector_free(struct collector *collector)
{
    abandon(&collector->waiting);
    abandon(&collector->under_way);
    api_cancel(collector->listing);
    event_free(collector->sweep);
    map_free(&collector->kept);
    free(collector);
}

int collector_clear(struct cluster *cluster, struct error *err)
{
    struct event_base *base = event_base_new();
    struct api api;

    if (!base)
        return error_errno(err, "cannot make an event loop");
    api_open(&api, base, cluster);
    struct collector *collector = collector_new(&api);
    event_del(collector->sweep);
    /* A pod whose creation was under way may show only in a later list. */
    for (int sweeps = 0; sweeps < MAX_CLEARING_SWEEPS; sweeps++) {
        begin_sweep(collector);
        while (is_busy(collector) && !collector->trouble.code)
            event_base_loop(base, EVLOOP_ONCE);
        if (collector->trouble.code || (sweeps && !collector->found))
            break;
    }
    *err = collector->trouble;
    collector_free(collector);
    api_close(&api);
    event_base_free(base);
    return err->code ? -1 : 0;
}
