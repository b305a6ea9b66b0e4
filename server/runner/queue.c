#include "server/runner/queue.h"

#include "base/map.h"
#include "base/mem.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

struct ticket {
    TAILQ_ENTRY(ticket) link;
    struct project_queue *line;
    char run[ID_SIZE];
    bool visited;
};

struct queue {
    const struct projects *projects;
    struct project_queue *lines;
    struct map by_project, tickets_by_run;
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
    for (struct project_queue *line = queue->lines, *next_project; line; line = next_project) {
        next_project = line->next;
        for (struct ticket *ticket = TAILQ_FIRST(&line->tickets), *next; ticket; ticket = next) {
            next = TAILQ_NEXT(ticket, link);
            free(ticket);
        }
        free(line);
    }
    map_free(&queue->by_project);
    map_free(&queue->tickets_by_run);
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
    snprintf(line->project, sizeof(line->project), "%s", project);
    line->catalog = projects_catalog(queue->projects, project);
    TAILQ_INIT(&line->tickets);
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

void queue_add(struct queue *queue, struct project_queue *line, const char *run, bool first)
{
    if (map_get(&queue->tickets_by_run, run))
        return;
    struct ticket *ticket = xalloc(sizeof(*ticket));
    ticket->line = line;
    snprintf(ticket->run, sizeof(ticket->run), "%s", run);
    if (first)
        TAILQ_INSERT_HEAD(&line->tickets, ticket, link);
    else
        TAILQ_INSERT_TAIL(&line->tickets, ticket, link);
    line->waiting++;
    map_put(&queue->tickets_by_run, run, ticket);
}

void queue_remove(struct queue *queue, const char *run)
{
    struct ticket *ticket = map_get(&queue->tickets_by_run, run);

    if (!ticket)
        return;
    map_remove(&queue->tickets_by_run, run);
    TAILQ_REMOVE(&ticket->line->tickets, ticket, link);
    ticket->line->waiting--;
    free(ticket);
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
    memcpy(run, TAILQ_FIRST(&line->tickets)->run, ID_SIZE);
    queue_remove(queue, run);
    return line;
}

void queue_visit_new(struct queue *queue, int most,
                     void (*visit)(void *arg, const char *run, const char *project), void *arg)
{
    for (struct project_queue *line = queue->lines; line; line = line->next) {
        struct ticket *ticket = TAILQ_FIRST(&line->tickets);
        for (int left = most; ticket && left; ticket = TAILQ_NEXT(ticket, link)) {
            if (!ticket->visited)
                visit(arg, ticket->run, line->project);
            left -= !ticket->visited;
            ticket->visited = true;
        }
    }
}
