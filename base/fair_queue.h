/*
 * Items that wait for one of a few slots. A project's items start in the order they came, and
 * projects take turns, where one that was idle joins ahead of those that hold a slot. A project
 * gets another slot only while more are free than it holds: of four, one project fills two at most,
 * and a second only one more. Not safe between threads.
 */
#pragma once

#include <stdbool.h>

struct fair_queue;

/* With INT_MAX slots, projects only take turns. */
struct fair_queue *fair_queue_new(int slots);
/* Once every item has been removed, or taken and finished. Accepts NULL. */
void fair_queue_free(struct fair_queue *queue);

/* Copies the name, and borrows the item, which is not NULL. The project NULL, or "", is the
 * server's own work: it takes turns like a project, but may fill every slot. */
void fair_queue_push(struct fair_queue *queue, const char *project, void *item);
/* Withdraws an item that waits. Returns false if there is no such item. */
bool fair_queue_remove(struct fair_queue *queue, const char *project, const void *item);
/* Whether fair_queue_take() would give an item. */
bool fair_queue_ready(const struct fair_queue *queue);
/* The next item that may start, or NULL. It holds a slot until fair_queue_finish(). */
void *fair_queue_take(struct fair_queue *queue);
/* Frees one of the project's slots, which may let several items start. */
void fair_queue_finish(struct fair_queue *queue, const char *project);
