/*
 * What evhttp lacks for a connection that it serves: deadlines, a body limit that depends on the
 * caller's key, problem documents for its own refusals, and noticing a client that leaves.
 * For use within server/http/.
 */
#pragma once

#include "base/buf.h"
#include "base/io/delivery.h"
#include "base/map.h"
#include "server/http/listener.h"

#include <sys/queue.h>

#define MAX_HEAD (64 * KIB)
/* Without a valid key. */
#define MAX_ANONYMOUS_BODY (64 * KIB)

struct bufferevent;
struct connection;
struct evhttp_request;

struct connections {
    const struct listener_options *options;
    void (*changed)(void *arg); /* A connection has closed, or finished a reply. */
    void *arg;
    LIST_HEAD(, connection) all;
    struct map by_address; /* Of evhttp's connection. */
    struct deliveries deliveries;
    int count;
    size_t arriving; /* The bytes held for requests that are neither answered nor held. */
    int busy;        /* How many owe a reply, or are sending one. */
    bool releasing;  /* Hold no request, and keep no connection alive. */
};

/* For evhttp_set_bevcb(). */
struct bufferevent *connections_accept(struct connections *set, struct event_base *base);
/* Sets `releasing`, and ends every hold. */
void connections_release(struct connections *set);
/* Call after evhttp_free(). */
void connections_free(struct connections *set);

/* Notes that evhttp has read a whole request. Sets `*link` to its connection, and to NULL if that
 * closes before connection_reply(). */
void connection_begin(struct connections *set, struct evhttp_request *raw,
                      struct connection **link);
bool connection_is_tls(const struct connection *connection);
struct offload *connection_pool(const struct connection *connection);
/* As request_hold(). */
bool connection_hold(struct connection *connection, void (*release)(void *arg), void *arg);
/* For a request that waits for another server: calls `left` if the client leaves, but not when the
 * server stops. The body still counts as arriving. It ends as a hold does, or by the next function.
 */
void connection_watch(struct connection *connection, void (*left)(void *arg), void *arg);
void connection_unwatch(struct connection *connection);
void connection_drop_body(struct connection *connection);
/* As request_confirm(). */
void connection_confirm(struct connection *connection, delivery_done *done, void *arg);
/* Ends the hold, if there is one. */
void connection_release(struct connection *connection);
/* Takes the bytes of `body`. */
void connection_reply(struct connection *connection, int status, struct buf *body);

/* In place of connection_reply(): a reply whose body comes in pieces, while the request stays held.
 * `size` is -1 if unknown. Returns whether the client wants the body. */
bool connection_stream_start(struct connection *connection, int status, int64_t size);
/* Takes the bytes of `piece`, which is not empty. Calls `sent`, if given, when they have left;
 * unless the hold ends first. */
void connection_stream_write(struct connection *connection, struct buf *piece,
                             void (*sent)(void *arg), void *arg);
/* Each of these ends the hold and the use of the connection. A cut shows the client a failure. */
void connection_stream_end(struct connection *connection);
void connection_stream_cut(struct connection *connection);
