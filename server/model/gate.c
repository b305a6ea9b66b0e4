#include "server/model/gate.h"

#include "base/clock.h"

#include <event2/event.h>
#include <stddef.h>

static void admit_waiting(evutil_socket_t fd, short what, void *arg)
{
    struct gate *gate = arg;
    struct ticket *ticket;

    while ((ticket = TAILQ_FIRST(&gate->waiting)) &&
           (!gate->max_concurrency || gate->in_flight < gate->max_concurrency)) {
        double now = (double)clock_monotonic_ms();
        if (now < gate->next_ms) {
            struct timeval delay = clock_timeval((int64_t)(gate->next_ms - now) + 1);
            evtimer_add(gate->timer, &delay);
            return;
        }
        /* Evenly spaced, because providers enforce a minute's limit over shorter spans too. */
        if (gate->per_minute > 0)
            gate->next_ms = now + 60000 / gate->per_minute;
        TAILQ_REMOVE(&gate->waiting, ticket, link);
        gate->in_flight++;
        ticket->admitted = true;
        ticket->admit(ticket->arg);
    }
}

void gate_enter(struct gate *gate, struct event_base *base, struct ticket *ticket)
{
    if (!gate->timer) {
        gate->timer = evtimer_new(base, admit_waiting, gate);
        TAILQ_INIT(&gate->waiting);
    }
    ticket->gate = gate;
    TAILQ_INSERT_TAIL(&gate->waiting, ticket, link);
    event_active(gate->timer, EV_TIMEOUT, 0);
}

void gate_leave(struct ticket *ticket)
{
    struct gate *gate = ticket->gate;

    if (!gate)
        return;
    if (ticket->admitted) {
        gate->in_flight--;
        event_active(gate->timer, EV_TIMEOUT, 0);
    } else {
        TAILQ_REMOVE(&gate->waiting, ticket, link);
    }
    ticket->gate = NULL;
    ticket->admitted = false;
}

void gate_free(struct gate *gate)
{
    if (gate->timer)
        event_free(gate->timer);
}
