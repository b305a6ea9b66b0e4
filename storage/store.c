#include "storage/store.h"

#include "base/clock.h"
#include "base/file.h"
#include "base/io/offload.h"
#include "base/io/timer.h"
#include "base/log.h"
#include "base/mem.h"
#include "storage/db.h"
#include "storage/directory/last_commit.h"
#include "storage/directory/meta.h"
#include "storage/index/steps.h"
#include "storage/schema.h"
#include "storage/space/db_file.h"
#include "storage/space/reserve.h"

#include <errno.h>
#include <pthread.h>
#include <sqlite3.h>
#include <stdatomic.h>
#include <sys/queue.h>
#include <sys/resource.h>
#include <unistd.h>

#define READERS 4
#define LOOKUPS 2                                           /* Of which a project takes one. */
#define PIECE_READERS 2                                     /* Likewise. */
#define CONNECTIONS (READERS + LOOKUPS + PIECE_READERS + 1) /* With one for long reads. */
#define BACKGROUND_NICE 5
#define MAX_GROUP 256
#define DOUBT_MS 30000
#define SHRINK_RETRY_MS 2000

struct job {
    STAILQ_ENTRY(job) link;
    struct store *store;
    store_job *run;
    store_done *done;
    void *arg;
    bool failed;
    struct error err;
};
STAILQ_HEAD(jobs, job);

/* The writes of one commit. */
struct group {
    struct store *store;
    struct jobs jobs;
    int count;
    bool urgent;
};

struct store {
    char *directory;
    char instance[DIGEST_SIZE];
    int lock_fd, last_commit_fd;
    struct db *write_db;
    struct db_file *file;
    struct reserve *reserve;
    struct offload *writer, *readers, *lookups, *piece_readers, *long_reader;
    _Atomic int64_t doubted_until_ms; /* After a failed commit. */
    _Atomic int64_t revision;
    struct event *shrink_timer;
    atomic_bool may_shrink_more;

    pthread_mutex_t mutex;        /* Guards the rest. */
    struct group *open_group;     /* The last one queued, until the writer starts on it. */
    struct db *idle[CONNECTIONS]; /* A stack, so that the warmest cache is used. */
    int idle_count;
};

static void roll_back(struct db *db)
{
    if (db_in_transaction(db))
        db_run(db, IGNORE_ERROR, "ROLLBACK", "");
}

/* Fails only if the whole transaction is lost; a job's own failure is undone alone. */
static int write_one(struct db *db, struct job *job, struct error *err)
{
    if (db_run(db, err, "SAVEPOINT job", "") < 0)
        return -1;
    job->failed = job->run(db, job->arg, &job->err) < 0;
    if (job->failed && (!db_in_transaction(db) || job->err.kind == ERR_DISK_FULL)) {
        *err = job->err;
        return -1;
    }
    if (job->failed && db_run(db, err, "ROLLBACK TO job", "") < 0)
        return -1;
    return db_run(db, err, "RELEASE job", "");
}

/* `changes` is what db_changes() gave when the transaction began. */
static int commit(struct store *store, int64_t changes, struct error *err)
{
    struct db *db = store->write_db;

    if (db_changes(db) != changes && meta_count_commit(db, err) < 0)
        return -1;
    int64_t number = meta_commits(db, err);
    int64_t revision = number < 0 ? -1 : meta_revisions(db, err);
    /* Readers see the change before this thread hears that it is committed. */
    if (revision != store->revision)
        store->revision = -1;
    if (revision < 0 || db_file_commit(store->file, err) < 0)
        return -1;
    store->revision = revision;
    last_commit_write(store->last_commit_fd, store->instance, number);
    return 0;
}

static int transact(struct store *store, const struct jobs *jobs, bool urgent, struct error *err)
{
    if (!urgent && reserve_admit(store->reserve, 0, err) < 0)
        return -1;
    bool lent = urgent && reserve_lend(store->reserve);
    int64_t changes = db_changes(store->write_db);
    int status = db_file_begin(store->file, lent, err);
    for (struct job *job = STAILQ_FIRST(jobs); job && status == 0; job = STAILQ_NEXT(job, link))
        status = write_one(store->write_db, job, err);
    if (status == 0)
        status = commit(store, changes, err);
    if (status < 0)
        db_file_roll_back(store->file, err);
    if (lent)
        reserve_recall(store->reserve);
    return status;
}

static int write_group(void *arg, struct error *err)
{
    struct group *group = arg;
    struct store *store = group->store;

    pthread_mutex_lock(&store->mutex);
    if (store->open_group == group)
        store->open_group = NULL;
    pthread_mutex_unlock(&store->mutex);
    int status = transact(store, &group->jobs, group->urgent, err);
    store->doubted_until_ms =
        status == 0 || err->kind == ERR_DISK_FULL ? 0 : clock_monotonic_ms() + DOUBT_MS;
    return status;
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
    if (group->urgent && !err)
        timer_start(group->store->shrink_timer, 0);
    free(group);
}

static int shrink(void *arg, struct error *err)
{
    struct store *store = arg;
    bool lent = reserve_lend(store->reserve);
    int more = db_file_shrink(store->file, lent, err);

    if (lent)
        reserve_recall(store->reserve);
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

static void queue_write(struct store *store, struct job *entry, bool urgent)
{
    pthread_mutex_lock(&store->mutex);
    struct group *group = store->open_group;
    bool is_new = !group || group->count == MAX_GROUP || group->urgent != urgent;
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
    int status = db_run(db, err, "BEGIN", "") < 0 ? -1 : job->run(db, job->arg, err);
    roll_back(db);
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

static char *database_path(const char *directory)
{
    return xprintf("%s/" DATABASE_FILE, directory);
}

int store_read_at_start(struct store *store, store_job *job, void *arg, struct error *err)
{
    scoped_free char *path = database_path(store->directory);
    struct db *db = db_open(path, false, err);
    int status = db ? job(db, arg, err) : -1;

    db_close(db);
    return status;
}

int store_write_at_start(struct store *store, store_job *job, void *arg, struct error *err)
{
    struct jobs jobs = STAILQ_HEAD_INITIALIZER(jobs);
    struct job entry = {.run = job, .arg = arg};

    STAILQ_INSERT_TAIL(&jobs, &entry, link);
    if (transact(store, &jobs, true, err) < 0)
        return -1;
    if (entry.failed) {
        *err = entry.err;
        return -1;
    }
    /* After a restore the number has gone down, and must not come back. */
    fdatasync(store->last_commit_fd);
    return 0;
}

int store_inspect(const char *directory, struct identity_waivers waivers, struct error *err)
{
    scoped_free char *path = database_path(directory);
    scoped_directory struct directory found = {0};

    if (access(directory, R_OK | W_OK | X_OK) < 0 && errno != ENOENT)
        return error_errno(err, "cannot write to %s", directory);
    if (access(path, R_OK | W_OK) < 0 && errno != ENOENT)
        return error_errno(err, "cannot write to %s", path);
    if (directory_open(&found, directory, DIRECTORY_SHARED, err) < 0)
        return -1;
    return identity_check(&found, waivers, err);
}

/* Whatever it refuses, it has not opened for writing. */
static int take_directory(struct store *store, struct identity_waivers waivers, struct error *err)
{
    scoped_directory struct directory found = {0};

    if (directory_open(&found, store->directory, DIRECTORY_ALONE, err) < 0
            ? err->kind != ERR_NOT_FOUND
            : identity_check(&found, waivers, err) < 0)
        return -1;
    store->lock_fd = found.lock;
    found.lock = -1;
    return 0;
}

static int prepare_database(struct store *store, struct db *db, struct error *err)
{
    if (db_script(
            db,
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA temp_store = MEMORY;"
            "PRAGMA journal_size_limit = 67108864;",
            err) < 0 ||
        schema_migrate(db, err) < 0 || steps_build_index(db, err) < 0)
        return -1;
    db_file_make_shrinkable(store->file);
    return meta_get(db, META_INSTANCE, store->instance, err) < 0 ? -1 : 0;
}

static int open_writer(struct store *store, const char *path, struct error *err)
{
    store->write_db = db_open(path, true, err);
    if (!store->write_db)
        return -1;
    store->file = db_file_open(store->write_db, path, store->reserve, err);
    if (!store->file || prepare_database(store, store->write_db, err) < 0)
        return error_set(err, err->kind, err->code, "%s: %s", path, err->message);
    if (identity_establish(store->write_db, store->directory, store->instance, err) < 0)
        return -1;
    store->last_commit_fd = last_commit_open(store->directory);
    return 0;
}

static int start(struct store *store, struct event_base *base, struct identity_waivers waivers,
                 struct error *err)
{
    scoped_free char *path = database_path(store->directory);

    if (file_make_directory(store->directory, err) < 0 || take_directory(store, waivers, err) < 0)
        return -1;
    bool lent = reserve_lend(store->reserve);
    int status = open_writer(store, path, err);
    if (lent)
        reserve_recall(store->reserve);
    if (status < 0)
        return -1;
    while (store->idle_count < CONNECTIONS) {
        struct db *db = store->idle[store->idle_count++] = db_open(path, false, err);
        /* The first read opens the log, for which there may be no descriptor later. */
        if (!db || db_run(db, err, "SELECT 1 FROM meta", "") < 0)
            return -1;
    }
    store->shrink_timer = evtimer_new(base, start_shrinking, store);
    timer_start(store->shrink_timer, 0);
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
    const char *directory = options->directory;
    struct store *store =
        xnew(struct store, .directory = xstrdup(directory), .lock_fd = -1, .last_commit_fd = -1,
             .reserve = reserve_new(directory), .mutex = PTHREAD_MUTEX_INITIALIZER);

    /* Counting takes a global lock at each allocation. This has no effect once SQLite is in use. */
    sqlite3_config(SQLITE_CONFIG_MEMSTATUS, 0);
    if (start(store, base, options->waivers, err) == 0)
        return store;
    store_close(store);
    return NULL;
}

void store_close(struct store *store)
{
    if (!store)
        return;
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
    /* The writer closes last, and so folds the log into the database. */
    db_close(store->write_db);
    close_indirect(&store->last_commit_fd);
    db_file_close(store->file);
    reserve_free(store->reserve);
    close_indirect(&store->lock_fd);
    free(store->directory);
    free(store);
}

bool store_writable(const struct store *store)
{
    return !reserve_disk_is_full(store->reserve) && clock_monotonic_ms() >= store->doubted_until_ms;
}

int64_t store_revision(const struct store *store)
{
    return store->revision;
}

struct reserve *store_reserve(const struct store *store)
{
    return store->reserve;
}

const char *store_directory(const struct store *store)
{
    return store->directory;
}

const char *store_instance(const struct store *store)
{
    return store->instance;
}

bool store_is_shared(const struct store *store)
{
    return false;
}

int64_t store_epoch(const struct store *store)
{
    return 0;
}

int store_available(const struct store *store, struct error *err)
{
    return 0;
}

bool store_deposed(const struct store *store)
{
    return false;
}

void store_set_deposed(struct store *store)
{
}

struct db *store_connect(struct store *store)
{
    return NULL;
}
