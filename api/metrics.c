/* GET /metrics; see docs/operations/telemetry.md. */
#include "api/handlers.h"

#include "base/file.h"
#include "base/log.h"
#include "base/mem.h"
#include "server/cluster/cluster.h"
#include "server/cluster/outage.h"
#include "server/journal/record.h"
#include "server/notify/metrics.h"
#include "server/runner/headroom.h"
#include "storage/directory/restored.h"
#include "storage/jobs/schedules.h"
#include "storage/space/disk.h"
#include "storage/space/reserve.h"
#include "storage/store.h"
#include "storage/tables/failures.h"
#include "storage/tables/outbox.h"
#include "storage/tables/runs.h"

#include <string.h>
#include <time.h>
#include <unistd.h>

/* The figures that are read off the loop. */
struct scrape {
    struct request *request;
    struct store *store;
    struct disk disk;
    bool disk_full;
    int64_t database_bytes;
    int64_t runs[RUN_WAITING + 1];
    struct restored_runs restored;
    int64_t failures, failing_schedules, backlog, memory, open_files;
};

static int64_t resident_bytes(void)
{
    scoped_buf struct buf text = {0};

    file_read("/proc/self/statm", KIB, &text, IGNORE_ERROR);
    const char *second = strchr(buf_str(&text), ' ');
    return second ? strtol(second, NULL, 10) * sysconf(_SC_PAGESIZE) : 0;
}

static int read_figures(struct db *db, void *arg, struct error *err)
{
    struct scrape *scrape = arg;

    scrape->memory = resident_bytes();
    scrape->open_files = open_descriptors();
    for (size_t i = 0; i < countof(scrape->runs); i++) {
        scrape->runs[i] = runs_count_unfinished(db, run_status_names[i], err);
        if (scrape->runs[i] < 0)
            return -1;
    }
    scrape->disk_full =
        reserve_room(store_reserve(scrape->store)) < 0 || store_is_full(scrape->store);
    scrape->database_bytes = store_is_shared(scrape->store) ? disk_used_by_database(db, err) : 0;
    if (scrape->database_bytes < 0)
        return -1;
    scrape->failing_schedules = schedules_count_failing(db, NULL, err);
    if (scrape->failing_schedules < 0 ||
        disk_measure(store_directory(scrape->store), &scrape->disk, err) < 0 ||
        restored_count(db, &scrape->restored, err) < 0 ||
        failures_count(db, &scrape->failures, err) < 0)
        return -1;
    return outbox_count(db, &scrape->backlog, err);
}

static void set_figures(const struct scrape *scrape)
{
    for (size_t i = 0; i < countof(scrape->runs); i++)
        metrics_set(METRIC_RUNS, (double)scrape->runs[i], run_status_names[i]);
    metrics_set(METRIC_OPEN_FAILURES, (double)scrape->failures, NULL);
    metrics_set(METRIC_FAILING_SCHEDULES, (double)scrape->failing_schedules, NULL);
    metrics_set(METRIC_RESTORED_RUNS, (double)scrape->restored.runs, NULL);
    metrics_set(METRIC_WEBHOOK_BACKLOG, (double)scrape->backlog, NULL);
    metrics_set(METRIC_DISK_FREE, (double)scrape->disk.free, NULL);
    metrics_set(METRIC_DISK_SIZE, (double)scrape->disk.size, NULL);
    metrics_set(METRIC_DISK_FULL, scrape->disk_full, NULL);
    if (store_is_shared(scrape->store))
        metrics_set(METRIC_DATABASE_SIZE, (double)scrape->database_bytes, NULL);
    metrics_set(METRIC_MEMORY, (double)scrape->memory, NULL);
    metrics_set(METRIC_OPEN_FILES, (double)scrape->open_files, NULL);
}

/* While the database is away, the figures that a job reads keep their last values. */
static void on_figures(void *arg, const struct error *err)
{
    scoped_free struct scrape *scrape = arg;
    struct buf body = {0};

    if (err && !error_is_outage(err)) {
        request_fail(scrape->request, err);
        return;
    }
    if (!err)
        set_figures(scrape);
    metrics_set(METRIC_LOG_DROPPED, (double)log_dropped(), NULL);
    metrics_set(METRIC_CPU, (double)clock() / CLOCKS_PER_SEC, NULL);
    metrics_set(METRIC_MAX_FILES, (double)sysconf(_SC_OPEN_MAX), NULL);
    metrics_write(&body);
    request_reply(scrape->request, 200, "text/plain; version=0.0.4; charset=utf-8", &body);
}

int metrics_show(struct request *request, void *context, struct error *err)
{
    const struct api *api = context;
    struct scrape *scrape = xnew(struct scrape, .request = request, .store = api->store);

    metrics_set(METRIC_LEASES, cluster_lease_count(api->cluster), NULL);
    metrics_set(METRIC_DATABASE_AWAY, cluster_away_ms(api->cluster) > 0, NULL);
    store_read(api->store, request->caller.project, read_figures, on_figures, scrape);
    return 0;
}
