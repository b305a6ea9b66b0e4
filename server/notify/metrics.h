/* The process's counters, in Prometheus's text format; see docs/operations/telemetry.md. On the
 * loop only. */
#pragma once

#include "base/buf.h"

#include <stdint.h>

struct model_reply;
struct record;

enum metric {
    METRIC_RUNS_CREATED,
    METRIC_RUNS_FINISHED,
    METRIC_RUNS,
    METRIC_OPEN_FAILURES,
    METRIC_NEW_CAUSES,
    METRIC_FAILING_SCHEDULES,
    METRIC_RESTORED_RUNS,
    METRIC_STRAY_FILES,
    METRIC_STEPS,
    METRIC_STEP_SECONDS,
    METRIC_CALLS,
    METRIC_MODEL_REQUESTS,
    METRIC_MODEL_SECONDS,
    METRIC_TOKENS,
    METRIC_COST,
    METRIC_COMMIT_SECONDS,
    METRIC_COMMIT_FAILURES,
    METRIC_DISK_FREE,
    METRIC_DISK_SIZE,
    METRIC_DISK_FULL,
    METRIC_DATABASE_SIZE,
    METRIC_LEASES,
    METRIC_DATABASE_AWAY,
    METRIC_SANDBOXES,
    METRIC_HTTP_REQUESTS,
    METRIC_WEBHOOKS,
    METRIC_WEBHOOK_BACKLOG,
    METRIC_TRACES,
    METRIC_LOG_DROPPED,
    METRIC_CPU,
    METRIC_MEMORY,
    METRIC_OPEN_FILES,
    METRIC_MAX_FILES,
    METRIC_START_TIME,
    METRIC_COUNT,
};

/* Starts the series that alerts rely on at zero. */
void metrics_start(void);
/* Adds to a counter or a gauge, or gives a histogram a value. The labels' values are in the order
 * of the table in metrics.c, NULL where it has none, and must come from a small set. */
void metrics_add(enum metric metric, double value, const char *first, const char *second);
void metrics_set(enum metric metric, double value, const char *label);

/* Counts the record's events from `after` + 1 to `through`, which have just been stored. */
void metrics_count_events(const struct record *record, int64_t after, int64_t through);
/* `reply` is NULL if the model of that name failed. */
void metrics_count_reply(const char *model, const struct model_reply *reply, int64_t ms);

void metrics_write(struct buf *out);
