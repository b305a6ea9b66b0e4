#include "server/service/shutdown.h"

#include "api/api.h"
#include "base/io/timer.h"
#include "base/log.h"
#include "base/mem.h"
#include "server/cluster/cluster.h"
#include "server/http/cluster/gateway.h"
#include "server/runner/runner.h"
#include "storage/store.h"

#include <signal.h>
#include <sys/param.h>
#include <unistd.h>

#define POLL_MS 50
/* How long results that are only in memory wait for the database. */
#define PATIENCE_MS 10000
/* For closing after that, whatever hangs. */
#define LAST_SECONDS 20

struct shutdown {
    struct api *api;
    struct shutdown_handlers handlers;
    struct event *poll;
    int64_t began_at, drain_ends_at;
    bool has_given_up;
};

static void exit_at_once(int number)
{
    _exit(1);
}

static void on_stopped(void *arg)
{
    struct shutdown *shutdown = arg;

    if (!shutdown->has_given_up)
        shutdown->handlers.stopped(shutdown->handlers.arg);
    event_del(shutdown->poll);
}

static void stop(struct shutdown *shutdown)
{
    shutdown->api->stopping = true;
    log_info(NULL, "shutting down; unfinished runs go on at the next start");
    shutdown->handlers.closing(shutdown->handlers.arg);
    runner_stop(shutdown->api->runner, on_stopped, shutdown);
}

static void give_up(struct shutdown *shutdown)
{
    log_error(NULL, "stops without the database, so what it has not stored is lost as in a crash");
    if (!shutdown->api->stopping)
        stop(shutdown);
    on_stopped(shutdown);
    shutdown->has_given_up = true;
    cluster_detach(shutdown->api->cluster);
    store_stop_waiting(shutdown->api->store);
    signal(SIGALRM, exit_at_once);
    alarm(LAST_SECONDS);
}

static void advance(evutil_socket_t fd, short what, void *arg)
{
    struct shutdown *shutdown = arg;
    const struct api *api = shutdown->api;
    int64_t now = clock_monotonic_ms(), away_ms = cluster_away_ms(api->cluster);
    bool is_late = now >= shutdown->drain_ends_at;

    if (MIN(away_ms, now - shutdown->began_at) >= PATIENCE_MS)
        give_up(shutdown);
    else if (!api->stopping && !cluster_leave(api->cluster, is_late) &&
             (is_late || (!runner_drain(api->runner) && !gateway_is_needed(api->auth->gateway))))
        stop(shutdown);
}

struct shutdown *shutdown_new(struct api *api, const struct shutdown_handlers *handlers)
{
    struct shutdown *shutdown = xnew(struct shutdown, api, *handlers);

    shutdown->poll = event_new(api->base, -1, EV_PERSIST, advance, shutdown);
    return shutdown;
}

void shutdown_free(struct shutdown *shutdown)
{
    if (shutdown)
        event_free(shutdown->poll);
    free(shutdown);
}

bool shutdown_begin(struct shutdown *shutdown, int64_t drain_ms)
{
    int64_t now = clock_monotonic_ms();
    bool is_first = !shutdown_has_begun(shutdown);

    if (!is_first && (shutdown->api->stopping || now >= shutdown->drain_ends_at))
        return false;
    if (is_first && drain_ms)
        log_info(NULL, "draining; active runs: %d", runner_active(shutdown->api->runner));
    shutdown->began_at = shutdown->began_at ?: now;
    shutdown->drain_ends_at = is_first ? now + drain_ms : now;
    timer_start(shutdown->poll, POLL_MS);
    advance(-1, 0, shutdown);
    return true;
}

bool shutdown_has_begun(const struct shutdown *shutdown)
{
    return shutdown->began_at != 0;
}
