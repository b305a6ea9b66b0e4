/*
 * A run waits for the disk when its commit has failed, or when a file of its sandbox cannot be
 * stored or read. It has no slot meanwhile, so its clocks stand still.
 */
#include "server/runner/internal.h"

#include <sys/param.h>

#define FIRST_BACKOFF_MS 250
#define MAX_BACKOFF_MS 30000

/* Free space is no promise: the fault may be a quota's, or the device's. */
void disk_wait_begin(struct loaded_run *run, int64_t bytes)
{
    int64_t now = driver_now(run);
    int64_t last_ms = now - run->disk.retry_at < MAX_BACKOFF_MS ? run->disk.backoff_ms : 0;

    run->disk.blocked = true;
    run->disk.bytes = bytes;
    run->disk.backoff_ms = MIN(MAX(2 * last_ms, FIRST_BACKOFF_MS), MAX_BACKOFF_MS);
    run->disk.retry_at = now + run->disk.backoff_ms;
}

bool disk_wait_holds_run(const struct loaded_run *run)
{
    return run->stalled || run->disk.blocked;
}

void disk_wait_pace_sandbox(struct loaded_run *run)
{
    bool is_queued = run->record->status == RUN_QUEUED;

    /* Its sandbox has gone, and nothing is about to make the file again. */
    if (!run->sandbox && (!is_queued || handover_is_leaving(run)))
        run->disk.blocked = false;
    run->disk.holds_frames = disk_wait_holds_run(run) || run->runner->database_is_away ||
                             (run->disk.holds_frames && is_queued);
    commands_pause_sandbox(run, run->disk.holds_frames);
}

void disk_wait_on_room(struct runner *runner, int64_t room)
{
    struct loaded_run *run;

    TAILQ_FOREACH (run, &runner->runs, link) {
        if (!run->disk.blocked || run->off_loop || run->disk.bytes > room ||
            driver_now(run) < run->disk.retry_at)
            continue;
        run->disk.blocked = false;
        run->disk.retry_at = driver_now(run);
        if (!run->stalled && run->record->status == RUN_QUEUED)
            scheduler_on_committed(run, RUN_QUEUED);
        scheduler_wake(run);
    }
}
