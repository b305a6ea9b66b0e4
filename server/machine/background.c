#include "server/machine/internal.h"

#include "base/json/fields.h"
#include "base/mem.h"

#include <math.h>

/* The worker needs a moment to end a step whose work is cut off. */
#define MAX_WRAP_UP_MS 1000
#define MAX_LATER_CLOCK (4 * MIB)

static bool allows_writes(struct json host)
{
    struct json methods = json_get(host, "methods");

    json_each (method, methods)
        if (choice_index(method, FIELDS("GET", "HEAD", "OPTIONS")) < 0)
            return true;
    return !json_present(methods);
}

/* A sub-agent's tools and hosts are among its parent's. */
static bool can_write(const struct machine *machine)
{
    const struct record *record = machine->record;

    if (json_is(json_get(record->guard, "writes"), "deny"))
        return false;
    json_each (tool, record->tools)
        if (!json_is(json_get(tool, "effect"), "read") &&
            !json_is(json_get(tool, "type"), "python"))
            return true;
    json_each (host, machine->policy.allow_hosts)
        if (allows_writes(host))
            return true;
    return false;
}

const char *background_waits(const struct machine *machine, const struct step *step)
{
    const struct record *record = machine->record;

    if (!can_write(machine))
        return "never";
    if (steps_is_last(record, step))
        return "always";
    return json_present(record->script) && !record_interactive(record) ? "error" : "answer";
}

static bool left_running(const struct step *step)
{
    return step && json_present(json_get(step->outcome, "left_running"));
}

bool background_overlaps(const struct record *record, const struct step *step)
{
    return json_present(json_get(step->start, "waits")) &&
           (!step->outcome.text || left_running(step) ||
            left_running(record_step(record, step->number - 1)));
}

bool background_may_defer(const struct step *recorded)
{
    return left_running(recorded);
}

bool background_pending(const struct record *record)
{
    for (int i = record->step_count - 1; i >= record->earlier_steps; i--) {
        const struct step *step = record->steps[i];
        if (step_in_state(step))
            return json_is(json_get(step->outcome, "left_running"), "work") &&
                   !json_true(json_get(step->outcome, "work_cut_off")) &&
                   !json_is(json_get(step->start, "waits"), "never");
    }
    return false;
}

bool background_cut_off(const struct record *record)
{
    for (int i = record->earlier_steps; i < record->step_count; i++)
        if (json_true(json_get(record->steps[i]->outcome, "work_cut_off")))
            return true;
    return background_pending(record);
}

void background_put_later_clock(struct buf *frame, const struct record *record,
                                const struct step *step)
{
    size_t start = frame->len;

    if (!left_running(step))
        return;
    json_open(frame, "later_clock", '[');
    while ((left_running(step) || !step_in_state(step)) &&
           (step = record_step(record, step->number + 1)))
        for (int i = 0; i < step->clock_count && frame->len - start < MAX_LATER_CLOCK; i++)
            json_put(frame, NULL, step->clock[i]);
    json_close(frame, ']');
}

static void tell(struct machine *machine, const char *type)
{
    struct buf frame = frame_open(type, 0);

    machine->execution.parking.exchanges++;
    reply_order_abandon(machine);
    frame_send(machine, &frame);
}

int64_t background_deadline(const struct machine *machine)
{
    const struct execution *execution = &machine->execution;
    double limit = fmin((double)execution->deadline, machine->policy.run_wall_seconds * 1000);

    if (!execution->ended.len || execution->cut || execution->rebuilding || machine->parts.tape ||
        !machine->active || execution->parking.holds_clock)
        return 0;
    limit -= fmin(MAX_WRAP_UP_MS, machine->policy.step_wall_seconds * 250);
    return machine_now(machine) + (int64_t)limit - machine_active_ms(machine);
}

void background_advance(struct machine *machine)
{
    struct execution *execution = &machine->execution;
    int64_t deadline = background_deadline(machine);

    if (!execution->ended.len || execution->cut)
        return;
    bool was_cut = json_true(json_get(broker_recorded_step(machine)->outcome, "work_cut_off"));
    if ((was_cut && !execution->unmade) || (deadline && deadline <= machine_now(machine))) {
        execution->cut = true;
        tell(machine, "cut");
    } else if (!execution->unmade && !execution->caught_up) {
        execution->caught_up = true;
        tell(machine, "caught_up");
    }
}
