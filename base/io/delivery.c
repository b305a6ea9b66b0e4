#include "base/io/delivery.h"

#include "base/io/timer.h"
#include "base/mem.h"

#include <fcntl.h>
#include <linux/sockios.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/ioctl.h>
#include <sys/param.h>
#include <sys/socket.h>
#include <unistd.h>

#define PATIENCE_MS 10000
#define LONGEST_PAUSE_MS 100
/* TCP_CLOSE, whose header cannot be included beside the one that has all of tcp_info. */
#define STATE_CLOSED 7

struct delivery {
    LIST_ENTRY(delivery) link;
    int socket;
    uint64_t written;
    struct event *timer;
    int64_t waited_ms;
    delivery_done *done;
    void *arg;
};

static struct tcp_info state_of(int socket)
{
    struct tcp_info state = {0};

    getsockopt(socket, IPPROTO_TCP, TCP_INFO, &state, &(socklen_t){sizeof(state)});
    return state;
}

/* How many bytes have been written in all. What follows them, such as TLS's farewell, is no part of
 * the reply. An acknowledgement may come between the two questions. */
static uint64_t count_written(int socket)
{
    uint64_t acknowledged = 0;
    int outstanding = 0;

    do {
        acknowledged = state_of(socket).tcpi_bytes_acked;
        if (ioctl(socket, SIOCOUTQ, &outstanding) < 0)
            return UINT64_MAX;
    } while (state_of(socket).tcpi_bytes_acked != acknowledged);
    return acknowledged + (uint64_t)outstanding;
}

static bool is_acknowledged(int socket, uint64_t count)
{
    return state_of(socket).tcpi_bytes_acked >= count;
}

static void conclude(struct delivery *delivery)
{
    LIST_REMOVE(delivery, link);
    delivery->done(delivery->arg, is_acknowledged(delivery->socket, delivery->written));
    close(delivery->socket);
    event_free(delivery->timer);
    free(delivery);
}

/* No event tells of an acknowledgement. */
static void on_timer(evutil_socket_t fd, short what, void *arg)
{
    struct delivery *delivery = arg;
    int64_t pause = MIN(delivery->waited_ms / 2 + 1, LONGEST_PAUSE_MS);

    if (is_acknowledged(delivery->socket, delivery->written) ||
        state_of(delivery->socket).tcpi_state == STATE_CLOSED ||
        delivery->waited_ms >= PATIENCE_MS) {
        conclude(delivery);
        return;
    }
    delivery->waited_ms += pause;
    timer_start(delivery->timer, pause);
}

void delivery_await(struct deliveries *set, struct event_base *base, int socket,
                    delivery_done *done, void *arg)
{
    int copy = fcntl(socket, F_DUPFD_CLOEXEC, 0);

    if (copy < 0) {
        done(arg, is_acknowledged(socket, count_written(socket)));
        return;
    }
    struct delivery *delivery = xnew(struct delivery, .socket = copy,
                                     .written = count_written(copy), .done = done, .arg = arg);
    delivery->timer = evtimer_new(base, on_timer, delivery);
    LIST_INSERT_HEAD(set, delivery, link);
    on_timer(-1, 0, delivery);
}

void deliveries_end(struct deliveries *set)
{
    for (struct delivery *at = LIST_FIRST(set), *next; at; at = next) {
        next = LIST_NEXT(at, link);
        conclude(at);
    }
}
