#include "server/sandbox/docker/feed.h"

#include "base/mem.h"
#include "server/sandbox/docker/api.h"

#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <event2/event.h>

#define MAX_LINE MIB

struct feed {
    struct bufferevent *stream;
    feed_handler *handler;
    void *arg;
    bool accepted;
};

static void on_end(struct bufferevent *stream, short what, void *arg)
{
    struct feed *feed = arg;

    bufferevent_disable(stream, EV_READ | EV_WRITE);
    feed->handler(feed->arg, (struct json){0});
}

/* Returns false if the request was refused. Headers are passed over, as they are not JSON. */
static bool take_line(struct feed *feed, const char *line, size_t len)
{
    struct json item;
    struct error err;

    if (!feed->accepted)
        feed->accepted = client_ok(client_status(line));
    else if (json_parse(line, len, &item, &err) == 0)
        feed->handler(feed->arg, item);
    return feed->accepted;
}

static void on_readable(struct bufferevent *stream, void *arg)
{
    struct evbuffer *input = bufferevent_get_input(stream);
    bool good = true;
    size_t len;

    while (good) {
        scoped_free char *line = evbuffer_readln(input, &len, EVBUFFER_EOL_LF);
        if (!line)
            break;
        good = take_line(arg, line, len);
    }
    if (!good || evbuffer_get_length(input) > MAX_LINE)
        on_end(stream, BEV_EVENT_ERROR, arg);
}

struct feed *feed_open(struct event_base *base, const char *socket_path, const char *path,
                       feed_handler *handler, void *arg, struct error *err)
{
    scoped_buf struct buf head = {0};
    int fd = client_connect(socket_path, err);

    if (fd < 0)
        return NULL;
    struct feed *feed = xalloc(sizeof(*feed));
    feed->stream = bufferevent_socket_new(base, fd, BEV_OPT_CLOSE_ON_FREE);
    feed->handler = handler;
    feed->arg = arg;
    client_write_head(&head, "GET", path, NULL, 0);
    bufferevent_setcb(feed->stream, on_readable, NULL, on_end, feed);
    bufferevent_write(feed->stream, head.data, head.len);
    bufferevent_enable(feed->stream, EV_READ);
    return feed;
}

void feed_free(struct feed *feed)
{
    if (feed)
        bufferevent_free(feed->stream);
    free(feed);
}
