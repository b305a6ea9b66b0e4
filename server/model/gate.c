#include "server/model/gate.h"

#include "base/clock.h"
#include "base/fair_queue.h"
#include "base/io/timer.h"

#include <event2/event.h>
#include <limits.h>
#include <stddef.h>

static void admit_waiting(evutil_socket_t fd, short what, void *arg)
{
    struct gate *gate = arg;

    while (fair_queue_ready(gate->waiting) &&
           (!gate->max_concurrency || gate->in_flight < gate->max_concurrency)) {
        double now = (double)clock_monotonic_ms();
        if (now < gate->next_ms) {
            timer_start(gate->timer, (int64_t)(gate->next_ms - now) + 1);
            return;
        }
        /* Evenly spaced, because providers enforce a minute's limit over shorter spans too. */
        if (gate->per_minute > 0)
            gate->next_ms = now + 60000 / gate->per_minute;
        struct ticket *ticket = fair_queue_take(gate->waiting);
        gate->in_flight++;
        ticket->admitted = true;
        ticket->admit(ticket->arg);
    }
}

void gate_enter(struct gate *gate, struct event_base *base, struct ticket *ticket)
{
    if (!gate->timer) {
        gate->timer = evtimer_new(base, admit_waiting, gate);
        gate->waiting = fair_queue_new(INT_MAX);
    }
    ticket->gate = gate;
    fair_queue_push(gate->waiting, ticket->project, ticket);
    event_active(gate->timer, EV_TIMEOUT, 0);
}

void gate_leave(struct ticket *ticket)
{
    struct gate *gate = ticket->gate;

    if (!gate)
        return;
    if (ticket->admitted) {
        gate->in_flight--;
        fair_queue_finish(gate->waiting, ticket->project);
        event_active(gate->timer, EV_TIMEOUT, 0);
    } else {
        fair_queue_remove(gate->waiting, ticket->project, ticket);
    }
    ticket->gate = NULL;
    ticket->admitted = false;
}

void gate_free(struct gate *gate)
{
    if (gate->timer)
        event_free(gate->timer);
    fair_queue_free(gate->waiting);
}
