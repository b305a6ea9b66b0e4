/* A woken run has only outlines of its reads' large results. They are fetched if their step runs
 * again, which a checkpoint usually spares it. */
#include "server/machine/internal.h"

#include "base/mem.h"

#define RETRY_MS 500

bool large_results_ready(struct machine *machine, const struct step *step)
{
    scoped_buf struct buf outlines = {0};

    if (machine->large_results.step || machine->large_results.retry_at)
        return false;
    for (int i = 0; i < step->call_count; i++) {
        const struct call *call = machine->record->calls[step->first_call + i];
        if (!call->outlined)
            continue;
        if (!outlines.len)
            json_open(&outlines, NULL, '{');
        scoped_free char *number = xprintf("%d", call->number);
        json_put(&outlines, number, call->outcome);
    }
    if (!outlines.len)
        return true;
    json_close(&outlines, '}');
    machine->large_results.step = step;
    machine_queue_command(machine, COMMAND_RESULTS_READ, &outlines);
    return false;
}

int64_t large_results_deadline(const struct machine *machine)
{
    return machine->active ? machine->large_results.retry_at : 0;
}

void large_results_on_time(struct machine *machine)
{
    if (machine->large_results.retry_at <= machine_now(machine))
        machine->large_results.retry_at = 0;
}

void machine_on_results(struct machine *machine, struct json outcomes, const struct error *err)
{
    const struct step *step = machine->large_results.step;

    machine->large_results.step = NULL;
    /* Other threads may be reading a record that has ended. */
    if (!step || record_ended(machine->record))
        return;
    if (err && error_is_ours(err))
        machine->large_results.retry_at = machine_now(machine) + RETRY_MS;
    else if (err)
        machine_fail(machine, step->number, err->code, "%s", err->message);
    else
        record_fill_outlines(machine->record, step, outcomes);
    machine_advance(machine);
}
