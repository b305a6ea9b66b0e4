/*
 * The runs that wait for a slot, in a queue for each project. A free slot goes to the project that
 * holds the fewest, and among equals to the one that has waited longest for its turn. Within a
 * project the order is queue_place_precedes(). For the scheduler alone.
 */
#pragma once

#include "server/journal/record.h"
#include "server/request/projects.h"
#include "storage/index/queue.h"

struct project_queue {
    struct project_queue *next;
    char project[NAME_SIZE];
    const struct catalog *catalog;
    struct ticket **tickets; /* A binary heap. */
    int64_t waiting;         /* How many tickets. */
    int64_t arriving; /* The scheduler's count of new runs with neither ticket nor slot yet. */
    int64_t active;   /* The scheduler's count of slots held. */
    int64_t last_turn;
    int64_t flights_ended; /* How many outcomes of writes have been committed. */
    int64_t writes_in_flight;
    bool is_elsewhere; /* This server does not hold it, or is handing it over. It has no tickets. */
    bool is_unread;    /* It has been taken, and its stored queue has yet to be asked for. */
    bool is_being_read;
};

struct queue;

/* If `is_shared`, each project is elsewhere at first. */
struct queue *queue_new(const struct projects *projects, bool is_shared);
void queue_free(struct queue *queue);

/* After projects_replace(). */
void queue_renew_catalogs(struct queue *queue);
/* Lives as long as the queue. */
struct project_queue *queue_of_project(struct queue *queue, const char *project);
/* Whether the project may have one more slot. */
bool project_has_room(const struct project_queue *line);
/* Fails with `queue_full` if the project may not add a run. */
int project_admit(const struct project_queue *line, struct error *err);

struct queue_place queue_place_of(const struct record *record);
/* If the run is there already, it keeps the better of its two places. */
void queue_add(struct queue *queue, struct project_queue *line, const char *run,
               struct queue_place place);
bool queue_has(const struct queue *queue, const char *run);
/* The run need not be there. */
void queue_remove(struct queue *queue, const char *run);
void queue_clear(struct queue *queue, struct project_queue *line);
/* The first of the projects' list. */
struct project_queue *queue_projects(const struct queue *queue);
/* Whether queue_take() would give a run. */
bool queue_ready(const struct queue *queue);
/* Removes the run whose turn it is. Returns its project's queue, or NULL if none has a run and
 * room. */
struct project_queue *queue_take(struct queue *queue, char run[ID_SIZE]);
/* Visits, roughly from the front, up to `most` runs of each project that it has not visited before.
 */
void queue_visit_new(struct queue *queue, int most,
                     void (*visit)(void *arg, const char *run, const char *project), void *arg);
