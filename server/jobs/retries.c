#include "server/jobs/retries.h"

#include "base/clock.h"
#include "base/io/timer.h"
#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/log.h"
#include "base/mem.h"
#include "server/cluster/cluster.h"
#include "server/cluster/outage.h"
#include "server/egress/credentials.h"
#include "server/views/retries.h"
#include "storage/index/queue.h"
#include "storage/jobs/retry_batches.h"
#include "storage/store.h"

#include <event2/event.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

#define PASS_MS 100
#define SLOWEST_PASS_MS 1000
#define AFTER_ERROR_MS 2000
/* Of one batch, so that it leaves room in its project's queue, and cancelling it means something.
 */
#define MAX_RUNNING 32

struct retries {
    struct store *store;
    struct runner *runner; /* NULL once the owner has let go. */
    struct event *timer;
    int holders; /* The owner, the pass and each request. */
    bool passing, woken;
};

static void release(struct retries *retries)
{
    if (--retries->holders == 0)
        free(retries);
}

/* One look at every running batch: decide, start retries, and store what came of it. */
struct pass {
    struct retries *retries;
    struct db *db;
    struct share **shares;
    size_t count;
    int unanswered;
    int64_t rest_ms; /* Until the next. */
    bool failed;
};

struct start {
    struct pass *pass;
    int64_t position;
    char run[ID_SIZE], retry[ID_SIZE];
    struct buf error;
};

/* What a pass does for one batch. */
struct share {
    char id[ID_SIZE], project[NAME_SIZE];
    char *author;
    struct buf order;
    int64_t counts[ITEM_STATE_COUNT], total, as_before, next_us;
    int64_t blocked; /* Those of the running that wait for their concurrency keys. */
    const char *end; /* The status that it ends with, or NULL. */
    struct start starts[MAX_RUNNING];
    int64_t start_count;
};

struct count {
    struct db *db;
    struct share *share;
    struct map busy_keys;
};

/* A batch has one retry at a time for each concurrency key, and one that waits for its key takes
 * no room. So a busy key holds up no other, and little is left to run once the batch has stopped.
 */
static int count_item(void *arg, const struct retry_item *item, struct error *err)
{
    struct count *count = arg;
    struct share *share = count->share;
    bool has_key = *item->key && item->state < ITEM_SUCCEEDED;
    bool is_behind = has_key && map_count_up(&count->busy_keys, item->key) > 1;
    char blocker[ID_SIZE] = "";

    if (has_key && item->state == ITEM_RUNNING &&
        queue_index_find_blocker(count->db, item->retry, clock_unix_ms(), blocker, err) < 0)
        return -1;
    share->blocked += *blocker != '\0';
    share->total++;
    share->counts[item->state]++;
    share->as_before += item->as_before;
    if (item->state == ITEM_PENDING && !is_behind && share->start_count < MAX_RUNNING) {
        struct start *start = &share->starts[share->start_count++];
        start->position = item->position;
        snprintf(start->run, ID_SIZE, "%s", item->run);
    }
    return 0;
}

/* Until a retry has succeeded, only as many are risked as it takes to stop the batch. */
static void decide(struct share *share, const struct retry_batch *batch)
{
    int64_t stop_after = json_int(json_get(batch->settings, "stop_after"), 0);
    int64_t interval_us = (int64_t)(1e6 / json_double(json_get(batch->settings, "rate"), 1));
    int64_t now_us = clock_unix_ms() * 1000, running = share->counts[ITEM_RUNNING] - share->blocked;
    /* Time that passed unused is not saved up, and a clock that was set back costs one interval. */
    int64_t from_us =
        MIN(MAX(batch->next_us, now_us - (int64_t)PASS_MS * 1000), now_us + interval_us);
    int64_t room = MAX_RUNNING - running;
    bool unproven = stop_after && !share->counts[ITEM_SUCCEEDED];

    if (!share->counts[ITEM_PENDING] && !share->counts[ITEM_RUNNING])
        share->end = "finished";
    else if (share->counts[ITEM_PENDING] && unproven && share->as_before >= stop_after)
        share->end = "stopped";
    if (unproven)
        room = MIN(room, stop_after - share->as_before - running);
    room = MIN(room, from_us > now_us ? 0 : (now_us - from_us) / interval_us + 1);
    share->start_count = MAX(0, MIN(share->start_count, room));
    share->next_us = (batch->next_us ? from_us : now_us) + share->start_count * interval_us;
}

/* A pass reads every item, so a batch that is slow, or large and held up, is looked at less. */
static int64_t rest_after(const struct share *share)
{
    int64_t until_due_ms = share->next_us / 1000 - clock_unix_ms();

    if (share->counts[ITEM_PENDING] && until_due_ms > 0)
        return until_due_ms;
    return share->start_count ? 0 : share->total / 10;
}

static int plan_share(void *arg, const struct retry_batch *batch, struct error *err)
{
    struct pass *pass = arg;
    struct share *share = *array_push(pass->shares, pass->count) = xalloc(sizeof(*share));

    snprintf(share->id, sizeof(share->id), "%s", batch->id);
    snprintf(share->project, sizeof(share->project), "%s", batch->project);
    share->author = xstrdup(batch->author);
    json_put(&share->order, NULL, batch->order);
    struct count count = {pass->db, share};
    int status = retry_batches_items(pass->db, batch->id, 0, false, count_item, &count, err);
    map_free(&count.busy_keys);
    if (status < 0)
        return -1;
    decide(share, batch);
    pass->rest_ms = MAX(PASS_MS, MIN(pass->rest_ms, rest_after(share)));
    return 0;
}

static int plan_pass(struct db *db, void *arg, struct error *err)
{
    struct pass *pass = arg;

    pass->db = db;
    return retry_batches_running(db, plan_share, pass, err);
}

static int store_share(struct db *db, const struct share *share, struct error *err)
{
    for (const struct start *start = share->starts; start < share->starts + share->start_count;
         start++)
        if ((*start->retry || start->error.len) &&
            retry_batches_note(db, share->id, start->position, *start->retry ? start->retry : NULL,
                               json_of(&start->error), err) < 0)
            return -1;
    if (share->end)
        return retry_batches_end(db, share->id, share->end, NULL, clock_unix_ms(), err);
    return share->start_count ? retry_batches_set_next(db, share->id, share->next_us, err) : 0;
}

static int store_pass(struct db *db, void *arg, struct error *err)
{
    const struct pass *pass = arg;

    for (size_t i = 0; i < pass->count; i++)
        if (store_share(db, pass->shares[i], err) < 0)
            return -1;
    return 0;
}

static void end_pass(void *arg, const struct error *err)
{
    struct pass *pass = arg;
    struct retries *retries = pass->retries;

    if (err && !error_is_outage(err))
        log_warn(NULL, "cannot go on with batches of retries for now: %s", err->message);
    retries->passing = false;
    if (retries->runner && (err || pass->count || retries->woken))
        timer_start(retries->timer, err || pass->failed ? AFTER_ERROR_MS
                                    : retries->woken    ? 0
                                                        : pass->rest_ms);
    for (size_t i = 0; i < pass->count; i++) {
        struct share *share = pass->shares[i];
        if (share->end && !err)
            log_info(NULL, "the batch %s has %s", share->id, share->end);
        for (size_t j = 0; j < countof(share->starts); j++)
            buf_free(&share->starts[j].error);
        buf_free(&share->order);
        free(share->author);
        free(share);
    }
    free(pass->shares);
    free(pass);
    release(retries);
}

static void count_answer(struct pass *pass)
{
    bool changed = false;

    if (--pass->unanswered)
        return;
    for (size_t i = 0; i < pass->count; i++)
        changed |= pass->shares[i]->end || pass->shares[i]->start_count;
    if (changed)
        store_write(pass->retries->store, store_pass, end_pass, pass);
    else
        end_pass(pass, NULL);
}

/* A full queue or disk passes, so the run stays pending. */
static void on_started(void *arg, const char *run, const struct error *err)
{
    struct start *start = arg;

    if (!err)
        snprintf(start->retry, sizeof(start->retry), "%s", run);
    else if (error_is_ours(err) || err->kind == ERR_RATE || err->kind == ERR_UNAVAILABLE)
        start->pass->failed = true;
    else
        retry_put_error(&start->error, NULL, err);
    count_answer(start->pass);
}

static void on_planned(void *arg, const struct error *err)
{
    struct pass *pass = arg;
    struct runner *runner = pass->retries->runner;

    if (err || !runner) {
        end_pass(pass, err);
        return;
    }
    pass->unanswered = 1;
    for (size_t i = 0; i < pass->count; i++) {
        struct share *share = pass->shares[i];
        for (struct start *start = share->starts; start < share->starts + share->start_count;
             start++) {
            start->pass = pass;
            pass->unanswered++;
            runner_retry(runner,
                         &(struct run_request){start->run, json_of(&share->order), share->author,
                                               .project = share->project},
                         on_started, start);
        }
    }
    count_answer(pass);
}

static void wake(struct retries *retries)
{
    retries->woken = true;
    if (retries->passing || !retries->runner || runner_ready(retries->runner, IGNORE_ERROR) < 0)
        return;
    retries->woken = false;
    retries->passing = true;
    retries->holders++;
    store_read(retries->store, NULL, plan_pass, on_planned,
               xnew(struct pass, retries, .rest_ms = SLOWEST_PASS_MS));
}

static void on_timer(evutil_socket_t fd, short what, void *retries)
{
    wake(retries);
}

static void on_taken(void *retries, const char *project)
{
    wake(retries);
}

struct retries *retries_new(struct event_base *base, struct store *store, struct runner *runner)
{
    struct retries *retries = xnew(struct retries, store, runner, .holders = 1);

    retries->timer = evtimer_new(base, on_timer, retries);
    timer_start(retries->timer, 0);
    if (runner_cluster(runner))
        cluster_observe(runner_cluster(runner), &(struct lease_observer){on_taken, .arg = retries});
    return retries;
}

void retries_free(struct retries *retries)
{
    if (!retries)
        return;
    event_free(retries->timer);
    retries->runner = NULL;
    release(retries);
}

struct batch_request {
    struct retries *retries;
    struct view_query query;
    char *author;
    struct buf body, plan, batch;
    struct buf given;      /* The body's "credentials", which `body` lacks. */
    struct map by_subject; /* The same, as sets. */
    const struct runner *runner;
    bool only_forecast;
    retries_done *done;
    void *arg;
};

static int read_credentials(struct batch_request *request, struct error *err)
{
    struct json given = json_of(&request->given);

    if (json_present(given) && json_type(given) != JSON_OBJECT)
        return error_field(err, "invalid_field", "", "credentials",
                           "expected an object with each subject's credentials");
    json_each_member (key, tokens, given) {
        scoped_free char *subject = json_strdup(key);
        scoped_buf struct buf body = {0};
        struct credentials *set = NULL;
        json_open(&body, NULL, '{');
        json_put(&body, "credentials", tokens);
        json_close(&body, '}');
        if (credentials_read(json_of(&body), request->author, &set, err) < 0)
            return -1;
        credentials_free(map_get(&request->by_subject, subject));
        map_put(&request->by_subject, subject, set);
    }
    return 0;
}

static void free_credentials(void *arg, const char *subject, void *set)
{
    credentials_free(set);
}

static int plan_batch(struct db *db, void *arg, struct error *err)
{
    struct batch_request *request = arg;

    return read_credentials(request, err) < 0
               ? -1
               : view_retry_plan(db, &request->query, &request->plan, err);
}

static int store_batch(struct db *db, void *arg, struct error *err)
{
    struct batch_request *request = arg;

    json_each (item, json_get(json_of(&request->plan), "runs")) {
        scoped_free char *subject = json_strdup(json_get(item, "subject"));
        scoped_free char *run = json_strdup(json_get(item, "run"));
        const struct credentials *set = subject ? map_get(&request->by_subject, subject) : NULL;
        if (set &&
            runner_set_aside_credentials(db, request->runner, run, request->author, set, err) < 0)
            return -1;
    }
    return retry_batch_create(db, &request->query, json_of(&request->plan), &request->batch, err);
}

static void answer(void *arg, const struct error *err)
{
    struct batch_request *request = arg;

    request->done(request->arg, request->only_forecast ? &request->plan : &request->batch, err);
    if (!err && !request->only_forecast)
        wake(request->retries);
    release(request->retries);
    buf_free(&request->body);
    buf_free(&request->given);
    map_each(&request->by_subject, free_credentials, NULL);
    map_free(&request->by_subject);
    buf_free(&request->plan);
    buf_free(&request->batch);
    free(request->author);
    free(request);
}

static void on_batch_planned(void *arg, const struct error *err)
{
    struct batch_request *request = arg;
    struct error stopping;

    request->runner = request->retries->runner;
    if (!err && !request->runner) {
        error_set(&stopping, ERR_UNAVAILABLE, "shutting_down", "the server is shutting down");
        err = &stopping;
    }
    if (err || request->only_forecast)
        answer(request, err);
    else
        store_write(request->retries->store, store_batch, answer, request);
}

static void begin(struct retries *retries, const struct run_request *asked, bool only_forecast,
                  retries_done *done, void *arg)
{
    const struct catalog *catalog = runner_catalog(retries->runner, asked->project);
    struct batch_request *request =
        xnew(struct batch_request, retries, .author = xstrdup(asked->author),
             .only_forecast = only_forecast, .done = done, .arg = arg);

    credentials_strip(&request->body, asked->body);
    json_put_optional(&request->given, NULL, json_get(asked->body, "credentials"));
    request->query = (struct view_query){.project = catalog->project,
                                         .author = request->author,
                                         .catalog = catalog,
                                         .body = json_of(&request->body)};
    retries->holders++;
    store_read_long(retries->store, catalog->project, plan_batch, on_batch_planned, request);
}

void retries_start(struct retries *retries, const struct run_request *request, retries_done *done,
                   void *arg)
{
    begin(retries, request, false, done, arg);
}

void retries_forecast(struct retries *retries, const struct run_request *request,
                      retries_done *done, void *arg)
{
    begin(retries, request, true, done, arg);
}
