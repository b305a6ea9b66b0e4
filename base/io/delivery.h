/* Learning whether a reply reached the other machine, from TCP's acknowledgements. On the loop. */
#pragma once

#include <stdbool.h>
#include <sys/queue.h>

struct event_base;

LIST_HEAD(deliveries, delivery);

/* `delivered` is false whenever it is not known. */
typedef void delivery_done(void *arg, bool delivered);

/* Waits, for some seconds at most, until the peer has acknowledged all that has been written to the
 * socket, which the caller may close meanwhile. `done` runs once, perhaps before this returns. */
void delivery_await(struct deliveries *set, struct event_base *base, int socket,
                    delivery_done *done, void *arg);
/* Ends each wait with what is known now. */
void deliveries_end(struct deliveries *set);
