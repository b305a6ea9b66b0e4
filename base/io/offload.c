#include "base/io/offload.h"

#include "base/fair_queue.h"
#include "base/io/thread.h"
#include "base/mem.h"

#include <event2/event.h>
#include <poll.h>
#include <pthread.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/queue.h>

struct job {
    STAILQ_ENTRY(job) link;
    offload_job *run;
    offload_done *done;
    void *arg;
    bool failed;
    struct error err;
    char project[];
};
STAILQ_HEAD(jobs, job);

struct offload {
    pthread_t *threads;
    int thread_count;
    size_t outstanding; /* Jobs whose completion has not run. */
    int finished_fd;
    struct event *on_finished;

    pthread_mutex_t mutex; /* Guards the rest. */
    pthread_cond_t wake;
    struct fair_queue *waiting;
    struct jobs finished;
    bool closing;
};

static void *thread_main(void *arg)
{
    struct offload *pool = arg;
    bool has_news = false;

    pthread_mutex_lock(&pool->mutex);
    while (!pool->closing) {
        struct job *job = fair_queue_take(pool->waiting);
        if (!job && !has_news) {
            pthread_cond_wait(&pool->wake, &pool->mutex);
            continue;
        }
        if (fair_queue_ready(pool->waiting))
            pthread_cond_signal(&pool->wake);
        pthread_mutex_unlock(&pool->mutex);
        /* Without the lock, for which the loop would otherwise wake only to wait. */
        if (has_news)
            eventfd_write(pool->finished_fd, 1);
        if (job)
            job->failed = job->run(job->arg, &job->err) < 0;
        pthread_mutex_lock(&pool->mutex);
        has_news = job && STAILQ_EMPTY(&pool->finished);
        if (job) {
            fair_queue_finish(pool->waiting, job->project);
            STAILQ_INSERT_TAIL(&pool->finished, job, link);
        }
    }
    pthread_mutex_unlock(&pool->mutex);
    return NULL;
}

static void complete_jobs(evutil_socket_t fd, short what, void *arg)
{
    struct offload *pool = arg;
    struct jobs finished = STAILQ_HEAD_INITIALIZER(finished);
    eventfd_t count;

    pthread_mutex_lock(&pool->mutex);
    eventfd_read(pool->finished_fd, &count);
    STAILQ_CONCAT(&finished, &pool->finished);
    pthread_mutex_unlock(&pool->mutex);
    for (struct job *job = STAILQ_FIRST(&finished), *next; job; job = next) {
        next = STAILQ_NEXT(job, link);
        pool->outstanding--;
        if (job->done)
            job->done(job->arg, job->failed ? &job->err : NULL);
        free(job);
    }
}

static int start(struct offload *pool, struct event_base *base, int threads, struct error *err)
{
    if (pool->finished_fd < 0)
        return error_errno(err, "cannot make an event descriptor");
    pool->on_finished =
        event_new(base, pool->finished_fd, EV_READ | EV_PERSIST, complete_jobs, pool);
    event_add(pool->on_finished, NULL);
    for (; pool->thread_count < threads; pool->thread_count++)
        if (thread_start(&pool->threads[pool->thread_count], thread_main, pool, err) < 0)
            return -1;
    return 0;
}

struct offload *offload_new(struct event_base *base, int threads, struct error *err)
{
    struct offload *pool = xalloc(sizeof(*pool));

    *pool = (struct offload){
        .threads = xalloc((size_t)threads * sizeof(pthread_t)),
        .finished_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK),
        .mutex = PTHREAD_MUTEX_INITIALIZER,
        .wake = PTHREAD_COND_INITIALIZER,
        .waiting = fair_queue_new(threads),
        .finished = STAILQ_HEAD_INITIALIZER(pool->finished),
    };
    if (start(pool, base, threads, err) == 0)
        return pool;
    offload_free(pool);
    return NULL;
}

void offload_free(struct offload *pool)
{
    if (!pool)
        return;
    offload_drain(pool);
    pthread_mutex_lock(&pool->mutex);
    pool->closing = true;
    pthread_cond_broadcast(&pool->wake);
    pthread_mutex_unlock(&pool->mutex);
    for (int i = 0; i < pool->thread_count; i++)
        pthread_join(pool->threads[i], NULL);
    if (pool->on_finished)
        event_free(pool->on_finished);
    close_indirect(&pool->finished_fd);
    fair_queue_free(pool->waiting);
    free(pool->threads);
    free(pool);
}

void offload_run(struct offload *pool, const char *project, offload_job *job, offload_done *done,
                 void *arg)
{
    size_t len = project ? strlen(project) : 0;
    struct job *entry = xalloc(sizeof(*entry) + len + 1);

    *entry = (struct job){.run = job, .done = done, .arg = arg};
    memcpy(entry->project, project ? project : "", len + 1);
    pool->outstanding++;
    pthread_mutex_lock(&pool->mutex);
    fair_queue_push(pool->waiting, project, entry);
    bool may_start = fair_queue_ready(pool->waiting);
    pthread_mutex_unlock(&pool->mutex);
    if (may_start)
        pthread_cond_signal(&pool->wake);
}

void offload_if_large(struct offload *pool, const char *project, size_t bytes, offload_job *job,
                      offload_done *done, void *arg)
{
    struct error err;

    if (pool && bytes > OFFLOAD_MIN_BYTES)
        offload_run(pool, project, job, done, arg);
    else
        done(arg, job(arg, &err) < 0 ? &err : NULL);
}

bool offload_drain(struct offload *pool)
{
    bool had_jobs = pool && pool->outstanding;

    while (had_jobs && pool->outstanding) {
        poll(&(struct pollfd){.fd = pool->finished_fd, .events = POLLIN}, 1, -1);
        complete_jobs(pool->finished_fd, EV_READ, pool);
    }
    return had_jobs;
}
