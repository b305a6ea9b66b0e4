#include "server/machine/internal.h"

#include "base/json/fields.h"
#include "base/mem.h"
#include "server/journal/copy.h"

static void finish_replay(struct machine *machine)
{
    const struct record *tape = machine->parts.tape;
    struct buf data = event_begin(0);

    json_put_members(&data, tape->finished,
                     FIELDS("author", "usage", "verdict", "reason", "first_difference"));
    json_put_str(&data, "verdict", tape->killed_steps ? "inconclusive" : "identical");
    for (int i = 0; i < tape->step_count; i++) {
        if (tape->steps[i]->killed) {
            scoped_free char *reason =
                xprintf("Step %d was stopped before its end, so it cannot be run again; every step "
                        "that could was identical",
                        i + 1);
            json_put_str(&data, "reason", reason);
            break;
        }
    }
    machine_emit(machine, EVENT_RUN_FINISHED, &data);
}

/* A replay takes from its tape all that a live run gets from a model or a person. */
void replay_advance(struct machine *machine)
{
    struct record *record = machine->record;
    const struct step *last = record_last_step(record);
    const struct record *tape = machine->parts.tape;
    bool between = !last || last->outcome.text;
    const struct step *recorded = record_step(tape, record->step_count + between);
    int64_t now = machine_now(machine);

    if (last && between) {
        const struct step *twin = record_step(tape, last->number);
        struct difference found = compare_outcome(twin->outcome, last->outcome);
        if (!found.field)
            found = compare_output(twin->outcome, last->outcome);
        if (!found.field)
            found = compare_artifacts(twin->outcome, last->outcome);
        if (found.field) {
            machine_diverge(machine, last->number, &found);
            return;
        }
        copy_observation(record, twin, now);
    }
    if (!recorded || !recorded->outcome.text) {
        finish_replay(machine);
    } else if (!step_in_state(recorded)) {
        copy_step(record, tape, recorded, now);
    } else {
        copy_step_opening(record, recorded, now);
        execution_advance(machine, record_last_step(record));
    }
}
