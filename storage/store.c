#include "storage/store.h"

#include "base/clock.h"
#include "base/file.h"
#include "base/mem.h"
#include "storage/db.h"
#include "storage/schema.h"

#include <errno.h>
#include <event2/event.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <sys/eventfd.h>
#include <sys/file.h>
#include <sys/queue.h>
#include <unistd.h>

#define READERS 2
#define MAX_GROUP 256
#define DOUBT_MS 30000

struct job {
    STAILQ_ENTRY(job) link;
    store_job *run;
    store_done *done;
    void *arg;
    bool failed;
    struct error err;
};
STAILQ_HEAD(jobs, job);

struct lane {
    struct jobs waiting;
    pthread_cond_t wake;
};

struct thread {
    struct store *store;
    struct lane *lane;
    struct db *db;
    pthread_t id;
    bool started;
};

struct store {
    char *directory;
    char *instance;
    int lock_fd;
    struct db *loop_db;
    struct thread threads[1 + READERS]; /* The writer is first. */
    size_t outstanding;                 /* Jobs whose completion has not run. */
    int finished_fd;
    struct event *on_finished;
    _Atomic int64_t doubted_until_ms; /* After a failed commit. */

    pthread_mutex_t mutex; /* Guards the rest. */
    struct lane writes, reads;
    struct jobs finished;
    bool closing;
};

static void roll_back(struct db *db)
{
    struct error ignored;

    if (db_in_transaction(db))
        db_run(db, &ignored, "ROLLBACK", "");
}

/* Fails only if the whole transaction is lost; a job's own failure is undone alone. */
static int write_one(struct db *db, struct job *job, struct error *err)
{
    if (db_run(db, err, "SAVEPOINT job", "") < 0)
        return -1;
    job->failed = job->run(db, job->arg, &job->err) < 0;
    if (job->failed && !db_in_transaction(db)) {
        *err = job->err;
        return -1;
    }
    if (job->failed && db_run(db, err, "ROLLBACK TO job", "") < 0)
        return -1;
    return db_run(db, err, "RELEASE job", "");
}

/* Returns whether it committed. */
static bool write_group(struct db *db, struct jobs *group)
{
    struct error err;
    int status = db_run(db, &err, "BEGIN IMMEDIATE", "");

    for (struct job *job = STAILQ_FIRST(group); job && status == 0; job = STAILQ_NEXT(job, link))
        status = write_one(db, job, &err);
    if (status == 0 && db_run(db, &err, "COMMIT", "") == 0)
        return true;
    roll_back(db);
    /* Even a job's own refusal may rest on an earlier job's write, which is now undone. */
    for (struct job *job = STAILQ_FIRST(group); job; job = STAILQ_NEXT(job, link)) {
        job->failed = true;
        job->err = err;
    }
    return false;
}

static void read_one(struct db *db, struct job *job)
{
    job->failed = db_run(db, &job->err, "BEGIN", "") < 0 || job->run(db, job->arg, &job->err) < 0;
    roll_back(db);
}

static void *thread_main(void *arg)
{
    struct thread *thread = arg;
    struct store *store = thread->store;
    struct jobs *waiting = &thread->lane->waiting;
    bool is_writer = thread->lane == &store->writes;

    pthread_mutex_lock(&store->mutex);
    while (!store->closing) {
        struct jobs group = STAILQ_HEAD_INITIALIZER(group);
        for (int room = is_writer ? MAX_GROUP : 1; room && !STAILQ_EMPTY(waiting); room--) {
            struct job *job = STAILQ_FIRST(waiting);
            STAILQ_REMOVE_HEAD(waiting, link);
            STAILQ_INSERT_TAIL(&group, job, link);
        }
        if (STAILQ_EMPTY(&group)) {
            pthread_cond_wait(&thread->lane->wake, &store->mutex);
            continue;
        }
        pthread_mutex_unlock(&store->mutex);
        if (is_writer)
            store->doubted_until_ms =
                write_group(thread->db, &group) ? 0 : clock_monotonic_ms() + DOUBT_MS;
        else
            read_one(thread->db, STAILQ_FIRST(&group));
        pthread_mutex_lock(&store->mutex);
        STAILQ_CONCAT(&store->finished, &group);
        eventfd_write(store->finished_fd, 1);
    }
    pthread_mutex_unlock(&store->mutex);
    return NULL;
}

static void complete_jobs(evutil_socket_t fd, short what, void *arg)
{
    struct store *store = arg;
    struct jobs finished = STAILQ_HEAD_INITIALIZER(finished);
    eventfd_t count;

    pthread_mutex_lock(&store->mutex);
    eventfd_read(store->finished_fd, &count);
    STAILQ_CONCAT(&finished, &store->finished);
    pthread_mutex_unlock(&store->mutex);
    for (struct job *job = STAILQ_FIRST(&finished), *next; job; job = next) {
        next = STAILQ_NEXT(job, link);
        store->outstanding--;
        job->done(job->arg, job->failed ? &job->err : NULL);
        free(job);
    }
}

static void submit(struct store *store, struct lane *lane, struct job model)
{
    struct job *job = xalloc(sizeof(*job));

    *job = model;
    store->outstanding++;
    pthread_mutex_lock(&store->mutex);
    STAILQ_INSERT_TAIL(&lane->waiting, job, link);
    pthread_mutex_unlock(&store->mutex);
    pthread_cond_signal(&lane->wake);
}

void store_write(struct store *store, store_job *job, store_done *done, void *arg)
{
    submit(store, &store->writes, (struct job){.run = job, .done = done, .arg = arg});
}

void store_read(struct store *store, store_job *job, store_done *done, void *arg)
{
    submit(store, &store->reads, (struct job){.run = job, .done = done, .arg = arg});
}

void store_drain(struct store *store)
{
    while (store->outstanding) {
        poll(&(struct pollfd){.fd = store->finished_fd, .events = POLLIN}, 1, -1);
        complete_jobs(store->finished_fd, EV_READ, store);
    }
}

static char *database_path(const char *directory)
{
    return xprintf("%s/reprise.db", directory);
}

int store_inspect(const char *directory, struct error *err)
{
    scoped_free char *path = database_path(directory);

    if (access(directory, R_OK | W_OK | X_OK) < 0 && errno != ENOENT)
        return error_errno(err, "cannot write to %s", directory);
    if (access(path, R_OK | W_OK) < 0)
        return errno == ENOENT
                   ? error_set(err, ERR_NOT_FOUND, "not_found", "%s does not exist", path)
                   : error_errno(err, "cannot write to %s", path);
    struct db *db = db_open(path, false, err);
    if (!db)
        return -1;
    int status = schema_inspect(db, err);
    db_close(db);
    return status < 0 ? error_set(err, err->kind, err->code, "%s: %s", path, err->message) : 0;
}

static int take_lock(struct store *store, struct error *err)
{
    store->lock_fd = open(store->directory, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (store->lock_fd < 0)
        return error_errno(err, "cannot open %s", store->directory);
    /* A server that was just killed may hold the lock a moment longer. */
    for (int tries = 0; flock(store->lock_fd, LOCK_EX | LOCK_NB) < 0; tries++) {
        if (errno != EWOULDBLOCK)
            return error_errno(err, "cannot lock %s", store->directory);
        if (tries == 100)
            return error_set(err, ERR_CONFLICT, "data_locked",
                             "another server is using %s; stop it, or choose another --data",
                             store->directory);
        usleep(10000);
    }
    return 0;
}

static int prepare_database(struct store *store, struct db *db, struct error *err)
{
    if (db_script(
            db,
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA temp_store = MEMORY;"
            "PRAGMA journal_size_limit = 67108864;",
            err) < 0 ||
        schema_migrate(db, err) < 0)
        return -1;
    scoped_stmt sqlite3_stmt *stmt =
        db_query(db, err, "SELECT value FROM meta WHERE name = 'instance'", "");
    if (db_step(db, stmt, err) < 0)
        return -1;
    store->instance = xstrdup(db_text(stmt, 0));
    return 0;
}

static int start_thread(struct thread *thread, struct error *err)
{
    sigset_t all, before;

    /* Signals belong to the loop's thread. */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int cause = pthread_create(&thread->id, NULL, thread_main, thread);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    thread->started = cause == 0;
    errno = cause;
    return cause ? error_errno(err, "cannot start a thread") : 0;
}

static int start(struct store *store, struct event_base *base, struct error *err)
{
    scoped_free char *path = database_path(store->directory);

    if (file_make_directory(store->directory, err) < 0 || take_lock(store, err) < 0)
        return -1;
    /* Refuse without opening for writing. Other trouble may be a crash that only a writer mends. */
    if (store_inspect(store->directory, err) < 0 && err->kind == ERR_CONFLICT)
        return -1;
    store->finished_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (store->finished_fd < 0)
        return error_errno(err, "cannot make an event descriptor");
    store->on_finished =
        event_new(base, store->finished_fd, EV_READ | EV_PERSIST, complete_jobs, store);
    event_add(store->on_finished, NULL);
    for (size_t i = 0; i < countof(store->threads); i++) {
        struct thread *thread = &store->threads[i];
        *thread =
            (struct thread){store, i ? &store->reads : &store->writes, db_open(path, !i, err)};
        if (!thread->db)
            return -1;
        if (i == 0 && prepare_database(store, thread->db, err) < 0)
            return error_set(err, err->kind, err->code, "%s: %s", path, err->message);
        if (start_thread(thread, err) < 0)
            return -1;
    }
    store->loop_db = db_open(path, false, err);
    return store->loop_db ? 0 : -1;
}

struct store *store_open(struct event_base *base, const char *directory, struct error *err)
{
    struct store *store = xalloc(sizeof(*store));

    *store = (struct store){
        .directory = xstrdup(directory),
        .lock_fd = -1,
        .finished_fd = -1,
        .mutex = PTHREAD_MUTEX_INITIALIZER,
        .writes = {STAILQ_HEAD_INITIALIZER(store->writes.waiting), PTHREAD_COND_INITIALIZER},
        .reads = {STAILQ_HEAD_INITIALIZER(store->reads.waiting), PTHREAD_COND_INITIALIZER},
        .finished = STAILQ_HEAD_INITIALIZER(store->finished),
    };
    if (start(store, base, err) == 0)
        return store;
    store_close(store);
    return NULL;
}

void store_close(struct store *store)
{
    if (!store)
        return;
    store_drain(store);
    pthread_mutex_lock(&store->mutex);
    store->closing = true;
    pthread_cond_broadcast(&store->writes.wake);
    pthread_cond_broadcast(&store->reads.wake);
    pthread_mutex_unlock(&store->mutex);
    db_close(store->loop_db);
    /* The writer closes last, and so folds the log into the database. */
    for (size_t i = countof(store->threads); i--;) {
        if (store->threads[i].started)
            pthread_join(store->threads[i].id, NULL);
        db_close(store->threads[i].db);
    }
    if (store->on_finished)
        event_free(store->on_finished);
    close_indirect(&store->finished_fd);
    close_indirect(&store->lock_fd);
    free(store->instance);
    free(store->directory);
    free(store);
}

struct db *store_loop_db(struct store *store)
{
    return store->loop_db;
}

bool store_writable(const struct store *store)
{
    return clock_monotonic_ms() >= store->doubted_until_ms;
}

const char *store_directory(const struct store *store)
{
    return store->directory;
}

const char *store_instance(const struct store *store)
{
    return store->instance;
}
