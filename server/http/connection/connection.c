#include "server/http/connection/internal.h"

#include "base/clock.h"
#include "base/io/timer.h"
#include "server/http/tls.h"

#include <errno.h>
#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <event2/event.h>
#include <event2/http.h>
#include <stdio.h>
#include <sys/socket.h>

#define ADDRESS_SIZE 24

static const char *address_of(const struct evhttp_connection *http, char out[ADDRESS_SIZE])
{
    snprintf(out, ADDRESS_SIZE, "%p", (const void *)http);
    return out;
}

size_t connection_unread(struct connection *connection)
{
    return evbuffer_get_length(bufferevent_get_input(connection->stream));
}

bool connection_is_tls(const struct connection *connection)
{
    return connection->set->options->tls;
}

struct offload *connection_pool(const struct connection *connection)
{
    return connection->set->options->pool;
}

void connection_set_held(struct connection *connection, size_t held)
{
    connection->set->arriving += held - connection->held;
    connection->held = held;
}

void connection_unwatch(struct connection *connection)
{
    if (connection->hangup)
        event_free(connection->hangup);
    connection->hangup = NULL;
    connection->release = NULL;
    connection->sent = NULL;
    connection->is_watched = false;
}

void connection_stop_watching(struct connection *connection)
{
    connection_unwatch(connection);
    connection_set_held(connection, 0);
}

static void end_hold(struct connection *connection)
{
    void (*release)(void *arg) = connection->release;

    connection_stop_watching(connection);
    if (release)
        release(connection->release_arg);
}

static void connection_free(struct connection *connection)
{
    if (connection->delivered)
        connection->delivered(connection->delivered_arg,
                              delivery_cut_short(bufferevent_getfd(connection->stream)));
    arrival_end(connection);
    bufferevent_decref(connection->stream);
    event_free(connection->review);
    event_free(connection->deadline);
    connection_set_held(connection, 0);
    LIST_REMOVE(connection, entry);
    connection->set->count--;
    free(connection);
}

static void on_close(struct evhttp_connection *http, void *arg)
{
    struct connection *connection = arg;
    struct connections *set = connection->set;
    char address[ADDRESS_SIZE];

    if (connection_is_tls(connection) && connection->phase == PHASE_IDLE &&
        !connection->skips_farewell)
        tls_finish(connection->stream);
    if (connection->phase == PHASE_HANDLING) {
        /* evhttp frees an unanswered request only while it is still attached. */
        if (!evhttp_request_get_connection(connection->raw))
            evhttp_request_free(connection->raw);
        if (connection->link)
            *connection->link = NULL;
        end_hold(connection);
    }
    if (connection->phase == PHASE_HANDLING || connection->phase == PHASE_REPLYING)
        set->busy--;
    map_remove(&set->by_address, address_of(http, address));
    connection_free(connection);
    set->changed(set->arg);
}

/* evhttp 2.1 does not announce a connection, but makes it the argument of the stream's callbacks.
 * This runs before the loop next polls, and so before any input. */
static void adopt(struct connection *connection)
{
    struct timeval stall = clock_timeval(connection->set->options->stall_ms);
    char address[ADDRESS_SIZE];
    void *http = NULL;

    bufferevent_getcb(connection->stream, NULL, NULL, NULL, &http);
    if (!http) {
        connection_free(connection);
        return;
    }
    connection->http = http;
    map_put(&connection->set->by_address, address_of(http, address), connection);
    evhttp_connection_set_closecb(http, on_close, connection);
    bufferevent_set_timeouts(connection->stream, NULL, &stall);
    arrival_start(connection);
    if (connection_is_tls(connection)) /* For the handshake. */
        timer_start(connection->deadline, connection->set->options->stall_ms);
}

static void on_review(evutil_socket_t fd, short what, void *arg)
{
    struct connection *connection = arg;

    if (connection->http)
        arrival_review(connection);
    else
        adopt(connection);
}

static void on_deadline(evutil_socket_t fd, short what, void *arg)
{
    struct connection *connection = arg;

    if (!arrival_check_pace(connection))
        evhttp_connection_free(connection->http);
}

struct bufferevent *connections_accept(struct connections *set, struct event_base *base)
{
    struct connection *connection = xnew(struct connection, .set = set);

    connection->stream = set->options->tls
                             ? tls_accept(set->options->tls, base)
                             : bufferevent_socket_new(base, -1, BEV_OPT_CLOSE_ON_FREE);
    connection->review = evtimer_new(base, on_review, connection);
    connection->deadline = evtimer_new(base, on_deadline, connection);
    if (!connection->stream || !connection->review || !connection->deadline)
        abort(); /* Out of memory: see base/mem.h. */
    bufferevent_incref(connection->stream);
    LIST_INSERT_HEAD(&set->all, connection, entry);
    set->count++;
    event_active(connection->review, EV_TIMEOUT, 0);
    return connection->stream;
}

void connections_release(struct connections *set)
{
    struct connection *connection;

    set->releasing = true;
    LIST_FOREACH (connection, &set->all, entry)
        if (!connection->is_watched)
            end_hold(connection);
}

void connections_free(struct connections *set)
{
    for (struct connection *at = LIST_FIRST(&set->all), *next; at; at = next) {
        next = LIST_NEXT(at, entry);
        connection_free(at);
    }
    deliveries_end(&set->deliveries);
    map_free(&set->by_address);
}

void connection_begin(struct connections *set, struct evhttp_request *raw, struct connection **link)
{
    char address[ADDRESS_SIZE];
    struct connection *connection =
        map_get(&set->by_address, address_of(evhttp_request_get_connection(raw), address));

    connection->phase = PHASE_HANDLING;
    connection->raw = raw;
    connection->link = link;
    *link = connection;
    evtimer_del(connection->deadline);
    set->busy++;
}

static void on_readable(evutil_socket_t fd, short what, void *arg)
{
    struct connection *connection = arg;
    char byte;
    ssize_t got = connection_is_tls(connection) ? tls_look_ahead(connection->stream)
                                                : recv(fd, &byte, 1, MSG_PEEK | MSG_DONTWAIT);

    /* A pipelined request hides any hangup behind it, so that hold runs its course. */
    if (got > 0)
        event_del(connection->hangup);
    else if (got == 0 || errno != EAGAIN)
        end_hold(connection);
}

static void watch_for_hangup(struct connection *connection, void (*release)(void *arg), void *arg)
{
    connection->release = release;
    connection->release_arg = arg;
    connection->hangup =
        event_new(bufferevent_get_base(connection->stream), bufferevent_getfd(connection->stream),
                  EV_READ | EV_PERSIST, on_readable, connection);
    event_add(connection->hangup, NULL);
}

bool connection_hold(struct connection *connection, void (*release)(void *arg), void *arg)
{
    if (connection->set->releasing)
        return false;
    connection_set_held(connection, 0);
    watch_for_hangup(connection, release, arg);
    return true;
}

void connection_watch(struct connection *connection, void (*left)(void *arg), void *arg)
{
    connection->is_watched = true;
    watch_for_hangup(connection, left, arg);
}

void connection_drop_body(struct connection *connection)
{
    struct evbuffer *body = evhttp_request_get_input_buffer(connection->raw);

    evbuffer_drain(body, evbuffer_get_length(body));
    connection_set_held(connection, 0);
}

void connection_release(struct connection *connection)
{
    if (!connection->is_watched)
        end_hold(connection);
}
