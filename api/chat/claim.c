#include "api/chat/claim.h"

#include "base/clock.h"
#include "base/io/timer.h"
#include "base/mem.h"
#include "storage/fronts/chats.h"
#include "storage/store.h"

#include <stdio.h>
#include <string.h>
#include <sys/param.h>

/* For word of an answer's delivery. A client that has it is heard from within milliseconds, and a
 * handover waits for the request meanwhile. */
#define PATIENCE_MS 1000

enum phase {
    PHASE_QUEUED, /* See is_obstacle(). */
    PHASE_STARTING,
    PHASE_WAITING,
    PHASE_CONFIRMING, /* It has been answered, and may not have got the answer. */
    PHASE_ENDING,
};

struct chat_claim {
    LIST_ENTRY(chat_claim) link; /* Those that came, or were answered, last are first. */
    struct api *api;
    chat_claimed *done;
    void *arg;
    struct buf body;
    char *author, *project, *traceparent;
    char identity[DIGEST_SIZE];
    struct chat_hold hold; /* A job's, while it is starting. */
    bool has_row;          /* A request with an idempotency key needs none. */
    bool is_retry;
    enum phase phase;
    struct event *patience; /* NULL unless it is queued behind an answer. */
    int references;
};

static void admit(struct chat_claim *claim);

/* A retry must not miss a row that is about to be stored. Any other request must learn whether
 * the last answer to it arrived. Only what was so when it came counts. */
static bool is_obstacle(const struct chat_claim *older, const struct chat_claim *claim)
{
    return (claim->is_retry ? older->phase <= PHASE_STARTING : older->phase == PHASE_CONFIRMING) &&
           strcmp(older->identity, claim->identity) == 0;
}

static bool is_held_up(const struct chat_claim *claim)
{
    for (const struct chat_claim *older = claim; (older = LIST_NEXT(older, link));)
        if (is_obstacle(older, claim))
            return true;
    return false;
}

/* The oldest go first, as each may hold up those after it. */
static void admit_queued(struct api *api, const char *identity)
{
    scoped_free struct chat_claim **queued = NULL;
    struct chat_claim *claim;
    size_t count = 0;

    LIST_FOREACH (claim, &api->chat_claims, link)
        if (claim->phase == PHASE_QUEUED && strcmp(claim->identity, identity) == 0)
            *array_push(queued, count) = claim;
    while (count--)
        if (!is_held_up(queued[count]))
            admit(queued[count]);
}

static void claim_free(struct chat_claim *claim)
{
    LIST_REMOVE(claim, link);
    buf_free(&claim->body);
    free(claim->author);
    free(claim->project);
    free(claim->traceparent);
    free(claim);
}

static void on_found(void *arg, const char *run, const struct error *err)
{
    struct chat_claim *claim = arg;

    buf_free(&claim->body);
    claim->phase = err ? PHASE_ENDING : PHASE_WAITING;
    admit_queued(claim->api, claim->identity);
    if (err) {
        claim->done(claim->arg, NULL, NULL, err);
        claim_free(claim);
        return;
    }
    if (run != claim->hold.run)
        snprintf(claim->hold.run, ID_SIZE, "%s", run);
    claim->done(claim->arg, claim, claim->hold.run, NULL);
}

static int add_row(struct db *db, void *arg, const char *run, struct error *err)
{
    const struct chat_claim *claim = arg;

    return chats_add(db, run, claim->identity, claim->api->start, err);
}

static int take_row(struct db *db, void *arg, struct error *err)
{
    struct chat_claim *claim = arg;

    return chats_take(db, claim->identity, claim->api->start, claim->is_retry, clock_unix_ms(),
                      &claim->hold, err);
}

static void on_taken(void *arg, const struct error *err)
{
    struct chat_claim *claim = arg;

    if (err || *claim->hold.run) {
        on_found(claim, claim->hold.run, err);
        return;
    }
    runner_create_claimed(claim->api->runner,
                          &(struct run_request){.body = json_of(&claim->body),
                                                .author = claim->author,
                                                .project = claim->project,
                                                .traceparent = claim->traceparent},
                          add_row, on_found, claim);
}

static void admit(struct chat_claim *claim)
{
    if (claim->patience)
        event_free(claim->patience);
    claim->patience = NULL;
    claim->phase = PHASE_STARTING;
    store_write(claim->api->store, take_row, on_taken, claim);
}

static void drop_reference(void *arg)
{
    struct chat_claim *claim = arg;

    if (--claim->references == 0)
        claim_free(claim);
}

/* If the row stays as it was, only a request that says it is a retry finds it at this server. */
static void on_stored(void *claim, const struct error *err)
{
    drop_reference(claim);
}

static void change_row(struct chat_claim *claim, store_job *job)
{
    if (!claim->has_row)
        return;
    claim->references++;
    store_write_urgent(claim->api->store, job, on_stored, claim);
}

static int delete_row(struct db *db, void *claim, struct error *err)
{
    return chats_delete(db, &((struct chat_claim *)claim)->hold, err);
}

static int release_row(struct db *db, void *claim, struct error *err)
{
    return chats_release(db, &((struct chat_claim *)claim)->hold, 0, err);
}

static int leave_row(struct db *db, void *claim, struct error *err)
{
    return chats_release(db, &((struct chat_claim *)claim)->hold, clock_unix_ms(), err);
}

/* Returns whether another request still waits for the run. If so, the row is left to that one. */
static bool stop_waiting(struct chat_claim *claim)
{
    struct chat_claim *other;

    claim->phase = PHASE_ENDING;
    LIST_FOREACH (other, &claim->api->chat_claims, link) {
        if (other->phase == PHASE_WAITING && strcmp(other->hold.run, claim->hold.run) == 0) {
            other->hold.epoch = MAX(other->hold.epoch, claim->hold.epoch);
            return true;
        }
    }
    return false;
}

/* To it, the answers that hold it up are lost. A later request still waits for word of them. */
static void on_patience_lost(evutil_socket_t fd, short what, void *arg)
{
    struct chat_claim *claim = arg;

    for (struct chat_claim *older = claim; (older = LIST_NEXT(older, link));)
        if (is_obstacle(older, claim))
            change_row(older, release_row);
    admit(claim);
}

void chat_claim_start(struct api *api, const struct run_request *order, const char *identity,
                      bool is_retry, chat_claimed *done, void *arg)
{
    struct chat_claim *claim = xnew(
        struct chat_claim, .api = api, .done = done, .arg = arg, .author = xstrdup(order->author),
        .project = xstrdup(order->project), .traceparent = xstrdup_or_null(order->traceparent),
        .has_row = !order->idempotency_key, .is_retry = is_retry, .references = 1);

    LIST_INSERT_HEAD(&api->chat_claims, claim, link);
    if (!claim->has_row) {
        claim->phase = PHASE_STARTING;
        runner_create(api->runner, order, on_found, claim);
        return;
    }
    memcpy(claim->identity, identity, DIGEST_SIZE);
    buf_add(&claim->body, order->body.text, order->body.len);
    if (!is_held_up(claim)) {
        admit(claim);
    } else if (!is_retry) {
        claim->patience = evtimer_new(api->base, on_patience_lost, claim);
        timer_start(claim->patience, PATIENCE_MS);
    }
}

/* A client that hangs up on its answer may have read it, so its next request may be a new one. */
static void on_delivery(void *arg, enum delivery_outcome outcome)
{
    static store_job *const jobs[] = {[DELIVERY_UNKNOWN] = release_row,
                                      [DELIVERY_COMPLETE] = delete_row,
                                      [DELIVERY_CLIENT_LEFT] = leave_row};
    struct chat_claim *claim = arg;

    claim->phase = PHASE_ENDING;
    change_row(claim, jobs[outcome]);
    admit_queued(claim->api, claim->identity);
    drop_reference(claim);
}

void chat_claim_answer(struct chat_claim *claim, struct request *request)
{
    claim->phase = PHASE_CONFIRMING;
    LIST_REMOVE(claim, link);
    LIST_INSERT_HEAD(&claim->api->chat_claims, claim, link);
    request_confirm(request, on_delivery, claim);
}

void chat_claim_release(struct chat_claim *claim)
{
    if (!stop_waiting(claim))
        change_row(claim, release_row);
    drop_reference(claim);
}

static void on_hangup(void *arg, enum delivery_outcome outcome)
{
    struct chat_claim *claim = arg;

    if (outcome == DELIVERY_CLIENT_LEFT && !stop_waiting(claim)) {
        change_row(claim, leave_row);
        runner_cancel(claim->api->runner,
                      &(struct run_request){.run = claim->hold.run, .author = claim->author}, NULL,
                      NULL);
    }
    drop_reference(claim);
}

void chat_claim_hang_up(struct chat_claim *claim, const struct request *request)
{
    claim->references++;
    request_confirm_hangup(request, on_hangup, claim);
    /* While it is not known who hung up, the request may come again. */
    if (claim->phase == PHASE_WAITING)
        chat_claim_release(claim);
    else
        drop_reference(claim);
}

bool chat_claims_remain(const struct api *api, const char *project)
{
    const struct chat_claim *claim;

    LIST_FOREACH (claim, &api->chat_claims, link)
        if (strcmp(claim->project, project) == 0)
            return true;
    return false;
}
