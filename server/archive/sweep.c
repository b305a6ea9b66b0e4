#include "server/archive/sweep.h"

#include "base/clock.h"
#include "base/io/timer.h"
#include "base/log.h"
#include "storage/blobs.h"
#include "storage/store.h"
#include "storage/tables/removal.h"

#include <dirent.h>
#include <errno.h>
#include <event2/event.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#define GRACE_SECONDS 3600
#define UPLOAD_GRACE_SECONDS (24 * 3600)
#define BATCH 128
#define RETRY_MS 500

struct sweep {
    const struct retention_parts *parts;
    struct map corpora; /* The digests of their files. */
    struct event *retry;
    bool running, requested, stopping;
    char horizon[ID_SIZE]; /* Runs with earlier ids may have chosen a doomed blob. */

    /* A job's own while it runs. */
    DIR *listing;
    bool listed_all;
    char doomed[BATCH][DIGEST_SIZE];
    size_t count;
};

static void next_batch(struct sweep *sweep);

/* Returns 1 if the blob may go, 0 if not, or -1. */
static int is_spare(struct db *db, struct sweep *sweep, const char *digest, bool even_uploaded,
                    struct error *err)
{
    struct stat status;
    int use = removal_blob_use(db, digest, err);

    if (use < 0)
        return -1;
    if (use == BLOB_NAMED || (use == BLOB_UPLOADED && !even_uploaded) ||
        map_get(&sweep->corpora, digest) || fstatat(dirfd(sweep->listing), digest, &status, 0) < 0)
        return 0;
    return clock_unix_ms() / 1000 - status.st_mtime >
           (use == BLOB_UPLOADED ? UPLOAD_GRACE_SECONDS : GRACE_SECONDS);
}

static int find_spare(struct db *db, void *arg, struct error *err)
{
    struct sweep *sweep = arg;
    scoped_free char *path = xprintf("%s/blobs", store_directory(sweep->parts->store));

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
        int spare =
            blob_digest_valid(entry->d_name) ? is_spare(db, sweep, entry->d_name, true, err) : 0;
        if (spare < 0)
            return -1;
        if (spare)
            memcpy(sweep->doomed[sweep->count++], entry->d_name, DIGEST_SIZE);
    }
    return 0;
}

static int forget_uploads(struct db *db, void *arg, struct error *err)
{
    struct sweep *sweep = arg;

    for (size_t i = 0; i < sweep->count; i++) {
        int spare = is_spare(db, sweep, sweep->doomed[i], true, err);
        if (spare < 0 || (spare && removal_forget_upload(db, sweep->doomed[i], err) < 0))
            return -1;
    }
    return 0;
}

/* Leaves the batch as it is if the lock is taken. */
static int remove_doomed(struct db *db, void *arg, struct error *err)
{
    struct sweep *sweep = arg;
    scoped_fd int lock = blobs_lock(store_directory(sweep->parts->store), LOCK_EX | LOCK_NB, err);

    if (lock < 0)
        return err->kind == ERR_CONFLICT ? 0 : -1;
    while (sweep->count) {
        const char *digest = sweep->doomed[--sweep->count];
        int spare = is_spare(db, sweep, digest, false, err);
        if (spare < 0)
            return -1;
        if (spare && unlinkat(lock, digest, 0) < 0 && errno != ENOENT)
            return error_errno(err, "cannot remove the file %s", digest);
    }
    return 0;
}

static void end_pass(struct sweep *sweep)
{
    if (sweep->listing)
        closedir(sweep->listing);
    sweep->listing = NULL;
    sweep->running = sweep->listed_all = false;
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

static void on_removed(void *arg, const struct error *err)
{
    struct sweep *sweep = arg;

    if (!goes_on(sweep, err))
        return;
    if (sweep->count)
        timer_start(sweep->retry, RETRY_MS);
    else
        next_batch(sweep);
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
        store_write(sweep->parts->store, forget_uploads, on_forgotten, sweep);
    else
        next_batch(sweep);
}

static void next_batch(struct sweep *sweep)
{
    if (sweep->listed_all)
        end_pass(sweep);
    else
        store_read(sweep->parts->store, NULL, find_spare, on_found, sweep);
}

void sweep_request(struct sweep *sweep)
{
    sweep->requested = sweep->running;
    if (sweep->running || sweep->stopping)
        return;
    sweep->running = true;
    store_read(sweep->parts->store, NULL, find_spare, on_found, sweep);
}

struct sweep *sweep_new(const struct retention_parts *parts)
{
    struct sweep *sweep = xalloc(sizeof(*sweep));
    char digest[DIGEST_SIZE];

    sweep->parts = parts;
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
