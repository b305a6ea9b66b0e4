/* Learning whether a reply reached the other machine, from TCP's acknowledgements. On the loop. */
#pragma once

#include <sys/queue.h>

struct event_base;

enum delivery_outcome {
    DELIVERY_UNKNOWN,  /* A machine on the way is silent or dead, so the client may still wait. */
    DELIVERY_COMPLETE, /* The client's machine has all of it. */
    DELIVERY_CLIENT_LEFT, /* It hung up first, perhaps having read what it wanted. */
};

typedef void delivery_done(void *arg, enum delivery_outcome outcome);

struct deliveries {
    LIST_HEAD(, delivery) pending;
    void (*concluded)(void *arg); /* Follows each `done`, but for those of deliveries_end(). */
    void *arg;
};

/* Waits, for some seconds at most, until the peer has acknowledged all that has been written to the
 * socket, which the caller may close meanwhile. `done` runs once, perhaps before this returns. */
void delivery_await(struct deliveries *set, struct event_base *base, int socket,
                    delivery_done *done, void *arg);
/* The outcome of a reply that was not all written to the socket. */
enum delivery_outcome delivery_cut_short(int socket);
/* Ends each wait with what is known now. */
void deliveries_end(struct deliveries *set);
