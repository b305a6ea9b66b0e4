#include "server/runner/queue.h"

#include "base/map.h"
#include "base/mem.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

struct ticket {
    TAILQ_ENTRY(ticket) link;
    struct lane *lane;
    char run[ID_SIZE];
};

struct queue {
    const struct projects *projects;
    struct lane *lanes;
    struct map lanes_by_project, tickets_by_run;
    int64_t turns;
};

struct queue *queue_new(const struct projects *projects)
{
    struct queue *queue = xalloc(sizeof(*queue));

    queue->projects = projects;
    return queue;
}

void queue_free(struct queue *queue)
{
    for (struct lane *lane = queue->lanes, *next_lane; lane; lane = next_lane) {
        next_lane = lane->next;
        for (struct ticket *ticket = TAILQ_FIRST(&lane->tickets), *next; ticket; ticket = next) {
            next = TAILQ_NEXT(ticket, link);
            free(ticket);
        }
        free(lane);
    }
    map_free(&queue->lanes_by_project);
    map_free(&queue->tickets_by_run);
    free(queue);
}

struct lane *queue_lane(struct queue *queue, const char *project)
{
    struct lane *lane = map_get(&queue->lanes_by_project, project);

    if (lane)
        return lane;
    lane = xalloc(sizeof(*lane));
    lane->next = queue->lanes;
    snprintf(lane->project, sizeof(lane->project), "%s", project);
    lane->catalog = projects_catalog(queue->projects, project);
    TAILQ_INIT(&lane->tickets);
    map_put(&queue->lanes_by_project, project, lane);
    return queue->lanes = lane;
}

bool lane_has_room(const struct lane *lane)
{
    return lane->active < lane->catalog->limits.max_active_runs;
}

int lane_admit(const struct lane *lane, struct error *err)
{
    int64_t most = lane->catalog->limits.max_queued_runs;

    if (lane->waiting + lane->arriving < most)
        return 0;
    return error_set(err, ERR_RATE, "queue_full",
                     "the project %s has reached its max_queued_runs of %" PRId64
                     "; send the request again when some have started",
                     lane->project, most);
}

void queue_add(struct queue *queue, struct lane *lane, const char *run, bool first)
{
    if (map_get(&queue->tickets_by_run, run))
        return;
    struct ticket *ticket = xalloc(sizeof(*ticket));
    ticket->lane = lane;
    snprintf(ticket->run, sizeof(ticket->run), "%s", run);
    if (first)
        TAILQ_INSERT_HEAD(&lane->tickets, ticket, link);
    else
        TAILQ_INSERT_TAIL(&lane->tickets, ticket, link);
    lane->waiting++;
    map_put(&queue->tickets_by_run, run, ticket);
}

void queue_remove(struct queue *queue, const char *run)
{
    struct ticket *ticket = map_get(&queue->tickets_by_run, run);

    if (!ticket)
        return;
    map_remove(&queue->tickets_by_run, run);
    TAILQ_REMOVE(&ticket->lane->tickets, ticket, link);
    ticket->lane->waiting--;
    free(ticket);
}

static struct lane *next_lane(const struct queue *queue)
{
    struct lane *best = NULL;

    for (struct lane *lane = queue->lanes; lane; lane = lane->next)
        if (lane->waiting && lane_has_room(lane) &&
            (!best || lane->active < best->active ||
             (lane->active == best->active && lane->last_turn < best->last_turn)))
            best = lane;
    return best;
}

bool queue_ready(const struct queue *queue)
{
    return next_lane(queue) != NULL;
}

struct lane *queue_take(struct queue *queue, char run[ID_SIZE])
{
    struct lane *lane = next_lane(queue);

    if (!lane)
        return NULL;
    lane->last_turn = ++queue->turns;
    memcpy(run, TAILQ_FIRST(&lane->tickets)->run, ID_SIZE);
    queue_remove(queue, run);
    return lane;
}
