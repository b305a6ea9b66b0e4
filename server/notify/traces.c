#include "server/notify/traces.h"

#include "base/fair_queue.h"
#include "base/id.h"
#include "base/io/http_client.h"
#include "base/io/timer.h"
#include "base/log.h"
#include "base/mem.h"
#include "server/notify/metrics.h"
#include "server/notify/otlp_protobuf.h"
#include "server/notify/spans.h"
#include "storage/store.h"

#include <event2/event.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>

#define MAX_QUEUED 8192
#define BATCH_RUNS 64
#define BATCH_BYTES MIB
#define MAX_ATTEMPTS 6
#define FIRST_PAUSE_MS 1000
#define FLUSH_MS 2000
#define UNSUPPORTED_MEDIA_TYPE 415

struct trace {
    char run[ID_SIZE], project[NAME_SIZE];
};

struct traces {
    struct event_base *base;
    struct http_client *client;
    struct store *store;
    const struct json *_Atomic models;
    struct otlp_settings settings;
    struct event *timer;

    /* A project may queue as many runs as there is room left for, and projects take turns. */
    struct fair_queue *room, *turns;
    size_t count;
    /* Taken from `turns`. The first `batch` of them are being sent, and stay until that ends. */
    struct trace *taken[BATCH_RUNS];
    size_t taken_count, batch;
    struct buf body, protobuf; /* The same request, in JSON and perhaps in binary. */
    struct http_transfer *transfer;
    int failures;
};

/* Off the loop, which meanwhile touches only the queues and their count. */
static int write_batch(struct db *db, void *arg, struct error *err)
{
    struct traces *traces = arg;
    struct buf *out = &traces->body;
    size_t taken = 0;

    while (taken < traces->batch && out->len < BATCH_BYTES) {
        const char *run = traces->taken[taken++]->run;
        if (spans_write(db, run, *traces->models, traces->settings.sampler, out, err) < 0)
            log_warn(run, "cannot trace the run: %s", err->message);
    }
    traces->batch = taken;
    if (out->len)
        spans_wrap(out, json_of(&traces->settings.resource));
    if (out->len && traces->settings.protocol != OTLP_JSON)
        otlp_protobuf_write(&traces->protobuf, json_of(out));
    return 0;
}

static void take_runs(struct traces *traces)
{
    while (traces->taken_count < BATCH_RUNS && fair_queue_ready(traces->turns))
        traces->taken[traces->taken_count++] = fair_queue_take(traces->turns);
    traces->batch = traces->taken_count;
}

static void forget_batch(struct traces *traces)
{
    for (size_t i = 0; i < traces->taken_count; i++) {
        if (i >= traces->batch) {
            traces->taken[i - traces->batch] = traces->taken[i];
            continue;
        }
        fair_queue_finish(traces->turns, traces->taken[i]->project);
        fair_queue_finish(traces->room, traces->taken[i]->project);
        free(traces->taken[i]);
    }
    traces->taken_count -= traces->batch;
    traces->count -= traces->batch;
}

static void end_batch(struct traces *traces, const char *outcome)
{
    metrics_add(METRIC_TRACES, (double)traces->batch, outcome, NULL);
    forget_batch(traces);
    traces->failures = 0;
    buf_free(&traces->body);
    buf_free(&traces->protobuf);
    if (traces->count)
        event_active(traces->timer, EV_TIMEOUT, 0);
}

static void post(struct traces *traces);

static void on_done(void *arg, struct http_transfer *transfer, const struct error *err)
{
    struct traces *traces = arg;
    int status = http_status(transfer);
    bool transient = !status || status == 429 || (status >= 502 && status <= 504);

    traces->transfer = NULL;
    if (status / 100 == 2) {
        end_batch(traces, "sent");
    } else if (status == UNSUPPORTED_MEDIA_TYPE && traces->settings.protocol == OTLP_UNCHOSEN) {
        traces->settings.protocol = OTLP_JSON;
        post(traces);
    } else if (transient && ++traces->failures < MAX_ATTEMPTS) {
        timer_start(traces->timer, (int64_t)FIRST_PAUSE_MS << (traces->failures - 1));
    } else {
        if (status)
            log_warn(NULL, "traces were dropped: %s answered HTTP %d",
                     traces->settings.endpoint.origin, status);
        else
            log_warn(NULL, "traces were dropped: %s gave no answer",
                     traces->settings.endpoint.origin);
        end_batch(traces, "dropped");
    }
}

static bool on_data(void *arg, struct http_transfer *transfer, const char *bytes, size_t len)
{
    return true;
}

static void post(struct traces *traces)
{
    static const struct http_handlers handlers = {on_data, on_done};
    struct endpoint *endpoint = &traces->settings.endpoint;
    bool is_json = traces->settings.protocol == OTLP_JSON;
    const struct buf *body = is_json ? &traces->body : &traces->protobuf;

    endpoint_set_header(endpoint, "Content-Type",
                        is_json ? "application/json" : "application/x-protobuf");
    const struct http_outgoing outgoing = {.method = "POST",
                                           .url = endpoint->url,
                                           .headers = (const char *const *)endpoint->headers,
                                           .body = body->data,
                                           .body_len = body->len,
                                           .timeout_ms = traces->settings.timeout_ms,
                                           .authority = traces->settings.authority};
    traces->transfer = http_start(traces->client, &outgoing, &handlers, traces);
}

static void on_written(void *arg, const struct error *err)
{
    struct traces *traces = arg;

    if (!err && traces->body.len)
        post(traces);
    else
        end_batch(traces, err ? "dropped" : "sent");
}

static void on_timer(evutil_socket_t fd, short what, void *arg)
{
    struct traces *traces = arg;

    if (traces->failures) {
        post(traces);
        return;
    }
    take_runs(traces);
    store_read(traces->store, NULL, write_batch, on_written, traces);
}

void traces_add(struct traces *traces, struct store *store, const char *project, const char *run)
{
    if (!traces->settings.endpoint.url)
        return;
    fair_queue_push(traces->room, project, traces);
    if (!fair_queue_take(traces->room)) {
        fair_queue_remove(traces->room, project, traces);
        metrics_add(METRIC_TRACES, 1, "dropped", NULL);
        return;
    }
    struct trace *trace = xalloc(sizeof(*trace));
    snprintf(trace->run, ID_SIZE, "%s", run);
    snprintf(trace->project, NAME_SIZE, "%s", project);
    fair_queue_push(traces->turns, project, trace);
    traces->store = store;
    if (traces->count++ == 0)
        event_active(traces->timer, EV_TIMEOUT, 0);
}

struct traces *traces_new(struct event_base *base, struct http_client *client, struct json config,
                          const struct json *models, struct error *err)
{
    struct traces *traces = xalloc(sizeof(*traces));

    *traces = (struct traces){.base = base,
                              .client = client,
                              .models = models,
                              .room = fair_queue_new(MAX_QUEUED),
                              .turns = fair_queue_new(INT_MAX),
                              .timer = evtimer_new(base, on_timer, traces)};
    if (otlp_settings_read(&traces->settings, config, err) < 0) {
        traces_free(traces);
        return NULL;
    }
    return traces;
}

static void on_flush_over(evutil_socket_t fd, short what, void *arg)
{
    *(bool *)arg = true;
}

void traces_flush(struct traces *traces)
{
    bool over = false;
    struct event *deadline = evtimer_new(traces->base, on_flush_over, &over);

    timer_start(deadline, FLUSH_MS);
    while (!over && traces->count && !traces->failures &&
           event_base_loop(traces->base, EVLOOP_ONCE) == 0)
        continue;
    event_free(deadline);
}

void traces_set_models(struct traces *traces, const struct json *models)
{
    traces->models = models;
}

void traces_free(struct traces *traces)
{
    if (!traces)
        return;
    if (traces->store)
        store_drain(traces->store);
    http_cancel(traces->transfer);
    event_free(traces->timer);
    otlp_settings_free(&traces->settings);
    buf_free(&traces->protobuf);
    buf_free(&traces->body);
    while (traces->count) {
        take_runs(traces);
        forget_batch(traces);
    }
    fair_queue_free(traces->room);
    fair_queue_free(traces->turns);
    free(traces);
}
