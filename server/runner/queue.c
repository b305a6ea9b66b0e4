#include "server/runner/queue.h"

#include "base/map.h"
#include "base/mem.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

struct ticket {
    struct project_queue *line;
    int64_t index; /* In its heap. */
    struct queue_place place;
    char run[ID_SIZE];
    bool visited;
};

struct queue {
    const struct projects *projects;
    struct project_queue *lines;
    struct map by_project, tickets_by_run;
    int64_t turns;
    bool is_shared;
};

struct queue *queue_new(const struct projects *projects, bool is_shared)
{
    struct queue *queue = xalloc(sizeof(*queue));

    queue->projects = projects;
    queue->is_shared = is_shared;
    return queue;
}

void queue_free(struct queue *queue)
{
    for (struct project_queue *line = queue->lines, *next_project; line; line = next_project) {
        next_project = line->next;
        free(line->tickets);
        free(line);
    }
    map_free(&queue->by_project);
    map_free_with_values(&queue->tickets_by_run);
    free(queue);
}

void queue_renew_catalogs(struct queue *queue)
{
    for (struct project_queue *line = queue->lines; line; line = line->next)
        line->catalog = projects_catalog(queue->projects, line->project);
}

struct project_queue *queue_of_project(struct queue *queue, const char *project)
{
    struct project_queue *line = map_get(&queue->by_project, project);

    if (line)
        return line;
    line = xalloc(sizeof(*line));
    line->next = queue->lines;
    line->is_elsewhere = queue->is_shared;
    snprintf(line->project, sizeof(line->project), "%s", project);
    line->catalog = projects_catalog(queue->projects, project);
    map_put(&queue->by_project, project, line);
    return queue->lines = line;
}

bool project_has_room(const struct project_queue *line)
{
    return line->active < line->catalog->limits.max_active_runs;
}

int project_admit(const struct project_queue *line, struct error *err)
{
    int64_t most = line->catalog->limits.max_queued_runs;

    if (line->waiting + line->arriving < most)
        return 0;
    return error_set(err, ERR_RATE, "queue_full",
                     "the project %s has reached its max_queued_runs of %" PRId64
                     "; send the request again when some have started",
                     line->project, most);
}

struct queue_place queue_place_of(const struct record *record)
{
    enum queue_stage stage = record->deferred ? STAGE_DEFERRED : STAGE_DUE;

    return (struct queue_place){record->priority, record->begun ? STAGE_BEGUN : stage,
                                record->due_at};
}

static bool precedes(const struct ticket *a, const struct ticket *b)
{
    return queue_place_precedes(a->place, a->run, b->place, b->run);
}

static void swap(struct ticket *a, struct ticket *b)
{
    int64_t index = a->index;

    a->index = b->index;
    b->index = index;
    a->line->tickets[a->index] = a;
    a->line->tickets[b->index] = b;
}

/* Moves the ticket up or down its heap to where it belongs. */
static void sift(struct ticket *ticket)
{
    struct ticket **heap = ticket->line->tickets;
    int64_t count = ticket->line->waiting;

    while (ticket->index && precedes(ticket, heap[(ticket->index - 1) / 2]))
        swap(ticket, heap[(ticket->index - 1) / 2]);
    for (int64_t child; (child = 2 * ticket->index + 1) < count;) {
        child += child + 1 < count && precedes(heap[child + 1], heap[child]);
        if (!precedes(heap[child], ticket))
            break;
        swap(ticket, heap[child]);
    }
}

void queue_add(struct queue *queue, struct project_queue *line, const char *run,
               struct queue_place place)
{
    struct ticket *ticket = map_get(&queue->tickets_by_run, run);

    if (line->is_elsewhere)
        return;
    if (!ticket) {
        ticket = xnew(struct ticket, line, line->waiting, place);
        snprintf(ticket->run, sizeof(ticket->run), "%s", run);
        *array_push(line->tickets, line->waiting) = ticket;
        map_put(&queue->tickets_by_run, run, ticket);
    } else if (queue_place_precedes(place, run, ticket->place, run)) {
        ticket->place = place;
    }
    sift(ticket);
}

bool queue_has(const struct queue *queue, const char *run)
{
    return map_get(&queue->tickets_by_run, run) != NULL;
}

void queue_remove(struct queue *queue, const char *run)
{
    struct ticket *ticket = map_get(&queue->tickets_by_run, run);

    if (!ticket)
        return;
    map_remove(&queue->tickets_by_run, run);
    struct ticket *last = ticket->line->tickets[--ticket->line->waiting];
    if (last != ticket) {
        swap(ticket, last);
        sift(last);
    }
    free(ticket);
}

void queue_clear(struct queue *queue, struct project_queue *line)
{
    while (line->waiting) {
        struct ticket *ticket = line->tickets[--line->waiting];
        map_remove(&queue->tickets_by_run, ticket->run);
        free(ticket);
    }
    free(line->tickets);
    line->tickets = NULL;
}

struct project_queue *queue_projects(const struct queue *queue)
{
    return queue->lines;
}

static struct project_queue *next_project(const struct queue *queue)
{
    struct project_queue *best = NULL;

    for (struct project_queue *line = queue->lines; line; line = line->next)
        if (line->waiting && project_has_room(line) &&
            (!best || line->active < best->active ||
             (line->active == best->active && line->last_turn < best->last_turn)))
            best = line;
    return best;
}

bool queue_ready(const struct queue *queue)
{
    return next_project(queue) != NULL;
}

struct project_queue *queue_take(struct queue *queue, char run[ID_SIZE])
{
    struct project_queue *line = next_project(queue);

    if (!line)
        return NULL;
    line->last_turn = ++queue->turns;
    memcpy(run, line->tickets[0]->run, ID_SIZE);
    queue_remove(queue, run);
    return line;
}

void queue_visit_new(struct queue *queue, int most,
                     void (*visit)(void *arg, const char *run, const char *project), void *arg)
{
    for (struct project_queue *line = queue->lines; line; line = line->next) {
        for (int64_t i = 0, left = most; i < line->waiting && left; i++) {
            struct ticket *ticket = line->tickets[i];
            if (!ticket->visited)
                visit(arg, ticket->run, line->project);
            left -= !ticket->visited;
            ticket->visited = true;
        }
    }
}
