#include "server/notify/metrics.h"

#include "base/clock.h"
#include "base/json/fields.h"
#include "base/mem.h"
#include "server/journal/record.h"
#include "server/model/model.h"

#include <inttypes.h>
#include <string.h>

/* Of one metric. Far above what its labels should give; further series are not counted. */
#define MAX_SERIES 2048

static const double bounds[] = {0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5,
                                1,     2.5,    5,     10,   30,    60,   120, 300};

static const struct description {
    const char *name, *type, *help;
    const char *labels[2];
} descriptions[METRIC_COUNT] = {
    [METRIC_RUNS_CREATED] = {"reprise_runs_created_total", "counter", "Runs created.", {"kind"}},
    [METRIC_RUNS_FINISHED] = {"reprise_runs_finished_total", "counter", "Runs ended.", {"status"}},
    [METRIC_RUNS] = {"reprise_runs", "gauge", "Runs that have not ended.", {"status"}},
    [METRIC_OPEN_FAILURES] = {"reprise_open_failures", "gauge",
                              "Runs that went wrong, and are neither resolved nor dismissed."},
    [METRIC_NEW_CAUSES] = {"reprise_new_causes_total", "counter",
                           "Failures whose cause no open failure had."},
    [METRIC_FAILING_SCHEDULES] = {"reprise_failing_schedules", "gauge",
                                  "Schedules that are not paused, and cannot make their runs."},
    [METRIC_RESTORED_RUNS] = {"reprise_restored_runs", "gauge",
                              "Runs that came from a backup, and ask before they write."},
    [METRIC_STRAY_FILES] =
        {"reprise_stray_files", "gauge",
         "Files that nothing names, while they are too many for the sweep to take."},
    [METRIC_STEPS] = {"reprise_steps_total", "counter", "Steps finished.", {"outcome"}},
    [METRIC_STEP_SECONDS] = {"reprise_step_duration_seconds", "histogram",
                             "From a step's start to its end."},
    [METRIC_CALLS] = {"reprise_calls_total",
                      "counter",
                      "Outcomes of live calls.",
                      {"effect", "status"}},
    [METRIC_MODEL_REQUESTS] = {"reprise_model_requests_total",
                               "counter",
                               "Requests to models, each with its retries.",
                               {"model", "outcome"}},
    [METRIC_MODEL_SECONDS] = {"reprise_model_duration_seconds",
                              "histogram",
                              "Time to a model's whole reply.",
                              {"model"}},
    [METRIC_TOKENS] = {"reprise_model_tokens_total",
                       "counter",
                       "Tokens, as providers count them.",
                       {"model", "type"}},
    [METRIC_COST] = {"reprise_model_cost_usd_total",
                     "counter",
                     "Spending on priced models.",
                     {"model"}},
    [METRIC_COMMIT_SECONDS] = {"reprise_commit_duration_seconds", "histogram",
                               "Time to make a run's events durable."},
    [METRIC_COMMIT_FAILURES] = {"reprise_commit_failures_total", "counter", "Commits that failed."},
    [METRIC_DISK_FREE] = {"reprise_disk_free_bytes", "gauge",
                          "Free space on the data directory's disk."},
    [METRIC_DISK_SIZE] = {"reprise_disk_size_bytes", "gauge", "The size of that disk."},
    [METRIC_DISK_FULL] = {"reprise_disk_full", "gauge",
                          "1 while work is paused for want of space."},
    [METRIC_LEASES] = {"reprise_leases", "gauge",
                       "Projects that this server holds in a shared database."},
    [METRIC_DATABASE_AWAY] = {"reprise_database_away", "gauge",
                              "1 while runs stand still for want of the database."},
    [METRIC_DATABASE_SIZE] = {"reprise_database_size_bytes", "gauge",
                              "The size of the PostgreSQL database, with its files."},
    [METRIC_SANDBOXES] = {"reprise_sandboxes", "gauge", "Sandboxes that runs hold."},
    [METRIC_HTTP_REQUESTS] = {"reprise_http_requests_total",
                              "counter",
                              "Requests answered.",
                              {"route", "code"}},
    [METRIC_WEBHOOKS] = {"reprise_webhook_attempts_total",
                         "counter",
                         "Attempts to deliver a message.",
                         {"webhook", "outcome"}},
    [METRIC_WEBHOOK_BACKLOG] = {"reprise_webhook_backlog", "gauge",
                                "Messages still to be delivered."},
    [METRIC_TRACES] = {"reprise_traced_runs_total",
                       "counter",
                       "Runs whose spans were due for export.",
                       {"outcome"}},
    [METRIC_LOG_DROPPED] = {"reprise_log_lines_dropped_total", "counter",
                            "Log lines that could not be written."},
    [METRIC_CPU] = {"process_cpu_seconds_total", "counter", "User and system time."},
    [METRIC_MEMORY] = {"process_resident_memory_bytes", "gauge", "Resident memory."},
    [METRIC_OPEN_FILES] = {"process_open_fds", "gauge", "Open file descriptors."},
    [METRIC_MAX_FILES] = {"process_max_fds", "gauge", "The limit on file descriptors."},
    [METRIC_START_TIME] = {"process_start_time_seconds", "gauge",
                           "When the server started, in Unix time."},
};

struct series {
    char *labels; /* As they stand between the braces. */
    double sum;
    int64_t count;
    int64_t buckets[countof(bounds)];
};

static struct table {
    struct series **all;
    size_t count;
    struct map by_labels;
} tables[METRIC_COUNT];

static void put_label(struct buf *out, const char *name, const char *value)
{
    if (!name)
        return;
    buf_printf(out, "%s%s=\"", out->len ? "," : "", name);
    for (const char *at = value ? value : ""; *at; at++) {
        if (strchr("\\\"\n", *at))
            buf_putc(out, '\\');
        buf_add(out, *at == '\n' ? "n" : at, 1);
    }
    buf_putc(out, '"');
}

static struct series *series_of(enum metric metric, const char *first, const char *second)
{
    struct table *table = &tables[metric];
    scoped_buf struct buf labels = {0};

    put_label(&labels, descriptions[metric].labels[0], first);
    put_label(&labels, descriptions[metric].labels[1], second);
    struct series *series = map_get(&table->by_labels, buf_str(&labels));
    if (series || table->count == MAX_SERIES)
        return series;
    series = *array_push(table->all, table->count) = xalloc(sizeof(*series));
    series->labels = buf_take(&labels);
    map_put(&table->by_labels, series->labels, series);
    return series;
}

void metrics_add(enum metric metric, double value, const char *first, const char *second)
{
    struct series *series = series_of(metric, first, second);

    if (!series)
        return;
    series->sum += value;
    series->count++;
    for (size_t i = 0; i < countof(bounds); i++)
        series->buckets[i] += value <= bounds[i];
}

void metrics_set(enum metric metric, double value, const char *label)
{
    struct series *series = series_of(metric, label, NULL);

    if (series)
        series->sum = value;
}

void metrics_start(void)
{
    for (enum metric metric = 0; metric < METRIC_COUNT; metric++)
        if (!descriptions[metric].labels[0])
            series_of(metric, NULL, NULL);
    for (enum run_status status = RUN_SUCCEEDED; status <= RUN_CANCELLED; status++)
        series_of(METRIC_RUNS_FINISHED, run_status_names[status], NULL);
    metrics_set(METRIC_START_TIME, (double)clock_unix_ms() / 1000, NULL);
}

static void count_step(const struct step *step)
{
    metrics_add(METRIC_STEPS, 1, step->killed ? "killed" : step->failed ? "error" : "ok", NULL);
    if (step->started_at && step->finished_at >= step->started_at)
        metrics_add(METRIC_STEP_SECONDS, (double)(step->finished_at - step->started_at) / 1000,
                    NULL, NULL);
}

static void count_spending(const char *model, int64_t input, int64_t output, double cost_usd)
{
    if (input > 0)
        metrics_add(METRIC_TOKENS, (double)input, model, "input");
    if (output > 0)
        metrics_add(METRIC_TOKENS, (double)output, model, "output");
    if (cost_usd > 0)
        metrics_add(METRIC_COST, cost_usd, model, NULL);
}

static void count_call(const struct record *record, struct json data)
{
    int64_t number = json_int(json_get(data, "call"), 0);
    int status = choice_index(json_get(data, "status"), call_status_names);

    if (number >= 1 && number <= record->call_count && status >= 0 &&
        !json_is(json_get(data, "source"), "journal"))
        metrics_add(METRIC_CALLS, 1, record->calls[number - 1]->write ? "write" : "read",
                    call_status_names[status]);
}

static void count_discarded(const struct record *record, struct json usage)
{
    scoped_free char *model = json_strdup(json_get(record->agent, "model"));
    struct usage spent = {0};

    usage_add(&spent, usage);
    count_spending(model ? model : "default", spent.input_tokens, spent.output_tokens,
                   spent.cost_usd);
}

void metrics_count_events(const struct record *record, int64_t after, int64_t through)
{
    char kind[16];

    for (int64_t i = after; i < through; i++) {
        const struct journal_event *event = &record->events[i];
        if (event->type == EVENT_RUN_CREATED) {
            metrics_add(METRIC_RUNS_CREATED, 1, json_copy(record->kind, kind, sizeof(kind)), NULL);
        } else if (event->type == EVENT_RUN_FINISHED) {
            if (!record->trial.text)
                metrics_add(METRIC_RUNS_FINISHED, 1, run_status_names[record->status], NULL);
        } else if (event->type == EVENT_MODEL_DISCARDED) {
            count_discarded(record, json_get(event->data, "usage"));
        } else if (event->type == EVENT_CALL_FINISHED) {
            count_call(record, event->data);
        } else if (event->type == EVENT_STEP_FINISHED &&
                   !json_is(json_get(event->data, "source"), "journal")) {
            count_step(record_step(record, (int)json_int(json_get(event->data, "step"), 0)));
        }
    }
}

void metrics_count_reply(const char *model, const struct model_reply *reply, int64_t ms)
{
    if (reply && reply->model)
        model = reply->model;
    metrics_add(METRIC_MODEL_REQUESTS, 1, model, reply ? "ok" : "error");
    if (!reply)
        return;
    metrics_add(METRIC_MODEL_SECONDS, (double)ms / 1000, model, NULL);
    count_spending(model, reply->input_tokens, reply->output_tokens, reply->cost_usd);
}

static void put_sample(struct buf *out, const char *name, const char *suffix, const char *labels,
                       double value)
{
    buf_printf(out, "%s%s%s%s%s %.15g\n", name, suffix, *labels ? "{" : "", labels,
               *labels ? "}" : "", value);
}

static void put_histogram(struct buf *out, const char *name, const struct series *series)
{
    const char *comma = *series->labels ? "," : "";

    for (size_t i = 0; i < countof(bounds); i++)
        buf_printf(out, "%s_bucket{%s%sle=\"%g\"} %" PRId64 "\n", name, series->labels, comma,
                   bounds[i], series->buckets[i]);
    buf_printf(out, "%s_bucket{%s%sle=\"+Inf\"} %" PRId64 "\n", name, series->labels, comma,
               series->count);
    put_sample(out, name, "_sum", series->labels, series->sum);
    put_sample(out, name, "_count", series->labels, (double)series->count);
}

void metrics_write(struct buf *out)
{
    for (enum metric metric = 0; metric < METRIC_COUNT; metric++) {
        const struct description *about = &descriptions[metric];
        buf_printf(out, "# HELP %s %s\n# TYPE %s %s\n", about->name, about->help, about->name,
                   about->type);
        for (size_t i = 0; i < tables[metric].count; i++) {
            const struct series *series = tables[metric].all[i];
            if (strcmp(about->type, "histogram") == 0)
                put_histogram(out, about->name, series);
            else
                put_sample(out, about->name, "", series->labels, series->sum);
        }
    }
}
