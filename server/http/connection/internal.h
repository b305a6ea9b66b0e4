/*
 * What this folder's files share:
 *   connection.c  accepting and closing, and holding a request while its client is watched
 *   arrival.c     a request that is being read: its limits, its deadline and its refusal
 *   reply.c       sending a reply, whole or in pieces
 */
#pragma once

#include "server/http/connection/connection.h"

enum phase {
    PHASE_IDLE,
    PHASE_HEAD,
    PHASE_BODY,
    PHASE_HANDLING,
    PHASE_REPLYING,
    PHASE_REFUSED, /* Taken from evhttp. Input is discarded, so that the client gets to read. */
};

struct connection {
    LIST_ENTRY(connection) entry;
    struct connections *set;
    struct bufferevent *stream;
    struct evhttp_connection *http; /* NULL until adopted. */
    struct event *review;           /* Does what cannot be done from inside evhttp's calls. */
    struct event *deadline;
    enum phase phase;

    /* The request that is being read. */
    int64_t started_ms;
    size_t received;
    size_t held; /* Its share of the set's `arriving`. */
    struct buf line;
    bool has_key, is_callback;
    struct caller caller; /* If it has. */
    /* Headers with keys that another server may just have made, each ended by a NUL; and the read
     * of cluster/access.h that will tell, once they are all there. */
    struct buf doubted;
    int64_t deciding_read;

    /* The request that is being handled. */
    struct evhttp_request *raw;
    struct connection **link;
    struct event *hangup;
    void (*release)(void *arg);
    void *release_arg;
    bool is_watched;         /* And not held. */
    void (*sent)(void *arg); /* For a piece of a streamed reply. */
    void *sent_arg;
    delivery_done *delivered;
    void *delivered_arg;
    bool skips_farewell; /* TLS's. Left unread, it would have a reset overtake the reply's ACK. */
};

/* connection.c */
size_t connection_unread(struct connection *connection);
void connection_set_held(struct connection *connection, size_t held);
/* Ends a hold without calling its `release`. */
void connection_stop_watching(struct connection *connection);

/* arrival.c. Guards the input of an adopted connection, from its start to its end. */
void arrival_start(struct connection *connection);
void arrival_end(struct connection *connection);
/* Gets ready for the next request, which may have begun to arrive. */
void arrival_await(struct connection *connection);
/* For the `review` event: refuses the request, if it has passed a limit. */
void arrival_review(struct connection *connection);
/* For the `deadline` event: refuses a request that is too slow, or returns false if none is being
 * read. */
bool arrival_check_pace(struct connection *connection);
