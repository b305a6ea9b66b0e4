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

/* From netinet/tcp.h, which cannot be included beside the header that has all of tcp_info. */
enum {
    STATE_CLOSE = 7,
    STATE_CLOSE_WAIT,
    STATE_LAST_ACK
};

struct delivery {
    LIST_ENTRY(delivery) link;
    struct deliveries *set;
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

enum delivery_outcome delivery_cut_short(int socket)
{
    int state = state_of(socket).tcpi_state;

    return state >= STATE_CLOSE && state <= STATE_LAST_ACK ? DELIVERY_CLIENT_LEFT
                                                           : DELIVERY_UNKNOWN;
}

static enum delivery_outcome outcome_of(int socket, uint64_t written)
{
    return is_acknowledged(socket, written) ? DELIVERY_COMPLETE : delivery_cut_short(socket);
}

static void conclude(struct delivery *delivery)
{
    LIST_REMOVE(delivery, link);
    delivery->done(delivery->arg, outcome_of(delivery->socket, delivery->written));
    close(delivery->socket);
    event_free(delivery->timer);
    free(delivery);
}

/* No event tells of an acknowledgement. */
static void on_timer(evutil_socket_t fd, short what, void *arg)
{
    struct delivery *delivery = arg;
    const struct deliveries *set = delivery->set;
    int64_t pause = MIN(delivery->waited_ms / 2 + 1, LONGEST_PAUSE_MS);

    if (is_acknowledged(delivery->socket, delivery->written) ||
        state_of(delivery->socket).tcpi_state == STATE_CLOSE ||
        delivery->waited_ms >= PATIENCE_MS) {
        conclude(delivery);
        set->concluded(set->arg);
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
        done(arg, outcome_of(socket, count_written(socket)));
        return;
    }
    struct delivery *delivery = xnew(struct delivery, .set = set, .socket = copy,
                                     .written = count_written(copy), .done = done, .arg = arg);
    delivery->timer = evtimer_new(base, on_timer, delivery);
    LIST_INSERT_HEAD(&set->pending, delivery, link);
    on_timer(-1, 0, delivery);
}

void deliveries_end(struct deliveries *set)
{
    for (struct delivery *at = LIST_FIRST(&set->pending), *next; at; at = next) {
        next = LIST_NEXT(at, link);
        conclude(at);
    }
}
