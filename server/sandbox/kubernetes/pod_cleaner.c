#include "server/sandbox/kubernetes/pod_cleaner.h"

#include "base/io/http_client.h"
#include "base/log.h"
#include "base/map.h"
#include "base/mem.h"
#include "server/sandbox/kubernetes/pod.h"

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
    struct pod_cleaner *cleaner;
    char *path;
    struct kube_call *call;
};

TAILQ_HEAD(deletions, deletion);

struct pod_cleaner {
    struct kube_api *api;
    struct map kept;
    struct deletions waiting, under_way;
    int deleting;

    struct event *sweep;
    struct kube_call *listing;
    enum list list;
    int found;            /* Pods of this server, in the last sweep. */
    struct error trouble; /* The last, if it has a code. */
};

static void note_trouble(struct pod_cleaner *cleaner, const char *doing,
                         const struct kube_reply *reply)
{
    error_set(&cleaner->trouble, ERR_UNAVAILABLE, "sandbox_unavailable",
              "cannot %s pods in the namespace %s: %s", doing, cleaner->api->cluster->namespace,
              reply->trouble);
}

static void deletion_free(struct deletions *list, struct deletion *deletion)
{
    TAILQ_REMOVE(list, deletion, link);
    free(deletion->path);
    free(deletion);
}

static kube_done on_deleted;

static void delete_more(struct pod_cleaner *cleaner)
{
    struct deletion *deletion;

    while (cleaner->deleting < MAX_DELETING && (deletion = TAILQ_FIRST(&cleaner->waiting))) {
        TAILQ_REMOVE(&cleaner->waiting, deletion, link);
        TAILQ_INSERT_TAIL(&cleaner->under_way, deletion, link);
        cleaner->deleting++;
        deletion->call =
            kube_call(cleaner->api, "DELETE", deletion->path, NULL, on_deleted, deletion);
    }
}

static void on_deleted(void *arg, const struct kube_reply *reply)
{
    struct deletion *deletion = arg;
    struct pod_cleaner *cleaner = deletion->cleaner;

    if (*reply->trouble && reply->status != 404)
        note_trouble(cleaner, "delete", reply);
    deletion_free(&cleaner->under_way, deletion);
    cleaner->deleting--;
    delete_more(cleaner);
}

void pod_cleaner_keep(struct pod_cleaner *cleaner, const char *name)
{
    map_put(&cleaner->kept, name, cleaner);
}

static void delete_pod(struct pod_cleaner *cleaner, const char *name, const char *query)
{
    struct deletion *deletion =
        xnew(struct deletion, .cleaner = cleaner, .path = xprintf("/%s%s", name, query));

    TAILQ_INSERT_TAIL(&cleaner->waiting, deletion, link);
    delete_more(cleaner);
}

void pod_cleaner_remove(struct pod_cleaner *cleaner, const char *name)
{
    map_remove(&cleaner->kept, name);
    delete_pod(cleaner, name, "");
}

static kube_done on_listed;

static void list_from(struct pod_cleaner *cleaner, const char *place)
{
    scoped_free char *escaped = url_escape(place);
    scoped_free char *selector =
        cleaner->list == SWEEP_OURS
            ? xprintf(INSTANCE_LABEL "%%3D%s", cleaner->api->cluster->instance)
            : xstrdup(WORKER_LABEL
                      "%3D" WORKER_LABEL_VALUE
                      "&fieldSelector=status.phase!%3DPending,status.phase!%3DRunning");
    scoped_free char *path =
        xprintf("?limit=" PAGE "&continue=%s&labelSelector=%s", escaped, selector);

    cleaner->listing = kube_call(cleaner->api, "GET", path, NULL, on_listed, cleaner);
}

static void on_listed(void *arg, const struct kube_reply *reply)
{
    struct pod_cleaner *cleaner = arg;
    const char *more = TREE_TEXT(reply->body, "metadata", "continue");

    cleaner->listing = NULL;
    if (*reply->trouble) {
        note_trouble(cleaner, "list", reply);
        return;
    }
    tree_each (pod, TREE_GET(reply->body, "items")) {
        const char *name = TREE_TEXT(pod, "metadata", "name");
        cleaner->found += cleaner->list == SWEEP_OURS;
        /* With a grace period, a pod whose node is gone would stay for ever. */
        if (*name && !map_get(&cleaner->kept, name))
            delete_pod(cleaner, name, "?gracePeriodSeconds=0");
    }
    if (*more)
        list_from(cleaner, more);
    else if (++cleaner->list < SWEEP_DONE)
        list_from(cleaner, "");
}

static bool is_busy(const struct pod_cleaner *cleaner)
{
    return cleaner->listing || cleaner->deleting;
}

static void begin_sweep(struct pod_cleaner *cleaner)
{
    cleaner->trouble.code = NULL;
    cleaner->found = 0;
    cleaner->list = SWEEP_OURS;
    list_from(cleaner, "");
}

static void on_sweep(evutil_socket_t fd, short what, void *arg)
{
    struct pod_cleaner *cleaner = arg;

    if (cleaner->trouble.code)
        log_warn(NULL, "%s", cleaner->trouble.message);
    /* What waits to be deleted would be found again, and wait twice. */
    if (!cleaner->listing && TAILQ_EMPTY(&cleaner->waiting))
        begin_sweep(cleaner);
}

struct pod_cleaner *pod_cleaner_new(struct kube_api *api)
{
    struct pod_cleaner *cleaner = xnew(struct pod_cleaner, .api = api);

    TAILQ_INIT(&cleaner->waiting);
    TAILQ_INIT(&cleaner->under_way);
    cleaner->sweep = event_new(api->base, -1, EV_PERSIST, on_sweep, cleaner);
    event_add(cleaner->sweep, &(struct timeval){.tv_sec = SWEEP_SECONDS});
    return cleaner;
}

static void abandon(struct deletions *list)
{
    for (struct deletion *deletion = TAILQ_FIRST(list), *next; deletion; deletion = next) {
        next = TAILQ_NEXT(deletion, link);
        kube_cancel(deletion->call);
        deletion_free(list, deletion);
    }
}

void pod_cleaner_free(struct pod_cleaner *cleaner)
{
    abandon(&cleaner->waiting);
    abandon(&cleaner->under_way);
    kube_cancel(cleaner->listing);
    event_free(cleaner->sweep);
    map_free(&cleaner->kept);
    free(cleaner);
}

int pod_cleaner_clear(struct kube_cluster *cluster, struct error *err)
{
    struct event_base *base = event_base_new();
    struct kube_api api;

    if (!base)
        return error_errno(err, "cannot make an event loop");
    kube_open(&api, base, cluster);
    struct pod_cleaner *cleaner = pod_cleaner_new(&api);
    event_del(cleaner->sweep);
    /* A pod whose creation was under way may show only in a later list. */
    for (int sweeps = 0; sweeps < MAX_CLEARING_SWEEPS; sweeps++) {
        begin_sweep(cleaner);
        while (is_busy(cleaner) && !cleaner->trouble.code)
            event_base_loop(base, EVLOOP_ONCE);
        if (cleaner->trouble.code || (sweeps && !cleaner->found))
            break;
    }
    *err = cleaner->trouble;
    pod_cleaner_free(cleaner);
    kube_close(&api);
    event_base_free(base);
    return err->code ? -1 : 0;
}
