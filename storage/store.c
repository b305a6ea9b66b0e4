#include "storage/store.h"

#include "base/clock.h"
#include "base/file.h"
#include "base/io/offload.h"
#include "base/io/timer.h"
#include "base/log.h"
#include "base/mem.h"
#include "storage/drivers/driver.h"
#include "storage/space/reserve.h"

#include <pthread.h>
#include <sys/resource.h>

#define READERS 4
#define LOOKUPS 2                                           /* Of which a project takes one. */
#define PIECE_READERS 2                                     /* Likewise. */
#define CONNECTIONS (READERS + LOOKUPS + PIECE_READERS + 1) /* With one for long reads. */
#define BACKGROUND_NICE 5
#define DOUBT_MS 30000
#define SHRINK_RETRY_MS 2000

/* The writes of one commit. */
struct group {
    struct store *store;
    struct jobs jobs;
    int count;
    bool urgent;
};

struct store {
    char *directory;
    const struct database_driver *driver;
    struct database database;
    struct offload *writer, *readers, *lookups, *piece_readers, *long_reader;
    _Atomic int64_t doubted_until_ms; /* After a failed commit. */
    atomic_bool lacked_room;          /* And that was why. */
    struct event *shrink_timer;
    atomic_bool may_shrink_more;

    pthread_mutex_t mutex;        /* Guards the rest. */
    struct group *open_group;     /* The last one queued, until the writer starts on it. */
    struct db *idle[CONNECTIONS]; /* A stack, so that the warmest cache is used. */
    int idle_count;
};

/* Only storing something disproves a failure: under a quota the disk still seems to have room, and
 * an empty commit succeeds. A database that is away is left to store_available(). */
static void note_commit(struct store *store, int stored, const struct error *err)
{
    if (stored == 0 || (stored < 0 && err->kind == ERR_UNAVAILABLE))
        return;
    store->lacked_room = stored < 0 && err->kind == ERR_DISK_FULL;
    store->doubted_until_ms = stored < 0 ? clock_monotonic_ms() + DOUBT_MS : 0;
}

static int write_group(void *arg, struct error *err)
{
    struct group *group = arg;
    struct store *store = group->store;

    pthread_mutex_lock(&store->mutex);
    if (store->open_group == group)
        store->open_group = NULL;
    pthread_mutex_unlock(&store->mutex);
    int stored = store->driver->write(&store->database, &group->jobs, group->urgent, err);
    note_commit(store, stored, err);
    return stored < 0 ? -1 : 0;
}

static void complete_job(void *arg, const struct error *err)
{
    struct job *job = arg;

    job->done(job->arg, err);
    free(job);
}

static void complete_group(void *arg, const struct error *err)
{
    struct group *group = arg;

    /* Even a job's own refusal may rest on an earlier job's write, which a failure has undone. */
    for (struct job *job = STAILQ_FIRST(&group->jobs), *next; job; job = next) {
        next = STAILQ_NEXT(job, link);
        complete_job(job, err || !job->failed ? err : &job->err);
    }
    if (group->urgent && !err && group->store->shrink_timer)
        timer_start(group->store->shrink_timer, 0);
    free(group);
}

static int shrink(void *arg, struct error *err)
{
    struct store *store = arg;
    int more = store->driver->shrink(&store->database, err);

    store->may_shrink_more = more > 0;
    return more < 0 ? -1 : 0;
}

static void on_shrunk(void *arg, const struct error *err)
{
    struct store *store = arg;

    if (err)
        log_warn(NULL, "cannot shrink the database: %s", err->message);
    if (err || store->may_shrink_more)
        timer_start(store->shrink_timer, err ? SHRINK_RETRY_MS : 0);
}

/* In steps that a timer links, so that they hold up neither other writes nor a shutdown. */
static void start_shrinking(evutil_socket_t fd, short what, void *arg)
{
    struct store *store = arg;

    offload_run(store->writer, NULL, shrink, on_shrunk, store);
}

static struct job *job_new(struct store *store, store_job *run, store_done *done, void *arg)
{
    return xnew(struct job, .store = store, .run = run, .done = done, .arg = arg);
}

static int refuse(void *arg, struct error *err)
{
    return database_available(&(struct database_status){.away = true}, err);
}

static void queue_write(struct store *store, struct job *entry, bool urgent)
{
    /* Or it would wait behind the writer for as long as the database is away. */
    if (store->database.status.in_doubt && store->database.status.away) {
        offload_run(store->lookups, NULL, refuse, complete_job, entry);
        return;
    }
    pthread_mutex_lock(&store->mutex);
    struct group *group = store->open_group;
    bool is_new = !group || group->count == store->driver->max_group || group->urgent != urgent;
    if (is_new) {
        group = store->open_group = xalloc(sizeof(*group));
        *group = (struct group){store, STAILQ_HEAD_INITIALIZER(group->jobs), .urgent = urgent};
    }
    STAILQ_INSERT_TAIL(&group->jobs, entry, link);
    group->count++;
    pthread_mutex_unlock(&store->mutex);
    if (is_new)
        offload_run(store->writer, NULL, write_group, complete_group, group);
}

void store_write(struct store *store, store_job *job, store_done *done, void *arg)
{
    queue_write(store, job_new(store, job, done, arg), false);
}

void store_write_urgent(struct store *store, store_job *job, store_done *done, void *arg)
{
    queue_write(store, job_new(store, job, done, arg), true);
}

static int read_one(void *arg, struct error *err)
{
    struct job *job = arg;
    struct store *store = job->store;

    pthread_mutex_lock(&store->mutex);
    struct db *db = store->idle[--store->idle_count];
    pthread_mutex_unlock(&store->mutex);
    int status = store->driver->read(db, job->run, job->arg, err);
    pthread_mutex_lock(&store->mutex);
    store->idle[store->idle_count++] = db;
    pthread_mutex_unlock(&store->mutex);
    return status;
}

void store_read(struct store *store, const char *project, store_job *job, store_done *done,
                void *arg)
{
    offload_run(store->readers, project, read_one, complete_job, job_new(store, job, done, arg));
}

void store_lookup(struct store *store, const char *project, store_job *job, store_done *done,
                  void *arg)
{
    offload_run(store->lookups, project, read_one, complete_job, job_new(store, job, done, arg));
}

static int read_in_background(void *arg, struct error *err)
{
    setpriority(PRIO_PROCESS, 0, BACKGROUND_NICE); /* On Linux, of this thread alone. */
    return read_one(arg, err);
}

void store_read_piece(struct store *store, const char *project, store_job *job, store_done *done,
                      void *arg)
{
    offload_run(store->piece_readers, project, read_in_background, complete_job,
                job_new(store, job, done, arg));
}

void store_read_long(struct store *store, const char *project, store_job *job, store_done *done,
                     void *arg)
{
    offload_run(store->long_reader, project, read_in_background, complete_job,
                job_new(store, job, done, arg));
}

void store_drain(struct store *store)
{
    while (offload_drain(store->writer) || offload_drain(store->readers) ||
           offload_drain(store->piece_readers) || offload_drain(store->long_reader) ||
           offload_drain(store->lookups))
        continue;
}

int store_read_at_start(struct store *store, store_job *job, void *arg, struct error *err)
{
    struct db *db = store->driver->connect(&store->database, err);
    int status = db ? store->driver->read(db, job, arg, err) : -1;

    db_close(db);
    return status;
}

int store_write_at_start(struct store *store, store_job *job, void *arg, struct error *err)
{
    struct jobs jobs = STAILQ_HEAD_INITIALIZER(jobs);
    struct job entry = {.run = job, .arg = arg};

    STAILQ_INSERT_TAIL(&jobs, &entry, link);
    if (store->driver->write(&store->database, &jobs, true, err) < 0)
        return -1;
    if (entry.failed) {
        *err = entry.err;
        return -1;
    }
    if (store->driver->wrote_at_start)
        store->driver->wrote_at_start(&store->database);
    return 0;
}

static int start(struct store *store, struct event_base *base, const struct store_options *options,
                 struct error *err)
{
    if (file_make_directory(store->directory, err) < 0 ||
        store->driver->open(&store->database, options, err) < 0)
        return -1;
    while (store->idle_count < CONNECTIONS) {
        store->idle[store->idle_count] = store->driver->connect(&store->database, err);
        if (!store->idle[store->idle_count++])
            return -1;
    }
    if (store->driver->shrink) {
        store->shrink_timer = evtimer_new(base, start_shrinking, store);
        timer_start(store->shrink_timer, 0);
    }
    store->writer = offload_new(base, 1, err);
    store->readers = store->writer ? offload_new(base, READERS, err) : NULL;
    store->lookups = store->readers ? offload_new(base, LOOKUPS, err) : NULL;
    store->piece_readers = store->lookups ? offload_new(base, PIECE_READERS, err) : NULL;
    store->long_reader = store->piece_readers ? offload_new(base, 1, err) : NULL;
    return store->long_reader ? 0 : -1;
}

struct store *store_open(struct event_base *base, const struct store_options *options,
                         struct error *err)
{
    struct store *store = xnew(struct store, .directory = xstrdup(options->directory),
                               .driver = options->url ? &postgres_database : &sqlite_database,
                               .mutex = PTHREAD_MUTEX_INITIALIZER);

    store->database.directory = store->directory;
    store->database.reserve = reserve_new(store->directory);
    store->database.lock_fd = -1;
    if (start(store, base, options, err) == 0)
        return store;
    store_close(store);
    return NULL;
}

void store_close(struct store *store)
{
    if (!store)
        return;
    store_stop_waiting(store);
    store_drain(store);
    if (store->shrink_timer)
        event_free(store->shrink_timer);
    offload_free(store->lookups);
    offload_free(store->long_reader);
    offload_free(store->piece_readers);
    offload_free(store->readers);
    offload_free(store->writer);
    while (store->idle_count)
        db_close(store->idle[--store->idle_count]);
    if (store->database.own)
        store->driver->close(&store->database);
    reserve_free(store->database.reserve);
    close_indirect(&store->database.lock_fd);
    free(store->directory);
    free(store);
}

bool store_is_full(const struct store *store)
{
    return reserve_disk_is_full(store->database.reserve) ||
           (store->lacked_room && clock_monotonic_ms() < store->doubted_until_ms);
}

bool store_writable(const struct store *store)
{
    return store_available(store, IGNORE_ERROR) == 0 &&
           !reserve_disk_is_full(store->database.reserve) &&
           clock_monotonic_ms() >= store->doubted_until_ms;
}

int64_t store_revision(const struct store *store)
{
    return store->database.revision;
}

struct reserve *store_reserve(const struct store *store)
{
    return store->database.reserve;
}

const char *store_directory(const struct store *store)
{
    return store->directory;
}

const char *store_instance(const struct store *store)
{
    return store->database.instance;
}

bool store_is_shared(const struct store *store)
{
    return store->driver->is_shared;
}

int64_t store_epoch(const struct store *store)
{
    return store->database.epoch;
}

int store_available(const struct store *store, struct error *err)
{
    return database_available(&store->database.status, err);
}

bool store_deposed(const struct store *store)
{
    return store->database.status.deposed;
}

bool store_lost_commits(const struct store *store)
{
    return store->database.status.lost_commits;
}

void store_set_deposed(struct store *store)
{
    store->database.status.deposed = true;
}

void store_stop_waiting(struct store *store)
{
    store->database.status.stopping = true;
}

struct db *store_connect(struct store *store)
{
    return store_is_shared(store) ? store->driver->connect(&store->database, IGNORE_ERROR) : NULL;
}
