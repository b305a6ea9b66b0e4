#include "server/cluster/cluster.h"

#include "base/buf.h"
#include "base/io/timer.h"
#include "base/log.h"
#include "base/mem.h"
#include "server/cluster/balance.h"
#include "server/cluster/heartbeat.h"
#include "server/cluster/outage.h"
#include "storage/index/steps.h"
#include "storage/store.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>
#include <sys/queue.h>

#define WATCH_MS 200
#define HANDOVER_POLL_MS 20
#define REFRESH_MS 1000
/* How long the evening out waits for a project with no write in flight. */
#define QUIET_MS 10000
/* At a start, when the machine may be busy with others. */
#define JOIN_MS 15000

enum holding_state {
    HOLDING_HELD,
    HOLDING_LEAVING,
    HOLDING_RELEASING,
    HOLDING_RELEASED, /* Kept until a table is read that cannot show it as held. */
};

/* A project that this server has a lease on. */
struct holding {
    LIST_ENTRY(holding) link;
    struct cluster *cluster;
    char project[NAME_SIZE];
    enum holding_state state;
    int64_t released_serial;
    bool is_unindexed; /* The last try met an outage. */
};

struct refresh {
    STAILQ_ENTRY(refresh) link;
    int64_t serial, due;
    void (*done)(void *arg);
    void *arg;
};

struct cluster {
    struct event_base *base;
    struct store *store;
    struct heartbeat *heartbeat; /* NULL unless the store is shared. */
    int64_t epoch;
    struct server_profile profile;
    struct lease_observer *observers;
    size_t observer_count;
    struct event *watch;
    STAILQ_HEAD(, refresh) refreshes;

    struct lease_table table;
    int64_t table_serial;
    int64_t taking_serial; /* Of the last order to take projects. */
    LIST_HEAD(, holding) holdings;
    struct map by_project;
    int64_t uneven_since, away_since; /* Or 0. */
    bool is_handing_over, is_deposed, is_detached;
};

#define each_observer(observer, cluster, function)                                            \
    for (const struct lease_observer *observer = (cluster)->observers;                        \
         observer && observer < (cluster)->observers + (cluster)->observer_count; observer++) \
        if (observer->function)

void cluster_observe(struct cluster *cluster, const struct lease_observer *observer)
{
    *array_push(cluster->observers, cluster->observer_count) = *observer;
}

bool cluster_holds(const struct cluster *cluster, const char *project)
{
    const struct holding *holding = map_get(&cluster->by_project, project);

    return !cluster->heartbeat ||
           (holding && holding->state == HOLDING_HELD && !cluster->is_deposed);
}

enum lease_place cluster_locate(const struct cluster *cluster, const char *project,
                                struct peer *holder)
{
    if (cluster_holds(cluster, project))
        return LEASE_HERE;
    const struct lease_row *lease = lease_table_lease(&cluster->table, project);
    const struct server_row *server =
        lease ? lease_table_server(&cluster->table, lease->epoch) : NULL;
    if (!server || lease->leaving || server->epoch == cluster->epoch ||
        server->state == SERVER_GONE || server->is_expired)
        return LEASE_MOVING;
    *holder = (struct peer){server->url, server->tls_key};
    return LEASE_ELSEWHERE;
}

int cluster_lease_count(const struct cluster *cluster)
{
    const struct holding *holding;
    int count = 0;

    LIST_FOREACH (holding, &cluster->holdings, link)
        count += holding->state != HOLDING_RELEASED;
    return count;
}

/* Apart from its holding, which may be forgotten while the store has it. */
struct indexing {
    struct cluster *cluster;
    char project[NAME_SIZE];
};

/* What a server on SQLite does at its start. Here only a project's holder may write its rows. */
static int index_runs(struct db *db, void *indexing, struct error *err)
{
    return steps_index_project(db, ((const struct indexing *)indexing)->project, err);
}

static void on_indexed(void *arg, const struct error *err)
{
    scoped_free struct indexing *indexing = arg;
    struct holding *holding = map_get(&indexing->cluster->by_project, indexing->project);

    if (err && !error_is_outage(err))
        log_warn(NULL, "cannot look for runs of %s to index: %s", indexing->project, err->message);
    else if (err && holding)
        holding->is_unindexed = true;
}

static void start_indexing(struct holding *holding)
{
    struct indexing *indexing = xnew(struct indexing, holding->cluster);

    holding->is_unindexed = false;
    memcpy(indexing->project, holding->project, NAME_SIZE);
    store_write(holding->cluster->store, index_runs, on_indexed, indexing);
}

static void take_up(struct cluster *cluster, const char *project)
{
    struct holding *holding = xnew(struct holding, .cluster = cluster);

    snprintf(holding->project, sizeof(holding->project), "%s", project);
    LIST_INSERT_HEAD(&cluster->holdings, holding, link);
    map_put(&cluster->by_project, project, holding);
    log_info(NULL, "holds the project %s", project);
    start_indexing(holding);
    each_observer (observer, cluster, taken)
        observer->taken(observer->arg, project);
}

static void forget(struct holding *holding)
{
    map_remove(&holding->cluster->by_project, holding->project);
    LIST_REMOVE(holding, link);
    free(holding);
}

static void begin_handover(struct holding *holding)
{
    struct cluster *cluster = holding->cluster;

    holding->state = HOLDING_LEAVING;
    log_info(NULL, "is handing the project %s over", holding->project);
    each_observer (observer, cluster, leaving)
        observer->leaving(observer->arg, holding->project);
    heartbeat_hurry(cluster->heartbeat);
    timer_start(cluster->watch, 0);
}

static int release(struct db *db, void *holding, struct error *err)
{
    return leases_release(db, ((const struct holding *)holding)->project, err);
}

static void on_released(void *arg, const struct error *err)
{
    struct holding *holding = arg;

    holding->state = err ? HOLDING_LEAVING : HOLDING_RELEASED;
    if (err)
        return;
    holding->released_serial = heartbeat_hurry(holding->cluster->heartbeat);
    log_info(NULL, "has let go of the project %s", holding->project);
}

/* The lease goes by the store's own writer, and so after every write that was queued under it. */
static void advance_handover(struct holding *holding)
{
    struct cluster *cluster = holding->cluster;

    each_observer (observer, cluster, has_left)
        if (!observer->has_left(observer->arg, holding->project))
            return;
    holding->state = HOLDING_RELEASING;
    store_write_urgent(cluster->store, release, on_released, holding);
}

static enum project_load load_of(const struct cluster *cluster, const char *project)
{
    enum project_load most = PROJECT_IDLE;

    each_observer (observer, cluster, load) {
        enum project_load load = observer->load(observer->arg, project);
        most = MAX(most, load);
    }
    return most;
}

/* Hands over the project that will be missed least. */
static void even_out(struct cluster *cluster, const enum lease_move *moves)
{
    struct holding *chosen = NULL, *holding;
    enum project_load least = PROJECT_WRITING;

    LIST_FOREACH (holding, &cluster->holdings, link)
        if (holding->state != HOLDING_HELD)
            return;
    for (size_t i = 0; i < cluster->table.lease_count && least != PROJECT_IDLE; i++) {
        const char *project = cluster->table.leases[i].project;
        if (moves[i] != MOVE_GIVE)
            continue;
        enum project_load load = load_of(cluster, project);
        if (!chosen || load < least) {
            chosen = map_get(&cluster->by_project, project);
            least = load;
        }
    }
    int64_t now = clock_monotonic_ms();
    cluster->uneven_since = chosen ? cluster->uneven_since ?: now : 0;
    if (chosen && (least != PROJECT_WRITING || now - cluster->uneven_since >= QUIET_MS)) {
        cluster->uneven_since = 0;
        begin_handover(chosen);
    }
}

static void add_name(struct buf *names, const char *name)
{
    buf_printf(names, "%s%s", names->len ? " " : "", name);
}

static void follow_table(struct cluster *cluster)
{
    scoped_free enum lease_move *moves = balance_plan(&cluster->table, cluster->epoch);
    scoped_buf struct buf to_take = {0}, leaving = {0};

    for (size_t i = 0; i < cluster->table.lease_count; i++) {
        const struct lease_row *lease = &cluster->table.leases[i];
        if (moves[i] == MOVE_TAKE && cluster->profile.state == SERVER_LIVE)
            add_name(&to_take, lease->project);
        if (lease->epoch != cluster->epoch)
            continue;
        if (!map_get(&cluster->by_project, lease->project))
            take_up(cluster, lease->project);
        struct holding *holding = map_get(&cluster->by_project, lease->project);
        if (lease->leaving && holding->state == HOLDING_HELD)
            begin_handover(holding);
        else if (!lease->leaving && holding->state == HOLDING_LEAVING)
            add_name(&leaving, lease->project);
    }
    if (to_take.len || leaving.len) {
        int64_t serial = heartbeat_order(cluster->heartbeat, buf_str(&to_take), buf_str(&leaving));
        cluster->taking_serial = to_take.len ? serial : cluster->taking_serial;
    }
    even_out(cluster, moves);
}

static bool has_caught_up(const struct cluster *cluster, int64_t serial)
{
    return cluster->table_serial >= MAX(serial, cluster->taking_serial);
}

/* A refresh that one of these asks for is not completed with them. */
static void complete_refreshes(struct cluster *cluster)
{
    STAILQ_HEAD(, refresh) ready = STAILQ_HEAD_INITIALIZER(ready);
    struct refresh *refresh;

    while ((refresh = STAILQ_FIRST(&cluster->refreshes)) &&
           (cluster->is_detached || has_caught_up(cluster, refresh->serial) ||
            clock_monotonic_ms() >= refresh->due)) {
        STAILQ_REMOVE_HEAD(&cluster->refreshes, link);
        STAILQ_INSERT_TAIL(&ready, refresh, link);
    }
    while ((refresh = STAILQ_FIRST(&ready))) {
        STAILQ_REMOVE_HEAD(&ready, link);
        refresh->done(refresh->arg);
        free(refresh);
    }
}

void cluster_refresh(struct cluster *cluster, const char *project, void (*done)(void *arg),
                     void *arg)
{
    struct refresh *refresh =
        xnew(struct refresh, .due = clock_monotonic_ms() + REFRESH_MS, .done = done, .arg = arg);

    STAILQ_INSERT_TAIL(&cluster->refreshes, refresh, link);
    if (cluster->heartbeat && !cluster->is_detached)
        refresh->serial = heartbeat_hurry(cluster->heartbeat);
    else
        timer_start(cluster->watch, 0);
}

static void log_moves(const struct cluster *cluster, const struct lease_table *fresh)
{
    for (size_t i = 0; i < fresh->lease_count; i++) {
        const struct lease_row *lease = &fresh->leases[i];
        const struct lease_row *before = lease_table_lease(&cluster->table, lease->project);
        const struct server_row *holder = lease_table_server(fresh, lease->epoch);
        if (holder && lease->epoch != cluster->epoch && (!before || before->epoch != lease->epoch))
            log_info(NULL, "the project %s is held by server %" PRId64 " (%s)", lease->project,
                     holder->epoch, holder->url);
    }
}

static void on_report(void *arg, struct lease_table *table, int64_t serial)
{
    struct cluster *cluster = arg;

    if (cluster->is_detached || cluster->is_deposed)
        return;
    log_moves(cluster, table);
    lease_table_free(&cluster->table);
    cluster->table = *table;
    cluster->table_serial = serial;
    *table = (struct lease_table){0};
    for (struct holding *holding = LIST_FIRST(&cluster->holdings), *next; holding; holding = next) {
        const struct lease_row *lease = lease_table_lease(&cluster->table, holding->project);
        next = LIST_NEXT(holding, link);
        if (holding->state == HOLDING_RELEASED && serial >= holding->released_serial)
            forget(holding);
        else if (holding->state < HOLDING_RELEASING && (!lease || lease->epoch != cluster->epoch))
            store_set_deposed(cluster->store);
    }
    if (!store_deposed(cluster->store))
        follow_table(cluster);
    complete_refreshes(cluster);
}

static void watch_database(struct cluster *cluster)
{
    struct error err;
    bool is_away = heartbeat_check(cluster->heartbeat, &err) < 0;

    if (is_away == (cluster->away_since != 0))
        return;
    if (is_away)
        log_error(NULL, "runs stand still until the database is back: %s", err.message);
    else
        log_info(NULL, "the database is back, and runs go on");
    cluster->away_since = is_away ? clock_monotonic_ms() : 0;
    each_observer (observer, cluster, away)
        observer->away(observer->arg, is_away);
}

/* Returns how soon to look again. */
static int64_t watch_leases(struct cluster *cluster)
{
    int64_t rest_ms = WATCH_MS;
    struct holding *holding;

    if (cluster->is_deposed)
        return rest_ms;
    if (store_deposed(cluster->store)) {
        cluster->is_deposed = true;
        heartbeat_hurry(cluster->heartbeat);
        each_observer (observer, cluster, deposed)
            observer->deposed(observer->arg);
        return rest_ms;
    }
    watch_database(cluster);
    LIST_FOREACH (holding, &cluster->holdings, link) {
        if (holding->state == HOLDING_HELD && holding->is_unindexed && !cluster->away_since)
            start_indexing(holding);
        if (holding->state == HOLDING_LEAVING && !cluster->away_since) {
            advance_handover(holding);
            rest_ms = HANDOVER_POLL_MS;
        }
    }
    return rest_ms;
}

static void on_watch(evutil_socket_t fd, short what, void *arg)
{
    struct cluster *cluster = arg;

    if (cluster->heartbeat && !cluster->is_detached)
        timer_start(cluster->watch, watch_leases(cluster));
    complete_refreshes(cluster);
}

struct cluster *cluster_new(struct event_base *base, struct store *store, struct error *err)
{
    struct cluster *cluster = xnew(struct cluster, base, store, .epoch = store_epoch(store));

    STAILQ_INIT(&cluster->refreshes);
    cluster->watch = evtimer_new(base, on_watch, cluster);
    if (!store_is_shared(store))
        return cluster;
    cluster->heartbeat = heartbeat_start(base, store, on_report, cluster, err);
    if (cluster->heartbeat)
        return cluster;
    cluster_free(cluster);
    return NULL;
}

void cluster_describe(struct cluster *cluster, const struct cluster_profile *profile)
{
    if (!cluster->heartbeat)
        return;
    server_profile_free(&cluster->profile);
    cluster->profile = (struct server_profile){
        cluster->profile.state, profile->paused, xstrdup(profile->address.url),
        xstrdup(profile->address.tls_key), xstrdup(profile->projects)};
    heartbeat_describe(cluster->heartbeat, &cluster->profile);
}

int cluster_join(struct cluster *cluster, const struct cluster_profile *profile, struct error *err)
{
    int64_t give_up_at = clock_monotonic_ms() + JOIN_MS;

    if (!cluster->heartbeat)
        return 0;
    log_info(NULL, "joins as server %" PRId64 ", which others reach at %s", cluster->epoch,
             profile->address.url);
    cluster->profile.state = SERVER_LIVE;
    cluster_describe(cluster, profile);
    int64_t serial = heartbeat_hurry(cluster->heartbeat);
    timer_start(cluster->watch, WATCH_MS);
    while (!has_caught_up(cluster, serial)) {
        if (store_deposed(cluster->store))
            return store_available(cluster->store, err);
        if (clock_monotonic_ms() >= give_up_at && heartbeat_check(cluster->heartbeat, err) < 0)
            return -1;
        event_base_loop(cluster->base, EVLOOP_ONCE);
    }
    return 0;
}

bool cluster_leave(struct cluster *cluster, bool at_once)
{
    struct holding *holding;

    if (!cluster->heartbeat || cluster->is_deposed)
        return false;
    if (cluster->profile.state != SERVER_LEAVING) {
        cluster->profile.state = SERVER_LEAVING;
        /* Nothing is handed over before a table that shows who is there now. */
        cluster->taking_serial = heartbeat_describe(cluster->heartbeat, &cluster->profile);
    }
    if (!has_caught_up(cluster, 0))
        return !cluster->away_since;
    if (!balance_has_successor(&cluster->table, cluster->epoch))
        return false;
    cluster->is_handing_over = true;
    LIST_FOREACH (holding, &cluster->holdings, link)
        if (holding->state == HOLDING_HELD &&
            (at_once || load_of(cluster, holding->project) == PROJECT_IDLE))
            begin_handover(holding);
    return cluster_lease_count(cluster) > 0;
}

bool cluster_is_leaving(const struct cluster *cluster)
{
    return cluster->is_handing_over;
}

int64_t cluster_away_ms(const struct cluster *cluster)
{
    return cluster->away_since ? clock_monotonic_ms() - cluster->away_since + 1 : 0;
}

void cluster_detach(struct cluster *cluster)
{
    if (!cluster)
        return;
    cluster->is_detached = true;
    complete_refreshes(cluster);
}

void cluster_free(struct cluster *cluster)
{
    if (!cluster)
        return;
    cluster_detach(cluster);
    store_drain(cluster->store);
    heartbeat_stop(cluster->heartbeat);
    for (struct holding *holding = LIST_FIRST(&cluster->holdings), *next; holding; holding = next) {
        next = LIST_NEXT(holding, link);
        forget(holding);
    }
    lease_table_free(&cluster->table);
    server_profile_free(&cluster->profile);
    event_free(cluster->watch);
    free(cluster->observers);
    free(cluster);
}
