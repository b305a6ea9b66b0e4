/* When a step runs again, its threads get their recorded replies in the order of the first time,
 * since code can see that order: through as_completed(), or a list that threads append to. */
#include "server/machine/internal.h"

#include "base/mem.h"

#include <sys/param.h>

/* Lets the thread that got one reply act on it before the next comes. */
#define MAX_GAP_MS 20
/* A reply waits for an earlier one's call about as long as it first took itself. */
#define MIN_PATIENCE_MS 250
#define MAX_PATIENCE_MS 5000

static int by_outcome(const void *a, const void *b)
{
    int64_t ours = ((const struct ordered_reply *)a)->call->outcome_seq;
    int64_t theirs = ((const struct ordered_reply *)b)->call->outcome_seq;

    return (ours > theirs) - (ours < theirs);
}

void reply_order_begin(struct reply_order *order, const struct record *record,
                       const struct step *step)
{
    for (int i = 0; i < step->call_count; i++) {
        const struct call *call = record->calls[step->first_call + i];
        if (call_settled(call) && call->status != CALL_CANCELLED && !call->overdue_ms)
            array_push(order->replies, order->count)->call = call;
    }
    if (order->count)
        qsort(order->replies, (size_t)order->count, sizeof(*order->replies), by_outcome);
}

static int64_t next_due(const struct reply_order *order)
{
    const struct call *call = order->replies[order->next].call;
    const struct call *before = order->next ? order->replies[order->next - 1].call : NULL;

    if (!before || before->outcome_seq < call->request_seq)
        return order->sent_at;
    return order->sent_at + MIN(MAX(call->finished_at - before->finished_at, 0), MAX_GAP_MS);
}

int64_t reply_order_deadline(const struct reply_order *order)
{
    if (!order->held)
        return 0;
    return order->replies[order->next].asked ? MAX(next_due(order), 1)
                                             : order->moved_at + order->patience_ms;
}

void reply_order_abandon(struct machine *machine)
{
    struct reply_order *order = &machine->execution.order;

    for (; order->next < order->count; order->next++)
        if (order->replies[order->next].asked)
            broker_send_result(machine, order->replies[order->next].frame_id,
                               order->replies[order->next].call);
    order->held = 0;
}

void reply_order_on_time(struct machine *machine)
{
    struct reply_order *order = &machine->execution.order;

    while (order->held && reply_order_deadline(order) <= machine_now(machine)) {
        const struct ordered_reply *reply = &order->replies[order->next];
        if (!reply->asked) {
            /* The threads have taken another course. */
            reply_order_abandon(machine);
            return;
        }
        broker_send_result(machine, reply->frame_id, reply->call);
        order->sent_at = order->moved_at = machine_now(machine);
        order->next++;
        order->held--;
    }
}

bool reply_order_takes(struct machine *machine, int64_t frame_id, const struct call *call)
{
    struct reply_order *order = &machine->execution.order;
    struct ordered_reply *reply =
        order->next == order->count
            ? NULL
            : bsearch(&(struct ordered_reply){call}, order->replies + order->next,
                      (size_t)(order->count - order->next), sizeof(*reply), by_outcome);

    if (!reply || reply->call != call || reply->asked)
        return false;
    int64_t took = MIN(MAX(call->finished_at - call->started_at, 0), MAX_PATIENCE_MS);
    order->patience_ms = MAX(order->held ? order->patience_ms : 0, took + MIN_PATIENCE_MS);
    order->moved_at = machine_now(machine);
    order->held++;
    *reply = (struct ordered_reply){call, frame_id, true};
    reply_order_on_time(machine);
    return true;
}
