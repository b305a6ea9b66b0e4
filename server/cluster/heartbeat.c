#include "server/cluster/heartbeat.h"

#include "base/buf.h"
#include "base/io/thread.h"
#include "base/io/write_gate.h"
#include "base/log.h"
#include "base/mem.h"
#include "storage/db.h"
#include "storage/directory/restored.h"
#include "storage/store.h"
#include "storage/versions.h"

#include <event2/event.h>
#include <inttypes.h>
#include <poll.h>
#include <pthread.h>
#include <sys/eventfd.h>

#define ROUND_MS 500
#define SHORTEST_REST_MS 20
#define RENEW_MS 900
/* Writes stop this long before the lease ends, for clocks that run at different rates. */
#define MARGIN_MS 1000
#define STATEMENT_MS 3000
/* After an outage every lease has run out. This is the others' time to renew theirs. */
#define GRACE_MS 4000
#define FAILING_MS 1000
#define SILENT_MS 4000
/* A server whose loop is stuck for so long serves nobody, and lets its leases run out. */
#define STUCK_MS 60000
#define TIDY_MS ((int64_t)3600 * 1000)

/* What the loop asks of a round. */
struct orders {
    struct server_profile profile;
    bool has_new_profile;
    struct buf to_take, leaving;
    int64_t serial;
};

struct heartbeat {
    struct store *store;
    heartbeat_report *report;
    void *arg;
    int order_fd, report_fd;
    struct event *on_report;
    pthread_t thread;
    bool is_running;

    /* The thread's own. Times are those of write_gate_now(). */
    struct db *db;
    int64_t renewed_at, in_touch_since, tidy_at;

    pthread_mutex_t mutex; /* Guards the rest. */
    struct orders orders;
    bool is_stopping;
    struct lease_table table;
    int64_t table_serial, unread_since; /* The second is 0 once the loop has the table. */
    int64_t succeeded_at;
    struct error failure; /* Of the last round, if it has a `code`. */
};

static struct server_profile copy_profile(const struct server_profile *profile)
{
    return (struct server_profile){profile->state, profile->paused, xstrdup(profile->url ?: ""),
                                   xstrdup(profile->tls_key ?: ""),
                                   xstrdup(profile->projects ?: "")};
}

static void free_orders(struct orders *orders)
{
    server_profile_free(&orders->profile);
    buf_free(&orders->to_take);
    buf_free(&orders->leaving);
}

/* The lease is counted from before it is asked for, so it ends here before it does there. */
static int renew(struct heartbeat *heartbeat, const struct orders *orders, struct error *err)
{
    int64_t now = write_gate_now();

    if (!orders->has_new_profile && now - heartbeat->renewed_at < RENEW_MS)
        return 0;
    heartbeat->renewed_at = 0;
    int renewed = leases_renew(heartbeat->db, &orders->profile, err);
    if (renewed < 0)
        return -1;
    if (!renewed)
        store_set_deposed(heartbeat->store);
    if (store_deposed(heartbeat->store))
        return store_available(heartbeat->store, err);
    heartbeat->renewed_at = now;
    write_gate_open_until(now + LEASE_MS - MARGIN_MS);
    return 0;
}

/* Returns whether it deposed any. One that cannot be is tried again in the next round. */
static bool depose_the_dead(struct heartbeat *heartbeat, const struct lease_table *table)
{
    bool may_judge = write_gate_now() - heartbeat->in_touch_since >= GRACE_MS, any = false;
    struct error err;

    for (size_t i = 0; i < table->server_count; i++) {
        const struct server_row *server = &table->servers[i];
        bool is_late = server->is_expired && server->state != SERVER_GONE &&
                       server->epoch != store_epoch(heartbeat->store);
        if (!server->is_predecessor && !(is_late && may_judge))
            continue;
        int deposed = leases_depose(heartbeat->db, server->epoch, server->is_predecessor, &err);
        if (deposed < 0)
            log_warn(NULL, "cannot depose server %" PRId64 ": %s", server->epoch, err.message);
        else if (deposed)
            log_warn(NULL, "deposed server %" PRId64 " (%s): %s", server->epoch, server->url,
                     server->is_predecessor ? "it had this data directory, so it has stopped"
                                            : "its lease ran out");
        any |= deposed > 0;
    }
    return any;
}

static int run_round(struct heartbeat *heartbeat, const struct orders *orders,
                     struct lease_table *table, struct error *err)
{
    struct db *db = heartbeat->db;

    if (renew(heartbeat, orders, err) < 0 || versions_refresh(db, err) < 0 ||
        (orders->to_take.len && leases_take(db, orders->to_take.data, err) < 0) ||
        (orders->leaving.len && leases_mark_leaving(db, orders->leaving.data, err) < 0) ||
        leases_read(db, table, err) < 0)
        return -1;
    int64_t now = write_gate_now();
    if (!heartbeat->in_touch_since || now - heartbeat->succeeded_at > LEASE_MS / 2)
        heartbeat->in_touch_since = now;
    if (now >= heartbeat->tidy_at) {
        heartbeat->tidy_at = now + TIDY_MS;
        leases_tidy(db, IGNORE_ERROR);
    }
    if (!depose_the_dead(heartbeat, table))
        return 0;
    lease_table_free(table);
    return leases_read(db, table, err);
}

/* Returns false if there are to be no more rounds. */
static bool take_orders(struct heartbeat *heartbeat, struct orders *orders, bool *is_stuck)
{
    eventfd_t count;

    pthread_mutex_lock(&heartbeat->mutex);
    eventfd_read(heartbeat->order_fd, &count);
    *orders = heartbeat->orders;
    heartbeat->orders = (struct orders){copy_profile(&orders->profile), .serial = orders->serial};
    *is_stuck = orders->profile.state != SERVER_STARTING && heartbeat->unread_since &&
                write_gate_now() - heartbeat->unread_since > STUCK_MS;
    bool goes_on = !heartbeat->is_stopping;
    pthread_mutex_unlock(&heartbeat->mutex);
    return goes_on && !store_deposed(heartbeat->store);
}

static void beat(struct heartbeat *heartbeat, const struct orders *orders)
{
    struct lease_table table = {0};
    struct error err = {0};
    bool failed = run_round(heartbeat, orders, &table, &err) < 0;

    pthread_mutex_lock(&heartbeat->mutex);
    heartbeat->failure = failed ? err : (struct error){0};
    if (failed) {
        heartbeat->in_touch_since = 0;
        lease_table_free(&table);
    } else {
        lease_table_free(&heartbeat->table);
        heartbeat->table = table;
        heartbeat->table_serial = orders->serial;
        heartbeat->succeeded_at = write_gate_now();
        heartbeat->unread_since = heartbeat->unread_since ?: heartbeat->succeeded_at;
        eventfd_write(heartbeat->report_fd, 1);
    }
    pthread_mutex_unlock(&heartbeat->mutex);
}

/* What was lost may hold writes, so runs must ask before they write. This comes as early as it can,
 * since others take this server's projects once its grace is over. */
static void mark_restored(struct db *db)
{
    struct error err;

    db_set_deadline(db, 0);
    if (db_run(db, &err, "BEGIN", "") < 0 || restored_mark(db, true, &err) < 0 ||
        db_run(db, &err, "COMMIT", "") < 0)
        log_error(NULL, "cannot mark runs as restored yet: %s", err.message);
    db_run(db, IGNORE_ERROR, "ROLLBACK", "");
    db_set_deadline(db, STATEMENT_MS);
}

static void *thread_main(void *arg)
{
    struct heartbeat *heartbeat = arg;
    struct orders orders;
    bool is_stuck;

    while (take_orders(heartbeat, &orders, &is_stuck)) {
        if (!is_stuck)
            beat(heartbeat, &orders);
        free_orders(&orders);
        poll(NULL, 0, SHORTEST_REST_MS);
        poll(&(struct pollfd){heartbeat->order_fd, POLLIN}, 1, ROUND_MS - SHORTEST_REST_MS);
    }
    free_orders(&orders);
    write_gate_open_until(0);
    if (store_lost_commits(heartbeat->store))
        mark_restored(heartbeat->db);
    return NULL;
}

static void on_report(evutil_socket_t fd, short what, void *arg)
{
    struct heartbeat *heartbeat = arg;
    eventfd_t count;

    pthread_mutex_lock(&heartbeat->mutex);
    bool is_new = eventfd_read(fd, &count) == 0;
    struct lease_table table = heartbeat->table;
    int64_t serial = heartbeat->table_serial;
    heartbeat->table = (struct lease_table){0};
    heartbeat->unread_since = 0;
    pthread_mutex_unlock(&heartbeat->mutex);
    if (is_new)
        heartbeat->report(heartbeat->arg, &table, serial);
    lease_table_free(&table);
}

static int start_thread(struct heartbeat *heartbeat, struct event_base *base, struct error *err)
{
    if (heartbeat->order_fd < 0 || heartbeat->report_fd < 0)
        return error_errno(err, "cannot make an event descriptor");
    heartbeat->on_report =
        event_new(base, heartbeat->report_fd, EV_READ | EV_PERSIST, on_report, heartbeat);
    event_add(heartbeat->on_report, NULL);
    heartbeat->is_running = thread_start(&heartbeat->thread, thread_main, heartbeat, err) == 0;
    return heartbeat->is_running ? 0 : -1;
}

struct heartbeat *heartbeat_start(struct event_base *base, struct store *store,
                                  heartbeat_report *report, void *arg, struct error *err)
{
    struct heartbeat *heartbeat = xnew(
        struct heartbeat, store, report, arg, .order_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK),
        .report_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), .db = store_connect(store),
        .mutex = PTHREAD_MUTEX_INITIALIZER,
        .orders.profile = copy_profile(&(struct server_profile){0}),
        .succeeded_at = write_gate_now());

    db_set_deadline(heartbeat->db, STATEMENT_MS);
    if (write_gate_arm(err) == 0 && start_thread(heartbeat, base, err) == 0)
        return heartbeat;
    heartbeat_stop(heartbeat);
    return NULL;
}

void heartbeat_stop(struct heartbeat *heartbeat)
{
    struct error err;

    if (!heartbeat)
        return;
    if (heartbeat->is_running) {
        pthread_mutex_lock(&heartbeat->mutex);
        heartbeat->is_stopping = true;
        pthread_mutex_unlock(&heartbeat->mutex);
        eventfd_write(heartbeat->order_fd, 1);
        pthread_join(heartbeat->thread, NULL);
    }
    /* A second try has a new connection, if whoever deposed this server ended the old one. */
    int status = -1;
    for (int tries = 0; status < 0 && tries < 2; tries++)
        status = leases_stop(heartbeat->db, &err);
    if (status < 0)
        log_warn(NULL, "cannot record that this server has stopped: %s", err.message);
    db_close(heartbeat->db);
    if (heartbeat->on_report)
        event_free(heartbeat->on_report);
    close_indirect(&heartbeat->order_fd);
    close_indirect(&heartbeat->report_fd);
    free_orders(&heartbeat->orders);
    lease_table_free(&heartbeat->table);
    free(heartbeat);
}

static int64_t send_and_unlock(struct heartbeat *heartbeat)
{
    int64_t serial = ++heartbeat->orders.serial;

    eventfd_write(heartbeat->order_fd, 1);
    pthread_mutex_unlock(&heartbeat->mutex);
    return serial;
}

int64_t heartbeat_describe(struct heartbeat *heartbeat, const struct server_profile *profile)
{
    pthread_mutex_lock(&heartbeat->mutex);
    server_profile_free(&heartbeat->orders.profile);
    heartbeat->orders.profile = copy_profile(profile);
    heartbeat->orders.has_new_profile = true;
    return send_and_unlock(heartbeat);
}

int64_t heartbeat_order(struct heartbeat *heartbeat, const char *to_take, const char *leaving)
{
    pthread_mutex_lock(&heartbeat->mutex);
    buf_free(&heartbeat->orders.to_take);
    buf_free(&heartbeat->orders.leaving);
    buf_puts(&heartbeat->orders.to_take, to_take);
    buf_puts(&heartbeat->orders.leaving, leaving);
    return send_and_unlock(heartbeat);
}

int64_t heartbeat_hurry(struct heartbeat *heartbeat)
{
    pthread_mutex_lock(&heartbeat->mutex);
    return send_and_unlock(heartbeat);
}

int heartbeat_check(struct heartbeat *heartbeat, struct error *err)
{
    pthread_mutex_lock(&heartbeat->mutex);
    int64_t silent_ms = write_gate_now() - heartbeat->succeeded_at;
    *err = heartbeat->failure;
    pthread_mutex_unlock(&heartbeat->mutex);
    if (err->code)
        return silent_ms > FAILING_MS ? -1 : 0;
    return silent_ms > SILENT_MS ? error_set(err, ERR_UNAVAILABLE, "database_unavailable",
                                             "the database does not answer")
                                 : 0;
}
