#include "server/sandbox/bubblewrap/jobs.h"

#include "base/mem.h"

#include <errno.h>
#include <event2/event.h>
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <sys/eventfd.h>
#include <sys/queue.h>
#include <unistd.h>

struct entry {
    void *job;
    STAILQ_ENTRY(entry) link;
};

STAILQ_HEAD(entries, entry);

struct jobs {
    void (*work)(void *job);
    void (*done)(void *job);
    pthread_t thread;
    int wakeup;
    struct event *woken;

    pthread_mutex_t lock; /* Guards the rest. */
    pthread_cond_t changed;
    struct entries waiting; /* The first is being worked on. */
    struct entries finished;
    bool stopping;
};

static void *run(void *arg)
{
    struct jobs *jobs = arg;

    pthread_mutex_lock(&jobs->lock);
    while (!jobs->stopping) {
        struct entry *entry = STAILQ_FIRST(&jobs->waiting);
        if (!entry) {
            pthread_cond_wait(&jobs->changed, &jobs->lock);
            continue;
        }
        pthread_mutex_unlock(&jobs->lock);
        jobs->work(entry->job);
        pthread_mutex_lock(&jobs->lock);
        STAILQ_REMOVE_HEAD(&jobs->waiting, link);
        STAILQ_INSERT_TAIL(&jobs->finished, entry, link);
        pthread_cond_broadcast(&jobs->changed);
        eventfd_write(jobs->wakeup, 1);
    }
    pthread_mutex_unlock(&jobs->lock);
    return NULL;
}

static void deliver(struct jobs *jobs)
{
    pthread_mutex_lock(&jobs->lock);
    struct entry *entry = STAILQ_FIRST(&jobs->finished);
    STAILQ_INIT(&jobs->finished);
    pthread_mutex_unlock(&jobs->lock);
    while (entry) {
        struct entry *next = STAILQ_NEXT(entry, link);
        jobs->done(entry->job);
        free(entry);
        entry = next;
    }
}

static void on_wakeup(evutil_socket_t fd, short what, void *arg)
{
    eventfd_t count;

    eventfd_read(fd, &count);
    deliver(arg);
}

/* Signals are the main thread's to take. Returns an error number. */
static int start_thread(struct jobs *jobs)
{
    sigset_t all;
    sigset_t before;

    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int failure = pthread_create(&jobs->thread, NULL, run, jobs);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return failure;
}

struct jobs *jobs_new(struct event_base *base, void (*work)(void *job), void (*done)(void *job),
                      struct error *err)
{
    struct jobs *jobs = xalloc(sizeof(*jobs));

    *jobs = (struct jobs){
        .work = work,
        .done = done,
        .wakeup = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK),
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .changed = PTHREAD_COND_INITIALIZER,
        .waiting = STAILQ_HEAD_INITIALIZER(jobs->waiting),
        .finished = STAILQ_HEAD_INITIALIZER(jobs->finished),
    };
    int failure = jobs->wakeup < 0 ? errno : start_thread(jobs);
    if (failure) {
        errno = failure;
        error_errno(err, "cannot start a thread for sandboxes");
        close_indirect(&jobs->wakeup);
        free(jobs);
        return NULL;
    }
    jobs->woken = event_new(base, jobs->wakeup, EV_READ | EV_PERSIST, on_wakeup, jobs);
    event_add(jobs->woken, NULL);
    return jobs;
}

void jobs_add(struct jobs *jobs, void *job)
{
    struct entry *entry = xalloc(sizeof(*entry));

    entry->job = job;
    pthread_mutex_lock(&jobs->lock);
    STAILQ_INSERT_TAIL(&jobs->waiting, entry, link);
    pthread_cond_broadcast(&jobs->changed);
    pthread_mutex_unlock(&jobs->lock);
}

void jobs_finish(struct jobs *jobs)
{
    pthread_mutex_lock(&jobs->lock);
    while (!STAILQ_EMPTY(&jobs->waiting))
        pthread_cond_wait(&jobs->changed, &jobs->lock);
    pthread_mutex_unlock(&jobs->lock);
    deliver(jobs);
}

void jobs_free(struct jobs *jobs)
{
    if (!jobs)
        return;
    jobs_finish(jobs);
    pthread_mutex_lock(&jobs->lock);
    jobs->stopping = true;
    pthread_cond_broadcast(&jobs->changed);
    pthread_mutex_unlock(&jobs->lock);
    pthread_join(jobs->thread, NULL);
    event_free(jobs->woken);
    close(jobs->wakeup);
    free(jobs);
}
