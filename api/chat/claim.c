#include "api/chat/claim.h"

#include "base/clock.h"
#include "base/mem.h"
#include "storage/fronts/chats.h"
#include "storage/store.h"

#include <stdio.h>
#include <string.h>

/* For so long after its run has ended, a reply waits to be asked for again. */
#define KEPT_MS ((int64_t)3600 * 1000)

struct chat_claim {
    LIST_ENTRY(chat_claim) link;
    struct api *api;
    chat_claimed *done;
    void *arg;
    struct buf body;
    char *author, *project, *traceparent;
    char identity[DIGEST_SIZE];
    char run[ID_SIZE]; /* A job's, until `is_waiting`. */
    bool has_row;      /* A request with an idempotency key needs none. */
    bool is_retry, is_waiting, client_left;
};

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
    if (err) {
        claim->done(claim->arg, NULL, NULL, err);
        claim_free(claim);
        return;
    }
    if (run != claim->run)
        snprintf(claim->run, ID_SIZE, "%s", run);
    claim->is_waiting = true;
    claim->done(claim->arg, claim, claim->run, NULL);
}

static int add_row(struct db *db, void *arg, const char *run, struct error *err)
{
    const struct chat_claim *claim = arg;

    return chats_add(db, run, claim->identity, claim->api->start, err);
}

static int take_row(struct db *db, void *arg, struct error *err)
{
    struct chat_claim *claim = arg;

    return chats_take(db, claim->identity, claim->api->start, claim->is_retry,
                      clock_unix_ms() - KEPT_MS, claim->run, err);
}

static void on_taken(void *arg, const struct error *err)
{
    struct chat_claim *claim = arg;

    if (err || *claim->run) {
        on_found(claim, claim->run, err);
        return;
    }
    runner_create_claimed(claim->api->runner,
                          &(struct run_request){.body = json_of(&claim->body),
                                                .author = claim->author,
                                                .project = claim->project,
                                                .traceparent = claim->traceparent},
                          add_row, on_found, claim);
}

void chat_claim_start(struct api *api, const struct run_request *order, const char *identity,
                      bool is_retry, chat_claimed *done, void *arg)
{
    struct chat_claim *claim =
        xnew(struct chat_claim, .api = api, .done = done, .arg = arg,
             .author = xstrdup(order->author), .project = xstrdup(order->project),
             .traceparent = order->traceparent ? xstrdup(order->traceparent) : NULL,
             .has_row = !order->idempotency_key, .is_retry = is_retry);

    LIST_INSERT_HEAD(&api->chat_claims, claim, link);
    if (!claim->has_row) {
        runner_create(api->runner, order, on_found, claim);
        return;
    }
    memcpy(claim->identity, identity, DIGEST_SIZE);
    buf_add(&claim->body, order->body.text, order->body.len);
    store_write(api->store, take_row, on_taken, claim);
}

/* If the row stays as it was, only a request that says it is a retry finds it at this server. */
static void on_ended(void *claim, const struct error *err)
{
    claim_free(claim);
}

static void end_with(struct chat_claim *claim, store_job *job)
{
    if (claim->has_row && job)
        store_write_urgent(claim->api->store, job, on_ended, claim);
    else
        claim_free(claim);
}

static int delete_row(struct db *db, void *claim, struct error *err)
{
    return chats_delete(db, ((struct chat_claim *)claim)->run, err);
}

static int release_row(struct db *db, void *arg, struct error *err)
{
    const struct chat_claim *claim = arg;

    return chats_release(db, claim->run, claim->client_left, err);
}

/* Returns whether another request still waits for the run. */
static bool stop_waiting(struct chat_claim *claim)
{
    const struct chat_claim *other;

    claim->is_waiting = false;
    LIST_FOREACH (other, &claim->api->chat_claims, link)
        if (other->is_waiting && strcmp(other->run, claim->run) == 0)
            return true;
    return false;
}

static void on_delivery(void *claim, bool delivered)
{
    end_with(claim, delivered ? delete_row : release_row);
}

void chat_claim_answer(struct chat_claim *claim, struct request *request)
{
    claim->is_waiting = false;
    request_confirm(request, on_delivery, claim);
}

void chat_claim_release(struct chat_claim *claim)
{
    end_with(claim, stop_waiting(claim) ? NULL : release_row);
}

void chat_claim_cancel(struct chat_claim *claim)
{
    claim->client_left = !stop_waiting(claim);
    if (claim->client_left)
        runner_cancel(claim->api->runner,
                      &(struct run_request){.run = claim->run, .author = claim->author}, NULL,
                      NULL);
    end_with(claim, claim->client_left ? release_row : NULL);
}

bool chat_claims_remain(const struct api *api, const char *project)
{
    const struct chat_claim *claim;

    LIST_FOREACH (claim, &api->chat_claims, link)
        if (strcmp(claim->project, project) == 0)
            return true;
    return false;
}
