/* Parks a run whose code only sleeps or waits for signals, and wakes it. Only the worker can tell
 * that no other thread will go on, so it is asked. */
#include "server/machine/internal.h"

#include "base/json/fields.h"
#include "base/mem.h"

#include <math.h>
#include <sys/param.h>

#define MAX_NAMES_TOLD 5
/* A sub-agent may need the slot, and its parent's threads go on without one. */
#define PATIENCE_WITH_SUB_AGENTS_MS 5000

/* A thread that neither ends nor blocks for good, such as a heartbeat, may keep the run from
 * parking for as long as a step may take. That must not be what takes it past its own limit. */
static int64_t patience_ms(const struct machine *machine)
{
    double left = machine->policy.run_wall_seconds * 1000 - (double)machine_active_ms(machine);
    int64_t ms = (int64_t)fmin(machine->policy.step_wall_seconds * 1000, left / 2);

    return machine->execution.parking.is_catching_up ? MIN(ms, PATIENCE_WITH_SUB_AGENTS_MS) : ms;
}

void parking_hold_clock(struct machine *machine, bool held)
{
    struct execution *execution = &machine->execution;
    struct parking *parking = &execution->parking;
    int64_t active_ms = machine_active_ms(machine);

    if (parking->holds_clock)
        execution->deadline += active_ms - parking->held_at;
    else
        parking->patience_until = active_ms + patience_ms(machine);
    parking->holds_clock = held;
    parking->held_at = active_ms;
}

void parking_refund(struct machine *machine, int64_t rerun_ms)
{
    machine->execution.began_active_ms -= rerun_ms;
    machine->execution.deadline -= rerun_ms;
}

int64_t parking_first_end(const struct machine *machine)
{
    const struct open_call *open;
    int64_t first = INT64_MAX;

    TAILQ_FOREACH (open, &machine->open_calls, link)
        if (open->call->wait_seq)
            first = MIN(first, waits_end(machine, open));
    return first == INT64_MAX ? 0 : first;
}

int64_t parking_deadline(const struct machine *machine)
{
    const struct parking *parking = &machine->execution.parking;

    if (!machine->active || !parking->holds_clock)
        return 0;
    int64_t first_end = execution_is_live(&machine->execution) ? parking_first_end(machine) : 0;
    /* As it stood at the last input, so that no moment is missed. */
    int64_t patience_left = parking->patience_until - parking->held_at;
    int64_t deadline =
        MIN(first_end ? machine_time_of(machine, first_end) : INT64_MAX,
            patience_left > 0 ? machine_when_active(machine, parking->patience_until) : INT64_MAX);
    return deadline == INT64_MAX ? 0 : deadline;
}

void parking_wake(struct machine *machine)
{
    if (choice_index(json_get(machine->record->waiting, "reason"), FIELDS("sleep", "signal")) >= 0)
        decisions_resolve(machine);
}

static void park(struct machine *machine)
{
    scoped_buf struct buf names = {0}, message = {0};
    scoped_map struct map seen = {0};
    const struct open_call *open;
    int count = 0;

    json_open(&names, NULL, '[');
    TAILQ_FOREACH (open, &machine->open_calls, link) {
        scoped_free char *name = json_strdup(json_get(open->call->arguments, "name"));
        if (!name || map_count_up(&seen, name) > 1)
            continue;
        json_put_str(&names, NULL, name);
        if (++count <= MAX_NAMES_TOLD)
            buf_printf(&message, "%s%s", count > 1 ? " or " : "The run waits for the signal ",
                       name);
    }
    json_close(&names, ']');
    buf_puts(&message, !count                   ? "The run sleeps, and goes on by itself."
                       : count > MAX_NAMES_TOLD ? " or others."
                                                : ".");
    decisions_wait_with(
        machine, NULL,
        (struct EVENT_RUN_WAITING_fields){.reason.str = count ? "signal" : "sleep",
                                          .message.buf = &message,
                                          .signals = count ? json_of(&names) : (struct json){0},
                                          .expires_at = parking_first_end(machine)});
}

static void probe(struct machine *machine)
{
    struct parking *parking = &machine->execution.parking;

    if (parking->probed == parking->exchanges)
        return;
    struct buf frame = frame_open("probe", 0);
    json_put_int(&frame, "id", parking->probed = parking->exchanges);
    frame_send(machine, &frame);
}

void parking_on_idle(struct machine *machine, struct json frame)
{
    machine->execution.parking.idle = json_int(json_get(frame, "id"), 0);
}

bool parking_may_park(struct machine *machine)
{
    const struct parking *parking = &machine->execution.parking;

    if (parking->patience_until <= parking->held_at)
        return true;
    if (!execution_is_live(&machine->execution) || machine->execution.order.held)
        return false;
    if (parking->idle != parking->exchanges)
        probe(machine);
    return parking->idle == parking->exchanges;
}

void parking_advance(struct machine *machine)
{
    struct execution *execution = &machine->execution;
    struct parking *parking = &execution->parking;
    struct open_call *open;
    int blocking = 0;

    TAILQ_FOREACH (open, &machine->open_calls, link)
        blocking += waits_blocks(machine, open);
    bool only_waits = blocking && blocking == machine->open_count;
    if (!machine->active) {
        if (!only_waits)
            parking_wake(machine);
        return;
    }
    if (!execution->step)
        return;
    bool is_live = execution_is_live(execution);
    parking->is_catching_up &= sub_agents_pending(machine);
    parking_hold_clock(machine, parking->is_catching_up || (is_live && parking_first_end(machine)));
    if (is_live && only_waits && !execution->withheld_count && !execution->order.held &&
        parking_may_park(machine))
        park(machine);
}
