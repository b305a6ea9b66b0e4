#include "server/archive/shared_sweep.h"

#include "base/clock.h"
#include "base/io/timer.h"
#include "base/json/write.h"
#include "base/log.h"
#include "storage/blobs.h"
#include "storage/blobs/unused.h"
#include "storage/store.h"

#include <event2/event.h>
#include <sys/param.h>

#define IDLE_POLL_MS 2000
#define BUSY_POLL_MS 250
#define PAUSE_AFTER_FAULT_MS 30000

enum phase {
    IDLE,
    DOOMING,
    WAITING, /* For every horizon to pass what was doomed. */
    REMOVING,
};

/* One job at a time, which has all of this to itself but `requested` and `stopping`. */
struct shared_sweep {
    const struct retention_parts *parts;
    struct event *timer;
    bool requested, stopping, busy;
    struct blob_outlook outlook;

    struct buf corpus_digests; /* Until they are stored. */
    struct blob_horizon next;  /* This server's, once the runs before `next_run` are made; or 0. */
    char next_run[ID_SIZE];

    enum phase phase;
    char cursor[DIGEST_SIZE];
    bool has_more;
};

static void rest(struct shared_sweep *sweep)
{
    bool waits = sweep->phase != IDLE || sweep->requested || sweep->next.made_before;

    sweep->busy = false;
    if (!sweep->stopping)
        timer_start(sweep->timer, waits ? BUSY_POLL_MS : IDLE_POLL_MS);
}

/* After an outage, the pass goes on from where it was. */
static bool goes_on(struct shared_sweep *sweep, const struct error *err)
{
    if (!err && !sweep->stopping)
        return true;
    bool is_fault = err && err->kind != ERR_UNAVAILABLE;
    if (is_fault) {
        log_warn(NULL, "cannot free unused files: %s", err->message);
        sweep->phase = IDLE;
    }
    sweep->busy = false;
    if (!sweep->stopping)
        timer_start(sweep->timer, is_fault ? PAUSE_AFTER_FAULT_MS : IDLE_POLL_MS);
    return false;
}

static int take_batch(struct db *db, void *arg, struct error *err)
{
    struct shared_sweep *sweep = arg;
    int more = (sweep->phase == DOOMING ? unused_doom : unused_remove)(db, &sweep->outlook.slowest,
                                                                       sweep->cursor, err);

    sweep->has_more = more > 0;
    return more < 0 ? -1 : 0;
}

static int run_batch(void *arg, struct error *err)
{
    struct shared_sweep *sweep = arg;

    return blobs_with_connection(sweep->parts->blobs, take_batch, sweep, err);
}

static void look(evutil_socket_t fd, short what, void *arg);

static void on_batch(void *arg, const struct error *err)
{
    struct shared_sweep *sweep = arg;

    if (!goes_on(sweep, err))
        return;
    if (!sweep->has_more)
        sweep->phase = sweep->phase == DOOMING ? WAITING : IDLE;
    look(-1, 0, sweep);
}

static void begin_phase(struct shared_sweep *sweep, enum phase phase)
{
    sweep->phase = phase;
    sweep->cursor[0] = '\0';
}

static void advance_pass(struct shared_sweep *sweep)
{
    const struct blob_outlook *outlook = &sweep->outlook;

    if (sweep->phase == IDLE && sweep->requested) {
        sweep->requested = false;
        begin_phase(sweep, DOOMING);
    }
    if (sweep->phase == WAITING && outlook->slowest.made_before > outlook->last_doomed)
        begin_phase(sweep, REMOVING);
    /* A server that is starting has yet to say which corpora it has. */
    if (outlook->slowest.made_before && (sweep->phase == DOOMING || sweep->phase == REMOVING))
        offload_run(blobs_pool(sweep->parts->blobs), NULL, run_batch, on_batch, sweep);
    else
        rest(sweep);
}

static int write_horizon(struct db *db, void *arg, struct error *err)
{
    const struct shared_sweep *sweep = arg;

    return unused_set_horizon(db, &sweep->next, json_of(&sweep->corpus_digests), err);
}

static void on_horizon_written(void *arg, const struct error *err)
{
    struct shared_sweep *sweep = arg;

    if (!goes_on(sweep, err))
        return;
    buf_free(&sweep->corpus_digests);
    sweep->next = (struct blob_horizon){0};
    advance_pass(sweep);
}

/* The database's clock was read before this server's is, so a delay only makes the times earlier.
 */
static void propose_horizon(struct shared_sweep *sweep)
{
    int64_t now = clock_unix_ms();
    int64_t storing_ms = now - MIN(runner_storing_since(sweep->parts->runner), now);

    sweep->next = (struct blob_horizon){sweep->outlook.now, sweep->outlook.now - storing_ms * 1000};
    id_new("run", sweep->next_run);
}

static int read_outlook(struct db *db, void *arg, struct error *err)
{
    struct shared_sweep *sweep = arg;

    return unused_outlook(db, &sweep->outlook, err);
}

static void on_outlook(void *arg, const struct error *err)
{
    struct shared_sweep *sweep = arg;

    if (!goes_on(sweep, err))
        return;
    if (sweep->outlook.awaits_horizon && !sweep->next.made_before)
        propose_horizon(sweep);
    if (sweep->next.made_before && !runner_is_making(sweep->parts->runner, sweep->next_run))
        store_write_urgent(sweep->parts->store, write_horizon, on_horizon_written, sweep);
    else
        advance_pass(sweep);
}

static void look(evutil_socket_t fd, short what, void *arg)
{
    struct shared_sweep *sweep = arg;

    sweep->busy = true;
    store_read(sweep->parts->store, NULL, read_outlook, on_outlook, sweep);
}

void shared_sweep_request(struct shared_sweep *sweep)
{
    sweep->requested = true;
    if (!sweep->busy && !sweep->stopping)
        timer_start(sweep->timer, 0);
}

struct shared_sweep *shared_sweep_new(const struct retention_parts *parts)
{
    struct shared_sweep *sweep = xnew(struct shared_sweep, parts);

    json_open(&sweep->corpus_digests, NULL, '[');
    for (struct json name = {0}, corpus = {0}; json_next(parts->corpora, &name, &corpus);)
        json_each (file, json_get(corpus, "files"))
            json_put(&sweep->corpus_digests, NULL, json_get(file, "digest"));
    json_close(&sweep->corpus_digests, ']');
    sweep->timer = evtimer_new(parts->base, look, sweep);
    timer_start(sweep->timer, 0);
    return sweep;
}

void shared_sweep_free(struct shared_sweep *sweep)
{
    sweep->stopping = true;
    offload_drain(blobs_pool(sweep->parts->blobs));
    store_drain(sweep->parts->store);
    event_free(sweep->timer);
    buf_free(&sweep->corpus_digests);
    free(sweep);
}
