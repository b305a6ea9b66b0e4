#include "server/notify/traces.h"

#include "base/env.h"
#include "base/fair_queue.h"
#include "base/id.h"
#include "base/io/endpoint.h"
#include "base/io/http_client.h"
#include "base/io/timer.h"
#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/log.h"
#include "base/mem.h"
#include "server/notify/metrics.h"
#include "server/notify/spans.h"
#include "storage/store.h"

#include <event2/event.h>
#include <event2/http.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>

#define MAX_QUEUED 8192
#define BATCH_RUNS 64
#define BATCH_BYTES MIB
#define MAX_ATTEMPTS 6
#define FIRST_PAUSE_MS 1000
#define TIMEOUT_MS 10000
#define FLUSH_MS 2000
#define TRACES_PATH "/v1/traces"

struct trace {
    char run[ID_SIZE], project[NAME_SIZE];
};

struct traces {
    struct event_base *base;
    struct http_client *client;
    struct store *store;
    const struct json *_Atomic models;
    struct endpoint endpoint; /* With no `url` if tracing is off. */
    const char *service;
    struct event *timer;

    /* A project may queue as many runs as there is room left for, and projects take turns. */
    struct fair_queue *room, *turns;
    size_t count;
    /* Taken from `turns`. The first `batch` of them are being sent, and stay until that ends. */
    struct trace *taken[BATCH_RUNS];
    size_t taken_count, batch;
    struct buf body;
    struct http_transfer *transfer;
    int failures;
};

/* The one for traces if it is set, else the general one. */
static const char *exporter_variable(const char *suffix)
{
    scoped_free char *own = xprintf("OTEL_EXPORTER_OTLP_TRACES_%s", suffix);
    scoped_free char *general = xprintf("OTEL_EXPORTER_OTLP_%s", suffix);

    return env_get(own) ? env_get(own) : env_get(general);
}

static bool is_word(const char *value, const char *word)
{
    return value && strcasecmp(value, word) == 0;
}

/* "a=1,b=2", with values percent-encoded, is held to the rules of the configuration's headers. */
static int read_header_list(struct endpoint *endpoint, const char *list, struct error *err)
{
    scoped_free char *copy = xstrdup(list ? list : "");
    scoped_buf struct buf config = {0};

    json_open(&config, NULL, '{');
    json_open(&config, "headers", '{');
    for (char *rest = copy, *value; (value = strsep(&rest, ","));) {
        char *name = strsep(&value, "=");
        name += strspn(name, " \t");
        name[strcspn(name, " \t")] = '\0';
        if (!*name)
            continue;
        if (!value)
            return error_field(err, "invalid_field", "", "OTEL_EXPORTER_OTLP_HEADERS",
                               "expected NAME=VALUE, with commas between");
        scoped_free char *decoded = evhttp_uridecode(value, 0, NULL);
        json_put_str(&config, name, decoded);
    }
    json_close(&config, '}');
    json_close(&config, '}');
    return endpoint_read_headers(endpoint, json_of(&config), "OTEL_EXPORTER_OTLP_HEADERS", err);
}

static int read_environment(struct endpoint *endpoint, struct error *err)
{
    const char *url = exporter_variable("ENDPOINT");
    bool whole = env_get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT") != NULL;

    if (!url || is_word(env_get("OTEL_SDK_DISABLED"), "true") ||
        is_word(env_get("OTEL_TRACES_EXPORTER"), "none"))
        return 0;
    if (is_word(exporter_variable("PROTOCOL"), "grpc")) {
        log_warn(NULL, "no traces are sent: OTEL_EXPORTER_OTLP_PROTOCOL asks for gRPC, not HTTP");
        return 0;
    }
    if (endpoint_set_url(endpoint, url, whole ? "" : TRACES_PATH, "", "OTEL_EXPORTER_OTLP_ENDPOINT",
                         err) < 0)
        return -1;
    return read_header_list(endpoint, exporter_variable("HEADERS"), err);
}

static int read_config(struct endpoint *endpoint, struct json config, struct error *err)
{
    scoped_free char *url = NULL;

    if (!json_present(config))
        return read_environment(endpoint, err);
    if (fields_check(config, "otlp", FIELDS("endpoint", "headers"), err) < 0 ||
        field_require(config, "otlp", "endpoint", err) < 0 ||
        field_str(config, "otlp", "endpoint", &url, err) < 0 ||
        endpoint_set_url(endpoint, url, TRACES_PATH, "otlp", "endpoint", err) < 0)
        return -1;
    return endpoint_read_headers(endpoint, config, "otlp", err);
}

/* Off the loop, which meanwhile touches only the queues and their count. */
static int write_batch(struct db *db, void *arg, struct error *err)
{
    struct traces *traces = arg;
    struct buf *out = &traces->body;
    size_t taken = 0;

    while (taken < traces->batch && out->len < BATCH_BYTES) {
        const char *run = traces->taken[taken++]->run;
        if (spans_write(db, run, *traces->models, out, err) < 0)
            log_warn(run, "cannot trace the run: %s", err->message);
    }
    traces->batch = taken;
    if (out->len)
        spans_wrap(out, traces->service);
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
    if (traces->count)
        event_active(traces->timer, EV_TIMEOUT, 0);
}

static void on_done(void *arg, struct http_transfer *transfer, const struct error *err)
{
    struct traces *traces = arg;
    int status = http_status(transfer);
    bool transient = !status || status == 429 || (status >= 502 && status <= 504);

    traces->transfer = NULL;
    if (status / 100 == 2) {
        end_batch(traces, "sent");
    } else if (transient && ++traces->failures < MAX_ATTEMPTS) {
        timer_start(traces->timer, (int64_t)FIRST_PAUSE_MS << (traces->failures - 1));
    } else {
        if (status)
            log_warn(NULL, "traces were dropped: %s answered HTTP %d", traces->endpoint.origin,
                     status);
        else
            log_warn(NULL, "traces were dropped: %s gave no answer", traces->endpoint.origin);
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
    const struct http_outgoing outgoing = {.method = "POST",
                                           .url = traces->endpoint.url,
                                           .headers = (const char *const *)traces->endpoint.headers,
                                           .body = traces->body.data,
                                           .body_len = traces->body.len,
                                           .timeout_ms = TIMEOUT_MS};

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
    if (!traces->endpoint.url)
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
    const char *service = env_get("OTEL_SERVICE_NAME");

    *traces = (struct traces){.base = base,
                              .client = client,
                              .models = models,
                              .room = fair_queue_new(MAX_QUEUED),
                              .turns = fair_queue_new(INT_MAX),
                              .service = service ? service : "reprise",
                              .timer = evtimer_new(base, on_timer, traces)};
    if (read_config(&traces->endpoint, config, err) < 0) {
        traces_free(traces);
        return NULL;
    }
    endpoint_set_header(&traces->endpoint, "Content-Type", "application/json");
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
    endpoint_free(&traces->endpoint);
    buf_free(&traces->body);
    while (traces->count) {
        take_runs(traces);
        forget_batch(traces);
    }
    fair_queue_free(traces->room);
    fair_queue_free(traces->turns);
    free(traces);
}
