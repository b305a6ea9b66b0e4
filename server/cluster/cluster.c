#include "server/cluster/cluster.h"

#include "base/io/timer.h"
#include "base/mem.h"

#include <sys/queue.h>

struct refresh {
    STAILQ_ENTRY(refresh) link;
    void (*done)(void *arg);
    void *arg;
};

struct cluster {
    struct event *timer;
    STAILQ_HEAD(, refresh) refreshes;
};

static void complete_refreshes(evutil_socket_t fd, short what, void *arg)
{
    struct cluster *cluster = arg;
    struct refresh *refresh = STAILQ_FIRST(&cluster->refreshes);

    STAILQ_INIT(&cluster->refreshes);
    for (struct refresh *next; refresh; refresh = next) {
        next = STAILQ_NEXT(refresh, link);
        refresh->done(refresh->arg);
        free(refresh);
    }
}

struct cluster *cluster_new(struct event_base *base, struct store *store)
{
    struct cluster *cluster = xalloc(sizeof(*cluster));

    STAILQ_INIT(&cluster->refreshes);
    cluster->timer = evtimer_new(base, complete_refreshes, cluster);
    return cluster;
}

void cluster_free(struct cluster *cluster)
{
    if (!cluster)
        return;
    complete_refreshes(-1, 0, cluster);
    event_free(cluster->timer);
    free(cluster);
}

enum lease_place cluster_locate(const struct cluster *cluster, const char *project,
                                struct peer *holder)
{
    return LEASE_HERE;
}

bool cluster_holds(const struct cluster *cluster, const char *project)
{
    return true;
}

void cluster_refresh(struct cluster *cluster, const char *project, void (*done)(void *arg),
                     void *arg)
{
    struct refresh *refresh = xnew(struct refresh, .done = done, .arg = arg);

    STAILQ_INSERT_TAIL(&cluster->refreshes, refresh, link);
    timer_start(cluster->timer, 0);
}

void cluster_observe(struct cluster *cluster, const struct lease_observer *observer)
{
}
