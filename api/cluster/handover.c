#include "api/cluster/handover.h"

#include "api/chat/claim.h"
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
#include <string.h>

#define RESTORED_POLL_MS 1000
/* How long a handover waits to learn whether replies were delivered. */
#define DELIVERY_MS 1500

struct handover {
    struct api *api;
    struct event *timer;       /* NULL once stopped. */
    char cleared[DIGEST_SIZE]; /* As restored_last_cleared() last gave it. */
    char found[DIGEST_SIZE];   /* The reading job's. */
    int64_t leaving_since;     /* Of the last project that began to. */
};

static void on_taken(void *arg, const char *project)
{
    struct handover *handover = arg;

    e2b_timeouts_note(handover->api->e2b_timeouts, clock_unix_ms());
}

static void on_leaving(void *handover, const char *project)
{
    ((struct handover *)handover)->leaving_since = clock_monotonic_ms();
}

/* An upload's parts are on this server's disk, so its client has to start again. */
static bool has_left(void *arg, const char *project)
{
    const struct handover *handover = arg;

    uploads_drop_project(handover->api, project);
    return (mcp_calls_leave(handover->api, project) &&
            !chat_claims_remain(handover->api, project)) ||
           clock_monotonic_ms() - handover->leaving_since > DELIVERY_MS;
}

static int read_cleared(struct db *db, void *handover, struct error *err)
{
    return restored_last_cleared(db, ((struct handover *)handover)->found, err);
}

/* Any server may mark runs as restored, and clear the mark, which ends waits in every project. */
static void on_read(void *arg, const struct error *err)
{
    struct handover *handover = arg;

    if (!handover->timer)
        return;
    timer_start(handover->timer, RESTORED_POLL_MS);
    if (err || strcmp(handover->found, handover->cleared) == 0)
        return;
    memcpy(handover->cleared, handover->found, DIGEST_SIZE);
    if (*handover->cleared)
        runner_review_waits(handover->api->runner);
}

static void on_timer(evutil_socket_t fd, short what, void *arg)
{
    struct handover *handover = arg;

    store_lookup(handover->api->store, NULL, read_cleared, on_read, handover);
}

struct handover *handover_new(struct api *api)
{
    struct handover *handover = xnew(struct handover, api);

    handover->timer = evtimer_new(api->base, on_timer, handover);
    timer_start(handover->timer, 0);
    cluster_observe(api->cluster,
                    &(struct lease_observer){on_taken, on_leaving, has_left, handover});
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
