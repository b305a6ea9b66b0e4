#include "server/archive/sweep.h"

#include "base/clock.h"
#include "base/io/timer.h"
#include "base/log.h"
#include "server/notify/metrics.h"
#include "storage/blobs.h"
#include "storage/directory/trash.h"
#include "storage/space/disk.h"
#include "storage/space/reserve.h"
#include "storage/store.h"
#include "storage/tables/files.h"
#include "storage/tables/removal.h"

#include <dirent.h>
#include <errno.h>
#include <event2/event.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#define FILE_CLOCK_LAG_MS 50
#define BATCH 128
#define RETRY_MS 500
/* Strays are unusual when they are more than this many, and more than a quarter of all blobs. */
#define USUAL_STRAYS 10

struct sweep {
    const struct retention_parts *parts;
    struct map corpora; /* The digests of their files. */
    struct event *retry;
    bool running, requested, stopping;
    bool takes_any_share;
    size_t reported_strays;
    char horizon[ID_SIZE]; /* Runs with earlier ids may have chosen a doomed blob. */
    /* As the pass began: a run has yet to name what was stored from then on; and all that was
     * stored before then has been named, if it ever will be. */
    int64_t awaited_since_ms, settled_before_ms;

    /* A job's own while it runs. */
    DIR *listing;
    bool listed_all, is_disk_low;
    bool takes_strays; /* In the second round. */
    size_t blobs, strays, trashed;
    char doomed[BATCH][DIGEST_SIZE];
    size_t count;
    bool is_batch_removed;
};

static void next_batch(struct sweep *sweep);

/* Returns the `enum blob_use` of a blob whose grace has passed, and else BLOB_NAMED; or -1. */
static int use_of(struct db *db, struct sweep *sweep, const char *digest, struct error *err)
{
    struct stat status;
    int use = removal_blob_use(db, digest, err);

    if (use < 0 || use == BLOB_NAMED)
        return use;
    if (map_get(&sweep->corpora, digest) || fstatat(dirfd(sweep->listing), digest, &status, 0) < 0)
        return BLOB_NAMED;
    int64_t stored_ms =
        status.st_mtim.tv_sec * 1000 + status.st_mtim.tv_nsec / 1000000 + FILE_CLOCK_LAG_MS;
    if (stored_ms >= sweep->awaited_since_ms)
        return BLOB_NAMED;
    if (use == BLOB_RELEASED && sweep->is_disk_low && stored_ms < sweep->settled_before_ms)
        return use;
    int64_t grace = use == BLOB_UPLOADED ? UPLOAD_GRACE_SECONDS : BLOB_GRACE_SECONDS;
    return clock_unix_ms() / 1000 - status.st_mtime > grace ? use : BLOB_NAMED;
}

static int find_spare(struct db *db, void *arg, struct error *err)
{
    struct sweep *sweep = arg;
    scoped_free char *path = xprintf("%s/blobs", store_directory(sweep->parts->store));
    struct disk disk;

    sweep->is_disk_low = reserve_disk_is_full(store_reserve(sweep->parts->store)) ||
                         (disk_measure(path, &disk, IGNORE_ERROR) == 0 && disk_is_low(&disk));
    if (!sweep->listing)
        sweep->listing = opendir(path);
    if (!sweep->listing)
        return error_errno(err, "cannot read %s", path);
    sweep->count = 0;
    for (int i = 0; i < BATCH; i++) {
        const struct dirent *entry = readdir(sweep->listing);
        sweep->listed_all = !entry;
        if (!entry)
            break;
        if (!blob_digest_valid(entry->d_name))
            continue;
        int use = use_of(db, sweep, entry->d_name, err);
        if (use < 0)
            return -1;
        if (!sweep->takes_strays) {
            sweep->blobs++;
            sweep->strays += use == BLOB_STRAY;
        }
        if (use != BLOB_NAMED && (use != BLOB_STRAY || sweep->takes_strays))
            memcpy(sweep->doomed[sweep->count++], entry->d_name, DIGEST_SIZE);
    }
    return 0;
}

static int forget_uploads(struct db *db, void *arg, struct error *err)
{
    struct sweep *sweep = arg;

    for (size_t i = 0; i < sweep->count; i++) {
        int use = use_of(db, sweep, sweep->doomed[i], err);
        if (use < 0 ||
            (use == BLOB_UPLOADED && removal_forget_upload(db, sweep->doomed[i], err) < 0))
            return -1;
    }
    return 0;
}

/* Leaves the batch as it is if the lock is taken. */
static int remove_doomed(struct db *db, void *arg, struct error *err)
{
    struct sweep *sweep = arg;
    const char *directory = store_directory(sweep->parts->store);
    scoped_fd int lock = blobs_lock(directory, LOCK_EX | LOCK_NB, err);

    sweep->is_batch_removed = lock >= 0;
    if (lock < 0)
        return err->kind == ERR_CONFLICT ? 0 : -1;
    for (size_t i = 0; i < sweep->count; i++) {
        const char *digest = sweep->doomed[i];
        int use = use_of(db, sweep, digest, err);
        bool trashes = use == BLOB_STRAY && sweep->takes_strays;
        if (use < 0 || (trashes && trash_put(directory, digest, err) < 0))
            return -1;
        sweep->trashed += trashes;
        if (use == BLOB_RELEASED && unlinkat(lock, digest, 0) < 0 && errno != ENOENT)
            return error_errno(err, "cannot remove the file %s", digest);
    }
    return 0;
}

static int forget_removed(struct db *db, void *arg, struct error *err)
{
    struct sweep *sweep = arg;

    for (size_t i = 0; i < sweep->count; i++)
        if (faccessat(dirfd(sweep->listing), sweep->doomed[i], F_OK, 0) < 0 &&
            removal_forget_release(db, sweep->doomed[i], err) < 0)
            return -1;
    return 0;
}

static int expire_trash(struct db *db, void *arg, struct error *err)
{
    const struct sweep *sweep = arg;

    return trash_expire(db, store_directory(sweep->parts->store), err) < 0 ? -1 : 0;
}

static void end_pass(struct sweep *sweep)
{
    if (sweep->listing)
        closedir(sweep->listing);
    sweep->listing = NULL;
    if (sweep->trashed)
        log_warn(NULL,
                 "files that nothing names: %zu. They wait in %s/" TRASH_FOLDER " for %d days",
                 sweep->trashed, store_directory(sweep->parts->store), TRASH_DAYS);
    sweep->running = sweep->listed_all = sweep->takes_strays = false;
    sweep->blobs = sweep->strays = sweep->trashed = 0;
    if (sweep->requested)
        sweep_request(sweep);
}

static bool goes_on(struct sweep *sweep, const struct error *err)
{
    if (err)
        log_warn(NULL, "cannot free unused files: %s", err->message);
    if (!err && !sweep->stopping)
        return true;
    end_pass(sweep);
    return false;
}

static void on_batch_done(void *sweep, const struct error *err)
{
    if (goes_on(sweep, err))
        next_batch(sweep);
}

static void on_removed(void *arg, const struct error *err)
{
    struct sweep *sweep = arg;

    if (!goes_on(sweep, err))
        return;
    if (sweep->is_batch_removed)
        store_write_urgent(sweep->parts->store, forget_removed, on_batch_done, sweep);
    else
        timer_start(sweep->retry, RETRY_MS);
}

static void try_removing(evutil_socket_t fd, short what, void *arg)
{
    struct sweep *sweep = arg;

    if (runner_is_making(sweep->parts->runner, sweep->horizon))
        timer_start(sweep->retry, RETRY_MS);
    else
        store_read(sweep->parts->store, NULL, remove_doomed, on_removed, sweep);
}

static void on_forgotten(void *arg, const struct error *err)
{
    struct sweep *sweep = arg;

    id_new("run", sweep->horizon);
    if (goes_on(sweep, err))
        try_removing(-1, 0, sweep);
}

static void on_found(void *arg, const struct error *err)
{
    struct sweep *sweep = arg;

    if (!goes_on(sweep, err))
        return;
    if (sweep->count)
        store_write_urgent(sweep->parts->store, forget_uploads, on_forgotten, sweep);
    else
        next_batch(sweep);
}

static void on_trash_expired(void *sweep, const struct error *err)
{
    if (goes_on(sweep, err))
        end_pass(sweep);
}

/* Returns whether the strays are too many to take. */
static bool report_strays(struct sweep *sweep)
{
    bool unusual =
        !sweep->takes_any_share && sweep->strays > USUAL_STRAYS && sweep->strays > sweep->blobs / 4;
    size_t left = unusual ? sweep->strays : 0;

    if (left && left != sweep->reported_strays)
        log_error(NULL,
                  "the sweep has stopped: the database knows nothing of %zu of the %zu stored "
                  "files, so it may be an older copy. They stay where they are. If it is the right "
                  "one, start the server once with --sweep-all",
                  sweep->strays, sweep->blobs);
    sweep->reported_strays = left;
    sweep->takes_any_share = false;
    metrics_set(METRIC_STRAY_FILES, (double)left, NULL);
    return unusual;
}

static void next_batch(struct sweep *sweep)
{
    struct store *store = sweep->parts->store;

    if (sweep->listed_all && !sweep->takes_strays) {
        if (report_strays(sweep)) {
            end_pass(sweep);
            return;
        }
        sweep->takes_strays = true;
        sweep->listed_all = !sweep->strays;
        rewinddir(sweep->listing);
    }
    if (sweep->listed_all)
        store_read(store, NULL, expire_trash, on_trash_expired, sweep);
    else
        store_read(store, NULL, find_spare, on_found, sweep);
}

void sweep_request(struct sweep *sweep)
{
    sweep->requested = sweep->running;
    if (sweep->running || sweep->stopping)
        return;
    sweep->running = true;
    sweep->awaited_since_ms = runner_storing_since(sweep->parts->runner);
    sweep->settled_before_ms = blobs_are_publishing(sweep->parts->blobs) ? 0 : clock_unix_ms();
    store_read(sweep->parts->store, NULL, find_spare, on_found, sweep);
}

struct sweep *sweep_new(const struct retention_parts *parts)
{
    struct sweep *sweep = xalloc(sizeof(*sweep));
    char digest[DIGEST_SIZE];

    sweep->parts = parts;
    sweep->takes_any_share = parts->sweeps_all;
    sweep->retry = evtimer_new(parts->base, try_removing, sweep);
    for (struct json name = {0}, corpus = {0}; json_next(parts->corpora, &name, &corpus);)
        json_each (file, json_get(corpus, "files"))
            map_put(&sweep->corpora, json_copy(json_get(file, "digest"), digest, sizeof(digest)),
                    sweep);
    return sweep;
}

void sweep_free(struct sweep *sweep)
{
    sweep->stopping = true;
    store_drain(sweep->parts->store);
    end_pass(sweep);
    event_free(sweep->retry);
    map_free(&sweep->corpora);
    free(sweep);
}
