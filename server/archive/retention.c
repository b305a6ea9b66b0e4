#include "server/archive/retention.h"

#include "base/clock.h"
#include "base/io/timer.h"
#include "base/json/write.h"
#include "base/log.h"
#include "base/mem.h"
#include "server/archive/shared_sweep.h"
#include "server/archive/sweep.h"
#include "server/cluster/cluster.h"
#include "server/cluster/outage.h"
#include "storage/store.h"
#include "storage/tables/removal.h"

#include <event2/event.h>
#include <stdio.h>
#include <string.h>

#define AGAIN_MS 2000
#define INTERVAL_MS ((int64_t)15 * 60 * 1000)
#define DAY_MS ((int64_t)24 * 3600 * 1000)

struct retention {
    struct retention_parts parts;
    struct sweep *sweep; /* Or else: */
    struct shared_sweep *shared_sweep;
    struct event *timer;
    bool stopping;

    /* The pass in the background, which deletes one family a commit. */
    int64_t before_ms;
    char cursor[ID_SIZE];
    bool seen_all;
    bool has_missed; /* It met an outage, or a project has been taken since it began. */
    char **expired;
    size_t count;
};

struct deletion {
    struct retention *retention;
    char run[ID_SIZE], family[ID_SIZE];
    struct removal removal;
    struct buf deleted;
    retention_done *done;
    void *arg;
};

static void request_sweep(struct retention *retention)
{
    if (retention->sweep)
        sweep_request(retention->sweep);
    else
        shared_sweep_request(retention->shared_sweep);
}

static void note_deleted(void *deleted, const char *id)
{
    json_put_str(deleted, NULL, id);
}

static int delete_rows(struct db *db, void *arg, struct error *err)
{
    struct deletion *deletion = arg;

    json_open(&deletion->deleted, NULL, '[');
    int status = removal_delete(db, &deletion->removal, note_deleted, &deletion->deleted, err);
    json_close(&deletion->deleted, ']');
    return status;
}

static void finish_deletion(struct deletion *deletion, const struct error *err)
{
    deletion->done(deletion->arg, err ? (struct json){0} : json_of(&deletion->deleted), err);
    buf_free(&deletion->deleted);
    free(deletion);
}

static void on_rows_deleted(void *arg, const struct error *err)
{
    struct deletion *deletion = arg;
    bool expired = deletion->removal.before_ms;

    runner_unlock_family(deletion->retention->parts.runner, deletion->family);
    if (!err)
        log_info(deletion->family, "deleted with its family, %s",
                 expired ? "being older than retention_days" : "on request");
    if (!err && !expired)
        request_sweep(deletion->retention);
    finish_deletion(deletion, err);
}

/* Refuses a family that is in use before it is locked, since the lock holds its commands up.
 * removal_delete() looks again, under the lock. */
static int find_family(struct db *db, void *arg, struct error *err)
{
    struct deletion *deletion = arg;
    struct run_brief brief;

    if (*deletion->run) {
        if (runs_brief(db, deletion->run, &brief, err) < 0)
            return -1;
        memcpy(deletion->family, brief.family, ID_SIZE);
    }
    if (removal_require_ended(db, deletion->family, err) < 0)
        return -1;
    return removal_require_known(db, deletion->family, err);
}

static void on_family_found(void *arg, const struct error *err)
{
    struct deletion *deletion = arg;
    const struct retention *retention = deletion->retention;
    struct error busy;

    if (err || runner_lock_family(retention->parts.runner, deletion->family, &busy) < 0)
        finish_deletion(deletion, err ? err : &busy);
    else
        store_write_urgent(retention->parts.store, delete_rows, on_rows_deleted, deletion);
}

/* Takes a run, or else the removal's family. */
static void start_deletion(struct retention *retention, const char *run, struct removal removal,
                           retention_done *done, void *arg)
{
    struct deletion *deletion =
        xnew(struct deletion, retention, .removal = removal, .done = done, .arg = arg);

    snprintf(run ? deletion->run : deletion->family, ID_SIZE, "%s", run ? run : removal.family);
    deletion->removal.family = deletion->family;
    store_read(retention->parts.store, NULL, find_family, on_family_found, deletion);
}

void retention_delete(struct retention *retention, const char *run, bool whole_family,
                      retention_done *done, void *arg)
{
    start_deletion(retention, run, (struct removal){.only_alone = !whole_family}, done, arg);
}

static void go_on(struct retention *retention);

static void note_expired(void *arg, const char *family)
{
    struct retention *retention = arg;

    *array_push(retention->expired, retention->count) = xstrdup(family);
}

static int find_expired(struct db *db, void *arg, struct error *err)
{
    struct retention *retention = arg;
    int seen = removal_find_expired(db, retention->before_ms, retention->cursor, note_expired,
                                    retention, err);

    retention->seen_all = seen == 0;
    return seen < 0 ? -1 : 0;
}

static void on_progress(void *arg, const struct error *err)
{
    struct retention *retention = arg;

    /* A family may have come to life, or gone, since it was found. */
    if (err && err->kind != ERR_CONFLICT && err->kind != ERR_NOT_FOUND) {
        if (error_is_outage(err))
            retention->has_missed = true;
        else
            log_warn(NULL, "cannot delete old runs: %s", err->message);
        retention->seen_all = true;
    }
    go_on(retention);
}

static void on_expired_deleted(void *retention, struct json deleted, const struct error *err)
{
    on_progress(retention, err);
}

static void go_on(struct retention *retention)
{
    while (retention->count) {
        scoped_free char *family = retention->expired[--retention->count];
        struct removal removal = {family, .before_ms = retention->before_ms};
        if (retention->stopping)
            continue;
        start_deletion(retention, NULL, removal, on_expired_deleted, retention);
        return;
    }
    free(retention->expired);
    retention->expired = NULL;
    if (retention->stopping)
        return;
    if (!retention->seen_all) {
        store_read(retention->parts.store, NULL, find_expired, on_progress, retention);
        return;
    }
    request_sweep(retention);
    timer_start(retention->timer, retention->has_missed ? AGAIN_MS : INTERVAL_MS);
}

static void start_pass(evutil_socket_t fd, short what, void *arg)
{
    struct retention *retention = arg;

    retention->before_ms = clock_unix_ms() - retention->parts.retention_days * DAY_MS;
    retention->cursor[0] = '\0';
    retention->has_missed = false;
    retention->seen_all = !retention->parts.retention_days;
    go_on(retention);
}

static void on_taken(void *arg, const char *project)
{
    struct retention *retention = arg;

    retention->has_missed = true;
    if (evtimer_pending(retention->timer, NULL))
        timer_start(retention->timer, 0);
}

struct retention *retention_new(const struct retention_parts *parts)
{
    struct retention *retention = xalloc(sizeof(*retention));

    *retention =
        (struct retention){*parts, .timer = evtimer_new(parts->base, start_pass, retention)};
    if (store_is_shared(parts->store))
        retention->shared_sweep = shared_sweep_new(&retention->parts);
    else
        retention->sweep = sweep_new(&retention->parts);
    if (!parts->paused)
        event_active(retention->timer, EV_TIMEOUT, 0);
    if (parts->retention_days && runner_cluster(parts->runner))
        cluster_observe(runner_cluster(parts->runner),
                        &(struct lease_observer){on_taken, .arg = retention});
    return retention;
}

void retention_free(struct retention *retention)
{
    if (!retention)
        return;
    retention->stopping = true;
    if (retention->sweep)
        sweep_free(retention->sweep);
    else
        shared_sweep_free(retention->shared_sweep);
    event_free(retention->timer);
    free(retention);
}
