#include "api/cluster/handover.h"

#include "api/e2b/e2b.h"
#include "api/files.h"
#include "api/mcp/mcp.h"
#include "base/clock.h"
#include "base/io/timer.h"
#include "base/mem.h"
#include "server/cluster/cluster.h"
#include "server/runner/runner.h"
#include "storage/directory/restored.h"
#include "storage/store.h"

#include <event2/event.h>

#define RESTORED_POLL_MS 1000

struct handover {
    struct api *api;
    struct event *timer; /* NULL once stopped. */
    bool was_restored;
    struct restored_runs restored; /* The reading job's. */
};

static void on_taken(void *arg, const char *project)
{
    struct handover *handover = arg;

    e2b_timeouts_note(handover->api->e2b_timeouts, clock_unix_ms());
}

/* An upload's parts are on this server's disk, so its client has to start again. */
static bool has_left(void *arg, const char *project)
{
    const struct handover *handover = arg;

    uploads_drop_project(handover->api, project);
    return mcp_calls_leave(handover->api, project);
}

static int count_restored(struct db *db, void *handover, struct error *err)
{
    return restored_count(db, &((struct handover *)handover)->restored, err);
}

/* Any server may mark runs as restored or clear the mark, which ends waits in every project. */
static void on_counted(void *arg, const struct error *err)
{
    struct handover *handover = arg;

    if (!handover->timer)
        return;
    bool is_restored = err || handover->restored.runs;
    if (handover->was_restored && !is_restored)
        runner_review_waits(handover->api->runner);
    handover->was_restored = is_restored;
    timer_start(handover->timer, RESTORED_POLL_MS);
}

static void on_timer(evutil_socket_t fd, short what, void *arg)
{
    struct handover *handover = arg;

    store_read(handover->api->store, NULL, count_restored, on_counted, handover);
}

struct handover *handover_new(struct api *api)
{
    struct handover *handover = xnew(struct handover, api);

    handover->timer = evtimer_new(api->base, on_timer, handover);
    timer_start(handover->timer, 0);
    cluster_observe(api->cluster, &(struct lease_observer){on_taken, NULL, has_left, handover});
    return handover;
}

void handover_stop(struct handover *handover)
{
    if (!handover)
        return;
    event_free(handover->timer);
    handover->timer = NULL;
}

void handover_free(struct handover *handover)
{
    free(handover);
}
