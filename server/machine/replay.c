#include "server/machine/internal.h"

#include "base/mem.h"
#include "server/journal/copy.h"

static void finish_replay(struct machine *machine, const struct record *original)
{
    scoped_free char *reason = NULL;

    for (int i = 0; !reason && i < original->step_count; i++)
        if (original->steps[i]->killed)
            reason =
                xprintf("Step %d was stopped before its end, so it cannot be run again; every step "
                        "that could was identical",
                        i + 1);
    EMIT(machine, EVENT_RUN_FINISHED, .status.json = json_get(original->finished, "status"),
         .error.json = json_get(original->finished, "error"),
         .answer = json_get(original->finished, "answer"),
         .work_cut_off = json_true(json_get(original->finished, "work_cut_off")),
         .verdict.str = reason ? "inconclusive" : "identical", .reason.str = reason);
}

/* A replay takes from the original run all that a live run gets from a model or a person. */
void replay_advance(struct machine *machine)
{
    struct record *record = machine->record;
    const struct step *last = record_last_step(record);
    const struct record *original = machine->parts.tape;
    bool between = !last || last->outcome.text;
    const struct step *recorded = record_step(original, record->step_count + between);
    struct copier copier = {record, machine_now(machine)};

    /* It may have been deleted since, and another imported under its id. */
    if (!json_is(json_get(record->replay, "head"),
                 original->events[original->event_count - 1].hash)) {
        machine_fail(machine, 0, "journal_damaged", "%s has changed since this replay of it began",
                     original->id);
        return;
    }
    if (last && between) {
        const struct step *previous = record_step(original, last->number);
        struct difference found = compare_outcome(previous->outcome, last->outcome);
        if (!found.field)
            found = compare_output(previous->outcome, last->outcome);
        if (!found.field)
            found = compare_artifacts(previous->outcome, last->outcome);
        if (found.field) {
            machine_diverge(machine, last->number, &found);
            return;
        }
        copy_observation(&copier, previous);
    }
    bool ended = !recorded || !recorded->outcome.text;
    if (!ended && step_in_state(recorded))
        copy_step_opening(&copier, recorded);
    else if (!ended)
        copy_step(&copier, original, recorded);
    if (copier.err.code)
        machine_fault(machine, copier.err.message);
    else if (ended)
        finish_replay(machine, original);
    else if (step_in_state(recorded))
        execution_advance(machine, record_last_step(record));
}
