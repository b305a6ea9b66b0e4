/* Serves HTTP on a socket. A process has one listener at a time. All on the event loop. */
#pragma once

#include "base/mem.h"
#include "server/http/router.h"

#define MAX_BODY (16 * MIB)
/* Of all requests that are arriving or being read. Past it, large ones are refused. */
#define MAX_ARRIVING (256 * MIB)

struct event_base;
struct listener;

/* What is pointed to must outlive the listener. */
struct listener_options {
    const struct route_table *tables;
    const struct auth *auth;
    int max_connections; /* Further ones wait in the socket's backlog. */
    int64_t idle_ms;     /* How long a connection may stay silent between requests. */
    /* How long a request may take to arrive, plus a second for each 16 kB of it; and how long a
     * client may read nothing of a reply. A request that is being handled has no deadline. */
    int64_t stall_ms;
    struct tls *tls;             /* NULL for plain text. */
    struct offload *pool;        /* For reading large bodies, or NULL. */
    const char *spool_directory; /* See spool.h. */
};

/* Takes `fd`, from address_listen(), even if it fails. */
struct listener *listener_new(struct event_base *base, int fd,
                              const struct listener_options *options, struct error *err);
/* Closes the socket. Open connections are still served. */
void listener_stop_accepting(struct listener *listener);
/* Releases held requests. Calls `drained`, perhaps at once, when every reply has been sent or
 * `patience_ms` have passed. */
void listener_drain(struct listener *listener, int64_t patience_ms, void (*drained)(void *arg),
                    void *arg);
/* Closes every connection. Requests that are still owed an answer remain their handlers'. */
void listener_free(struct listener *listener);
