#include "server/machine/internal.h"

#include "base/mem.h"

#include <inttypes.h>
#include <stdio.h>
#include <sys/param.h>

/* Of one call's changes between abandoned and reclaimed. It is odd, so the call ends abandoned. */
#define MAX_CHANGES 15
/* Code whose wait has just run out may still look whether the work has ended. */
#define GRACE_MS 200
#define MARGIN_MS 1000

static const char *id_text(int64_t id, char text[24])
{
    snprintf(text, 24, "%" PRId64, id);
    return text;
}

static bool is_recording(const struct machine *machine)
{
    return !machine->execution.rebuilding && !machine->parts.tape;
}

static void mark(struct machine *machine, const struct call *call, bool abandoned)
{
    if (!is_recording(machine) || call->abandoned == abandoned || call->changes >= MAX_CHANGES)
        return;
    if (abandoned)
        EMIT(machine, EVENT_CALL_ABANDONED, .step = call->step->number, .call = call->number);
    else
        EMIT(machine, EVENT_CALL_RECLAIMED, .step = call->step->number, .call = call->number);
}

static void mark_overdue(struct machine *machine, const struct call *call)
{
    int64_t after_ms = machine_now(machine) - machine->execution.began_at;

    if (is_recording(machine) && !call->overdue_ms && call->step == machine->execution.step)
        EMIT(machine, EVENT_CALL_OVERDUE, .step = call->step->number, .call = call->number,
             .after_ms = MIN(MAX(after_ms, 1), INT32_MAX));
}

void abandonment_track(struct machine *machine, const struct worker_call *wanted, struct call *call)
{
    char id[24];

    map_put(&machine->calls_by_frame, id_text(wanted->id, id), call);
    if (map_get(&machine->execution.overdue, id))
        mark_overdue(machine, call);
    if (wanted->abandoned)
        mark(machine, call, true);
}

bool abandonment_withholds(struct machine *machine, int64_t frame_id, const struct call *call)
{
    struct execution *execution = &machine->execution;
    int64_t now = machine_now(machine), until = now + call->overdue_ms + MARGIN_MS;
    char id[24];

    if (!call->overdue_ms || map_get(&execution->overdue, id_text(frame_id, id)))
        return false;
    *array_push(execution->withheld, execution->withheld_count) =
        (struct withheld_answer){frame_id, call, until};
    /* The time is not the code's to answer for. */
    if (until > execution->excused_until) {
        execution->deadline +=
            until - (execution->excused_until > now ? execution->excused_until : now);
        execution->excused_until = until;
    }
    return true;
}

int64_t abandonment_deadline(const struct machine *machine)
{
    const struct execution *execution = &machine->execution;
    int64_t first = 0;

    for (int i = 0; i < execution->withheld_count; i++)
        if (!first || execution->withheld[i].until < first)
            first = execution->withheld[i].until;
    return first;
}

void abandonment_on_time(struct machine *machine)
{
    struct execution *execution = &machine->execution;
    char id[24];

    for (int i = execution->withheld_count - 1; i >= 0; i--) {
        struct withheld_answer answer = execution->withheld[i];
        if (answer.until > machine_now(machine))
            continue;
        execution->withheld[i] = execution->withheld[--execution->withheld_count];
        /* This time the code has gone on waiting. */
        if (!map_get(&execution->overdue, id_text(answer.frame_id, id)))
            mark(machine, answer.call, false);
        broker_send_result(machine, answer.frame_id, answer.call);
    }
}

static struct worker_call *find_held(const struct execution *execution, int64_t frame_id)
{
    for (int i = 0; i < execution->held_count; i++)
        if (execution->held[i].id == frame_id)
            return &execution->held[i];
    return NULL;
}

int abandonment_on_frame(struct machine *machine, struct json frame)
{
    struct execution *execution = &machine->execution;
    struct json type = json_get(frame, "type");
    int64_t frame_id = json_int(json_get(frame, "id"), -1);
    bool abandoned = json_is(type, "abandoned"), overdue = json_is(type, "overdue");
    char id[24];
    const struct call *call = map_get(&machine->calls_by_frame, id_text(frame_id, id));
    struct worker_call *held = call ? NULL : find_held(execution, frame_id);

    if (frame_id < 0 || !(abandoned || overdue || json_is(type, "reclaimed")))
        return -1;
    /* A signal can come between a call's getting its id and its being sent. */
    if (!call && !held)
        return 0;
    /* Its time ran out while a person decided. Run again, the step has the reply at once. */
    if (call && (abandoned || overdue) && keeping_froze(machine, call)) {
        execution_drop(machine);
        return 0;
    }
    if ((overdue || (abandoned && !json_true(json_get(frame, "implied")))) &&
        !map_get(&execution->overdue, id)) {
        map_put(&execution->overdue, id, machine);
        for (int i = 0; i < execution->withheld_count; i++)
            if (execution->withheld[i].frame_id == frame_id)
                execution->withheld[i].until = machine_now(machine) + (overdue ? GRACE_MS : 0);
        if (call)
            mark_overdue(machine, call);
    }
    if (held && !overdue)
        held->abandoned = abandoned;
    else if (!overdue)
        mark(machine, call, abandoned);
    abandonment_on_time(machine);
    return 0;
}
