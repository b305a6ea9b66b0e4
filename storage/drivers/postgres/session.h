/* Opening a session with PostgreSQL, and asking after one that has gone silent. These block. */
#pragma once

#include "storage/drivers/driver.h"

#include <libpq-fe.h>
#include <semaphore.h>

/* A backend's process id and time of start, which no other has. */
#define PG_BACKEND_SIZE 48

/* Where connections lead. A server's share one, on any thread. */
struct pg_target {
    char *url;
    /* The rest are for a server that has registered. Before that, `status` is NULL. */
    struct database_status *status;
    int64_t epoch;
    char node[DIGEST_SIZE];
    _Atomic int64_t commits; /* How many of this epoch's the database has acknowledged. */
    _Atomic int64_t outages; /* Counts the signs that idle connections may be dead. */
    sem_t went_away;         /* Posted when `status->away` becomes true. */
};

/*
 * Connects, ends the `backend` of the connection that this one replaces, if any, and names the new
 * one there. Notes in the status if the database is away, or if the server turns out to be deposed.
 */
PGconn *pg_session_open(struct pg_target *target, char backend[PG_BACKEND_SIZE], struct error *err);

enum pg_verdict {
    PG_AT_WORK, /* Or nothing could be learned. */
    PG_WAITS_FOR_US,
    PG_GONE, /* Or out of reach. */
};

/* Asks over a connection of its own. */
enum pg_verdict pg_session_probe(struct pg_target *target, const char *backend);
/* Deposes the server, since the database has fewer of its commits than it acknowledged. */
void pg_target_lost_commits(struct pg_target *target, int64_t found);

/* Sends what it can, and waits up to `ms` to send or receive more. Returns whether it did; or -1.
 */
int pg_exchange(PGconn *conn, int ms);
