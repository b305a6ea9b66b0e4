#include "base/fair_queue.h"

#include "base/map.h"
#include "base/mem.h"

#include <string.h>
#include <sys/queue.h>

struct entry {
    STAILQ_ENTRY(entry) link;
    void *item;
};

/* One project's part of the queue. It exists while it has an item or a slot. */
struct backlog {
    TAILQ_ENTRY(backlog) link;
    STAILQ_HEAD(, entry) waiting;
    int held;
    char project[]; /* "" for the server. */
};

struct fair_queue {
    struct map backlogs;
    TAILQ_HEAD(turns, backlog) turns; /* The backlogs that have an item. */
    int free_slots;
};

struct fair_queue *fair_queue_new(int slots)
{
    struct fair_queue *queue = xalloc(sizeof(*queue));

    TAILQ_INIT(&queue->turns);
    queue->free_slots = slots;
    return queue;
}

void fair_queue_free(struct fair_queue *queue)
{
    free(queue);
}

static struct backlog *find_backlog(const struct fair_queue *queue, const char *project)
{
    return map_get(&queue->backlogs, project ? project : "");
}

static void drop_if_idle(struct fair_queue *queue, struct backlog *backlog)
{
    if (backlog->held || !STAILQ_EMPTY(&backlog->waiting))
        return;
    map_remove(&queue->backlogs, backlog->project);
    free(backlog);
}

/* A project that has nothing under way need not wait for the next item of those that have. */
static void join_turns(struct fair_queue *queue, struct backlog *backlog)
{
    struct backlog *before = NULL;

    for (struct backlog *at = TAILQ_LAST(&queue->turns, turns); at && at->held && !backlog->held;
         at = TAILQ_PREV(at, turns, link))
        before = at;
    if (before)
        TAILQ_INSERT_BEFORE(before, backlog, link);
    else
        TAILQ_INSERT_TAIL(&queue->turns, backlog, link);
}

void fair_queue_push(struct fair_queue *queue, const char *project, void *item)
{
    struct backlog *backlog = find_backlog(queue, project);
    struct entry *entry = xalloc(sizeof(*entry));

    if (!backlog) {
        size_t len = project ? strlen(project) : 0;
        backlog = xalloc(sizeof(*backlog) + len + 1);
        STAILQ_INIT(&backlog->waiting);
        memcpy(backlog->project, project ? project : "", len + 1);
        map_put(&queue->backlogs, backlog->project, backlog);
    }
    if (STAILQ_EMPTY(&backlog->waiting))
        join_turns(queue, backlog);
    entry->item = item;
    STAILQ_INSERT_TAIL(&backlog->waiting, entry, link);
}

bool fair_queue_remove(struct fair_queue *queue, const char *project, const void *item)
{
    struct backlog *backlog = find_backlog(queue, project);
    struct entry *found = backlog ? STAILQ_FIRST(&backlog->waiting) : NULL;

    while (found && found->item != item)
        found = STAILQ_NEXT(found, link);
    if (!found)
        return false;
    STAILQ_REMOVE(&backlog->waiting, found, entry, link);
    free(found);
    if (STAILQ_EMPTY(&backlog->waiting))
        TAILQ_REMOVE(&queue->turns, backlog, link);
    drop_if_idle(queue, backlog);
    return true;
}

/* Passes over only backlogs that hold a slot, so the search is short. */
static struct backlog *next_backlog(const struct fair_queue *queue)
{
    struct backlog *backlog = queue->free_slots ? TAILQ_FIRST(&queue->turns) : NULL;

    while (backlog && *backlog->project && backlog->held >= queue->free_slots)
        backlog = TAILQ_NEXT(backlog, link);
    return backlog;
}

bool fair_queue_ready(const struct fair_queue *queue)
{
    return next_backlog(queue) != NULL;
}

void *fair_queue_take(struct fair_queue *queue)
{
    struct backlog *backlog = next_backlog(queue);

    if (!backlog)
        return NULL;
    scoped_free struct entry *entry = STAILQ_FIRST(&backlog->waiting);
    STAILQ_REMOVE_HEAD(&backlog->waiting, link);
    TAILQ_REMOVE(&queue->turns, backlog, link);
    if (!STAILQ_EMPTY(&backlog->waiting))
        TAILQ_INSERT_TAIL(&queue->turns, backlog, link);
    backlog->held++;
    queue->free_slots--;
    return entry->item;
}

void fair_queue_finish(struct fair_queue *queue, const char *project)
{
    struct backlog *backlog = find_backlog(queue, project);

    backlog->held--;
    queue->free_slots++;
    drop_if_idle(queue, backlog);
}
