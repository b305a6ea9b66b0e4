#include "server/http/cluster/gateway.h"

#include "base/clock.h"
#include "base/io/timer.h"
#include "base/mem.h"
#include "server/http/cluster/access.h"
#include "server/http/cluster/relay.h"
#include "server/http/connection/connection.h"

#include <event2/event.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

/* For a holder. It outlasts the lease of one that has died. */
#define PATIENCE_MS 10000
#define FIRST_PAUSE_MS 20
#define LONGEST_PAUSE_MS 250
/* A server that has handed a project over may still be sending replies. */
#define LAST_WORD_MS 1000

LIST_HEAD(visits, visit);

struct project_state {
    char name[NAME_SIZE];
    int64_t access_read; /* From this one on, the keys are as the last holder left them. */
    bool refreshing;
    struct visits served, released; /* The requests that it cannot leave before. */
};

/* The gateway's part of a request. */
struct visit {
    struct gateway *gateway;
    struct request *request;
    LIST_ENTRY(visit) link; /* Among the gateway's `relayed`, or in a list of its project. */
    char exchange[ID_SIZE]; /* If it is from a peer. */
    char project[NAME_SIZE];
    struct query segments; /* For its route's `locate`. */
    bool has_caught_up, is_located, was_lost;
    struct relay *relay;
    struct event *timer; /* Ends a pause, or looks after the relay. */
    int64_t deadline_ms, pause_ms;
    char *obstacle; /* Why the last sending failed, or NULL. */
};

struct gateway {
    struct event_base *base;
    struct cluster *cluster;
    const struct route_table *tables;
    const struct auth *auth;
    struct peers *peers;
    struct map projects, visits_by_exchange;
    struct visits relayed;
    void (*changed)(void *arg); /* Set while it drains. */
    void *changed_arg;
};

static struct project_state *state_of(struct gateway *gateway, const char *project)
{
    struct project_state *state = map_get(&gateway->projects, project);

    if (!state) {
        state = xnew(struct project_state, .access_read = 1);
        snprintf(state->name, sizeof(state->name), "%s", project);
        map_put(&gateway->projects, project, state);
    }
    return state;
}

static void unlist(struct visit *visit)
{
    if (visit->link.le_prev)
        LIST_REMOVE(visit, link);
    visit->link.le_prev = NULL;
}

/* Refuses a request of which nothing has been done. */
static void decline(struct request *request, const struct error *err)
{
    if (err->kind == ERR_UNAVAILABLE)
        request_set_header(request, RETRY_HEADER, "true");
    router_refuse(request, err);
}

static void dispatch_again(void *arg, const struct error *err)
{
    struct visit *visit = arg;
    struct error left;

    if (request_still_wanted(visit->request, &left) < 0)
        request_fail(visit->request, &left);
    else if (err)
        decline(visit->request, err);
    else
        router_dispatch(visit->gateway->tables, visit->gateway->auth, visit->request);
}

static void on_refreshed(void *arg)
{
    ((struct project_state *)arg)->refreshing = false;
}

static void refresh(struct gateway *gateway, const char *project)
{
    struct project_state *state = state_of(gateway, project);

    if (state->refreshing || gateway->changed)
        return;
    state->refreshing = true;
    cluster_refresh(gateway->cluster, project, on_refreshed, state);
}

/* Ends the relay if the other server has lost the lease and is silent, or cannot be reached. */
static void look_after_relay(struct visit *visit)
{
    struct relay *relay = visit->relay;
    struct peer holder;
    struct error why;
    enum lease_place place = cluster_locate(visit->gateway->cluster, visit->project, &holder);
    bool has_moved = place == LEASE_HERE ||
                     (place == LEASE_ELSEWHERE && strcmp(holder.url, relay_url(relay)) != 0);

    timer_start(visit->timer, LONGEST_PAUSE_MS);
    if (!relay_was_sent(relay) && !visit->deadline_ms)
        visit->deadline_ms = clock_monotonic_ms() + PATIENCE_MS;
    if (relay_was_sent(relay) ? has_moved && relay_silence_ms(relay) >= LAST_WORD_MS
                              : has_moved || clock_monotonic_ms() >= visit->deadline_ms) {
        error_set(&why, ERR_UNAVAILABLE, "not_held", "%s does not answer", relay_url(relay));
        relay_abandon(relay, &why);
    }
}

static void on_timer(evutil_socket_t fd, short what, void *arg)
{
    struct visit *visit = arg;

    if (visit->relay) {
        look_after_relay(visit);
        return;
    }
    connection_unwatch(visit->request->connection);
    dispatch_again(visit, NULL);
}

static void set_timer(struct visit *visit, int64_t ms)
{
    if (!visit->timer)
        visit->timer = evtimer_new(visit->gateway->base, on_timer, visit);
    timer_start(visit->timer, ms);
}

static void on_client_left(void *arg)
{
    struct error err;

    error_set(&err, ERR_INVALID, "invalid_request", "the client has left");
    request_fail(((struct visit *)arg)->request, &err);
}

/* A request from a peer goes back at once, and waits there. */
static void await_holder(struct visit *visit)
{
    struct request *request = visit->request;
    int64_t now = clock_monotonic_ms();
    struct error err;

    refresh(visit->gateway, visit->project);
    if (!visit->deadline_ms)
        visit->deadline_ms = now + PATIENCE_MS;
    if (request->is_from_peer || visit->gateway->changed || now >= visit->deadline_ms) {
        error_set(&err, ERR_UNAVAILABLE, "project_moving",
                  "no server serves the project %s for the moment%s%s; it is safe to send "
                  "the request again",
                  visit->project, visit->obstacle ? ": " : "", visit->obstacle ?: "");
        decline(request, &err);
        return;
    }
    visit->pause_ms = MIN(MAX(FIRST_PAUSE_MS, 2 * visit->pause_ms), LONGEST_PAUSE_MS);
    set_timer(visit, visit->pause_ms);
    connection_watch(request->connection, on_client_left, visit);
}

static void refuse_as_lost(struct visit *visit, const struct error *why)
{
    struct request *request = visit->request;
    struct error err;

    /* OpenAI's SDKs, and E2B's, would otherwise send it again by themselves. */
    if (!request_header(request, "Idempotency-Key") && !request->route->confirms_delivery)
        request_set_header(request, RETRY_HEADER, "false");
    request_set_header(request, "Should-Retry", "false");
    error_set(&err, ERR_UNAVAILABLE, "holder_lost",
              "the server that held the project %s was lost, and may have acted on the request: %s",
              visit->project, why->message);
    router_refuse(request, &err);
}

static void on_relay_failed(void *arg, bool may_have_acted, const struct error *why)
{
    struct visit *visit = arg;
    struct request *request = visit->request;
    bool only_reads = strcmp(request->method, "GET") == 0 || strcmp(request->method, "HEAD") == 0;

    visit->relay = NULL;
    unlist(visit);
    if (why->kind != ERR_UNAVAILABLE) {
        request_fail(request, why);
        return;
    }
    /* Only once, in case it is the request that ends its holders. */
    if (may_have_acted && (!only_reads || visit->was_lost)) {
        refuse_as_lost(visit, why);
        return;
    }
    if (may_have_acted) {
        visit->was_lost = true;
        visit->deadline_ms = 0;
    }
    free(visit->obstacle);
    visit->obstacle = xstrdup(why->message);
    await_holder(visit);
}

static void forward(struct visit *visit, const struct peer *holder)
{
    struct gateway *gateway = visit->gateway;

    visit->request->let_go = gateway->changed;
    visit->relay =
        relay_start(gateway->base, gateway->peers, holder, visit->request, on_relay_failed, visit);
    LIST_INSERT_HEAD(&gateway->relayed, visit, link);
    set_timer(visit, LONGEST_PAUSE_MS);
}

static int locate(struct db *db, void *arg, struct error *err)
{
    struct visit *visit = arg;

    return visit->request->route->locate(db, &visit->segments, visit->project, err);
}

static void start_locating(struct visit *visit)
{
    struct error err;

    visit->is_located = true;
    if (router_read_segments(visit->request, &visit->segments, &err) < 0)
        decline(visit->request, &err);
    else
        store_lookup(visit->gateway->auth->store, NULL, locate, dispatch_again, visit);
}

static void catch_up(struct visit *visit)
{
    visit->has_caught_up = true;
    access_await(visit->gateway->auth->access, dispatch_again, visit);
}

/* Returns whether it is this server's to serve now, and otherwise takes it. */
static bool find_holder(struct visit *visit)
{
    struct gateway *gateway = visit->gateway;
    struct project_state *state = state_of(gateway, visit->project);
    struct peer holder;

    if (cluster_holds(gateway->cluster, visit->project)) {
        if (access_has(gateway->auth->access, state->access_read) &&
            (visit->has_caught_up || access_is_recent(gateway->auth->access))) {
            LIST_INSERT_HEAD(&state->served, visit, link);
            return true;
        }
        catch_up(visit);
    } else if (!visit->request->is_from_peer &&
               cluster_locate(gateway->cluster, visit->project, &holder) == LEASE_ELSEWHERE) {
        forward(visit, &holder);
    } else {
        await_holder(visit);
    }
    return false;
}

bool gateway_admits(struct request *request, const struct error *refusal)
{
    struct visit *visit = request->visit;
    const struct route *route = request->route;
    enum route_place place = route ? route->place : SERVED_HERE;
    bool is_unknown = refusal && refusal->kind == ERR_UNAUTHORIZED;
    struct error err;

    if (store_available(visit->gateway->auth->store, &err) < 0) {
        if (place == SERVED_HERE)
            return true;
        decline(request, &err);
        return false;
    }
    if ((is_unknown || place == SERVED_ANYWHERE) && !visit->has_caught_up) {
        catch_up(visit);
        return false;
    }
    if (refusal || place != SERVED_BY_HOLDER)
        return true;
    if (!route->locate) {
        memcpy(visit->project, request->caller.project, NAME_SIZE);
    } else if (!visit->is_located) {
        start_locating(visit);
        return false;
    }
    return find_holder(visit);
}

static void let_go(struct request *request)
{
    request->let_go = true;
    if (request->connection)
        connection_release(request->connection);
}

static void take_notice(struct gateway *gateway, struct request *request,
                        const struct peer_claim *claim)
{
    static const struct route route = {"POST", NOTICE_PATH};
    struct visit *subject = map_get(&gateway->visits_by_exchange, claim->exchange);

    if (claim->notice == NOTICE_LET_GO && subject)
        let_go(subject->request);
    else
        peers_note(gateway->peers, claim->exchange, claim->notice);
    request->route = &route;
    request_reply(request, 204, "application/json", &(struct buf){0});
}

bool gateway_receive(struct gateway *gateway, struct request *request)
{
    struct peer_claim claim = {0};
    struct error err;
    int from_peer = peers_read_claim(gateway->peers, request, &claim, &err);

    if (from_peer < 0) {
        request_fail(request, &err);
        return false;
    }
    request->is_from_peer = from_peer;
    if (claim.notice != NOTICE_NONE) {
        take_notice(gateway, request, &claim);
        return false;
    }
    request->visit = xnew(struct visit, gateway, request);
    if (from_peer) {
        request->over_tls = claim.over_tls;
        request->let_go = claim.let_go || peers_have_let_go(gateway->peers, claim.exchange);
        request_set_header(request, PEER_HEADER, claim.exchange);
        memcpy(request->visit->exchange, claim.exchange, ID_SIZE);
        map_put(&gateway->visits_by_exchange, claim.exchange, request->visit);
    }
    return true;
}

void gateway_detach(struct request *request)
{
    struct visit *visit = request->visit;

    unlist(visit);
    request->let_go = false;
    if (map_get(&visit->gateway->visits_by_exchange, visit->exchange) == visit)
        map_remove(&visit->gateway->visits_by_exchange, visit->exchange);
}

void gateway_confirm(const struct request *request, delivery_done *done, void *arg)
{
    const struct visit *visit = request->visit;

    peers_await(visit->gateway->peers, visit->exchange, done, arg);
}

void gateway_forget(struct request *request)
{
    struct visit *visit = request->visit;

    gateway_detach(request);
    if (visit->timer)
        event_free(visit->timer);
    query_free(&visit->segments);
    free(visit->obstacle);
    free(visit);
}

static void on_taken(void *arg, const char *project)
{
    struct gateway *gateway = arg;

    state_of(gateway, project)->access_read = access_ask(gateway->auth->access);
}

static void on_leaving(void *arg, const char *project)
{
    struct project_state *state = state_of(arg, project);
    struct visit *visit;

    /* Letting one go may answer others. */
    while ((visit = LIST_FIRST(&state->served))) {
        unlist(visit);
        LIST_INSERT_HEAD(&state->released, visit, link);
        let_go(visit->request);
    }
}

static bool has_left(void *arg, const char *project)
{
    on_leaving(arg, project);
    return LIST_EMPTY(&state_of(arg, project)->released);
}

static bool any_cannot_resume(const struct visits *visits)
{
    const struct visit *visit;

    LIST_FOREACH (visit, visits, link)
        if (visit->request->route->cannot_resume)
            return true;
    return false;
}

static enum project_load load_of(void *arg, const char *project)
{
    return any_cannot_resume(&state_of(arg, project)->served) ? PROJECT_WRITING : PROJECT_IDLE;
}

bool gateway_is_needed(const struct gateway *gateway)
{
    return gateway && any_cannot_resume(&gateway->relayed);
}

static void on_quiet(void *arg)
{
    const struct gateway *gateway = arg;

    if (gateway->changed)
        gateway->changed(gateway->changed_arg);
}

struct gateway *gateway_new(struct event_base *base, struct cluster *cluster,
                            const struct route_table *tables, const struct auth *auth,
                            const char *secret)
{
    struct gateway *gateway = xnew(struct gateway, base, cluster, tables, auth);

    gateway->peers = peers_new(base, secret, on_quiet, gateway);
    cluster_observe(cluster,
                    &(struct lease_observer){on_taken, on_leaving, has_left, gateway, load_of});
    return gateway;
}

void gateway_drain(struct gateway *gateway, void (*changed)(void *arg), void *arg)
{
    struct visit *visit;

    gateway->changed = changed;
    gateway->changed_arg = arg;
    LIST_FOREACH (visit, &gateway->relayed, link)
        relay_let_go(visit->relay);
}

bool gateway_is_quiet(const struct gateway *gateway)
{
    return peers_are_quiet(gateway->peers);
}

void gateway_close(struct gateway *gateway)
{
    gateway->changed = NULL;
    peers_end_waits(gateway->peers);
    access_close(gateway->auth->access);
}

void gateway_free(struct gateway *gateway)
{
    if (!gateway)
        return;
    peers_free(gateway->peers);
    map_free_with_values(&gateway->projects);
    free(gateway);
}
