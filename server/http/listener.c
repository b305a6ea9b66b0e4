#include "server/http/listener.h"

#include "base/io/timer.h"
#include "base/log.h"
#include "server/http/cluster/gateway.h"
#include "server/http/connection/connection.h"

#include <errno.h>
#include <event2/event.h>
#include <event2/http.h>
#include <event2/listener.h>
#include <string.h>
#include <unistd.h>

#define ACCEPT_PAUSE_MS 100
#define EVERY_METHOD 0xFFFF

struct listener {
    struct listener_options options;
    struct connections connections;
    struct evhttp *http;
    struct evhttp_bound_socket *socket; /* NULL once closed. */
    struct event *pause;                /* Pending after accept() has failed. */
    bool accept_failing;
    struct event *patience;
    void (*drained)(void *arg);
    void *drained_arg;
};

/* evhttp keeps the argument of the accept error's callback for itself. */
static struct listener *the_listener;

static void update_accepting(struct listener *listener)
{
    if (!listener->socket)
        return;
    struct evconnlistener *acceptor = evhttp_bound_socket_get_listener(listener->socket);
    if (listener->connections.count >= listener->options.max_connections ||
        evtimer_pending(listener->pause, NULL))
        evconnlistener_disable(acceptor);
    else
        evconnlistener_enable(acceptor);
}

/* Out of descriptors, the socket stays readable, and the loop would spin. */
static void on_accept_error(struct evconnlistener *acceptor, void *http)
{
    struct listener *listener = the_listener;

    if (!listener->accept_failing)
        log_warn(NULL, "cannot accept connections for now: %s", strerror(errno));
    listener->accept_failing = true;
    timer_start(listener->pause, ACCEPT_PAUSE_MS);
    update_accepting(listener);
}

static void on_pause_over(evutil_socket_t fd, short what, void *arg)
{
    update_accepting(arg);
}

static struct bufferevent *on_accept(struct event_base *base, void *arg)
{
    struct listener *listener = arg;
    struct bufferevent *stream = connections_accept(&listener->connections, base);

    listener->accept_failing = false;
    update_accepting(listener);
    return stream;
}

static void on_request(struct evhttp_request *raw, void *arg)
{
    struct listener *listener = arg;
    const struct auth *auth = listener->options.auth;
    struct request *request = request_new(&listener->connections, raw);

    if (!auth->gateway || gateway_receive(auth->gateway, request))
        router_dispatch(listener->options.tables, auth, request);
}

static void finish_draining(evutil_socket_t fd, short what, void *arg)
{
    struct listener *listener = arg;
    void (*drained)(void *arg) = listener->drained;

    listener->drained = NULL;
    if (drained)
        drained(listener->drained_arg);
}

static void on_connections_changed(void *arg)
{
    struct listener *listener = arg;
    const struct gateway *gateway = listener->options.auth->gateway;

    update_accepting(listener);
    if (!listener->connections.busy && LIST_EMPTY(&listener->connections.deliveries.pending) &&
        (!gateway || gateway_is_quiet(gateway)))
        finish_draining(-1, 0, listener);
}

struct listener *listener_new(struct event_base *base, int fd,
                              const struct listener_options *options, struct error *err)
{
    struct evconnlistener *acceptor =
        evconnlistener_new(base, NULL, NULL, LEV_OPT_CLOSE_ON_FREE | LEV_OPT_CLOSE_ON_EXEC, 0, fd);

    if (!acceptor) {
        error_errno(err, "cannot accept connections");
        close(fd);
        return NULL;
    }
    struct listener *listener = xnew(struct listener, .options = *options);
    listener->connections =
        (struct connections){.options = &listener->options,
                             .changed = on_connections_changed,
                             .arg = listener,
                             .deliveries = {.concluded = on_connections_changed, .arg = listener}};
    listener->pause = evtimer_new(base, on_pause_over, listener);
    listener->patience = evtimer_new(base, finish_draining, listener);
    listener->http = evhttp_new(base);
    evhttp_set_allowed_methods(listener->http, EVERY_METHOD);
    evhttp_set_max_headers_size(listener->http, MAX_HEAD);
    evhttp_set_max_body_size(listener->http, MAX_ANONYMOUS_BODY);
    evhttp_set_bevcb(listener->http, on_accept, listener);
    evhttp_set_gencb(listener->http, on_request, listener);
    listener->socket = evhttp_bind_listener(listener->http, acceptor);
    evconnlistener_set_error_cb(acceptor, on_accept_error);
    the_listener = listener;
    return listener;
}

void listener_stop_accepting(struct listener *listener)
{
    if (listener->socket)
        evhttp_del_accept_socket(listener->http, listener->socket);
    listener->socket = NULL;
}

void listener_drain(struct listener *listener, int64_t patience_ms, void (*drained)(void *arg),
                    void *arg)
{
    listener->drained = drained;
    listener->drained_arg = arg;
    timer_start(listener->patience, patience_ms);
    if (listener->options.auth->gateway)
        gateway_drain(listener->options.auth->gateway, on_connections_changed, listener);
    connections_release(&listener->connections);
    on_connections_changed(listener);
}

void listener_free(struct listener *listener)
{
    if (!listener)
        return;
    listener->drained = NULL;
    listener_stop_accepting(listener);
    evhttp_free(listener->http);
    connections_free(&listener->connections);
    if (listener->options.auth->gateway)
        gateway_close(listener->options.auth->gateway);
    event_free(listener->pause);
    event_free(listener->patience);
    the_listener = NULL;
    free(listener);
}
