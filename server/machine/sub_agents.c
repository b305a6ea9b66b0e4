#include "server/machine/internal.h"

#include "base/mem.h"

#include <sys/param.h>

bool sub_agents_may_begin(const struct machine *machine, const struct call *call)
{
    /* Each may spend all that is left, so under a budget they take turns. */
    bool budget = policy_limits_cost(&machine->policy) || policy_limits_tokens(&machine->policy);
    const struct open_call *open;

    /* A retry waits for the attempt that the code gave up on, whose records are then free. */
    TAILQ_FOREACH (open, &machine->open_calls, link)
        if (*open->call->sub_agent &&
            (budget || (open->call->abandoned && json_same(open->call->target, call->target))))
            return false;
    return true;
}

void sub_agents_begin(struct machine *machine, struct open_call *open)
{
    char run[ID_SIZE];

    id_new("run", run);
    if (machine->record->trial.text)
        trial_delegate(machine, open, run);
    else
        EMIT(machine, EVENT_CALL_DELEGATED, .step = open->call->step->number,
             .call = open->call->number, .child.str = run);
}

void sub_agents_advance(struct machine *machine, struct open_call *open)
{
    const struct step *step = open->call->step;
    bool is_unwanted =
        step->outcome.text || step->number == machine->interrupted_step || machine->fault;
    /* The call stays open until the sub-agent has ended, so that no crash can leave it running. */
    enum command_type order = is_unwanted ? COMMAND_SUB_AGENT_CANCEL : COMMAND_SUB_AGENT_START;
    const struct mail *interrupt = machine->record->mailbox.interrupt;

    /* An order brings with it the messages that interrupt. */
    if (open->sub_agent_order != order || (interrupt && interrupt->seq != open->interrupt.seq))
        machine_queue_command(machine, order, NULL)->call = open->call;
    open->sub_agent_order = order;
    open->interrupt.seq = interrupt ? interrupt->seq : 0;
}

/* A step that runs again gets back to its sub-agents' calls, and its other threads get their turn,
 * since a sub-agent may be waiting for what they do. */
static void park(struct machine *machine, bool step_goes_on)
{
    const struct execution *execution = &machine->execution;
    struct parking *parking = &machine->execution.parking;
    int64_t rerun_ms = 0;

    if (step_goes_on && !execution_is_live(execution) && !parking->is_catching_up)
        return;
    bool busy = step_goes_on && parking->has_threads && !parking->is_catching_up;
    if (parking->is_catching_up) {
        if ((parking->has_threads || execution->unmade) && !parking_may_park(machine))
            return;
        parking_hold_clock(machine, false);
        rerun_ms = MIN(MAX(machine_active_ms(machine) - machine->waking.active_ms, 0), INT32_MAX);
    }
    EMIT(machine, EVENT_RUN_PARKED, .wake_at = parking_first_end(machine), .busy = busy,
         .rerun_ms = rerun_ms);
    parking_refund(machine, rerun_ms);
    parking->is_catching_up = false;
    machine->active = false;
}

void sub_agents_park(struct machine *machine)
{
    const struct record *record = machine->record;
    struct open_call *open;
    int sub_agents = 0, others = 0;
    bool step_goes_on = false;

    TAILQ_FOREACH (open, &machine->open_calls, link) {
        step_goes_on |= !open->call->step->outcome.text;
        if (*open->call->sub_agent)
            sub_agents++;
        else if (open->kind != TOOL_KIND_AGENT && !waits_blocks(machine, open))
            others++;
    }
    bool blocked = sub_agents && !others;
    if (record->stopping.text)
        return;
    if (blocked && machine->active)
        park(machine, step_goes_on);
    if (!record->parked)
        return;
    if (!blocked || (step_goes_on && record->threads_busy && !machine->execution.step))
        EMIT(machine, EVENT_RUN_SUSPENDED);
    /* A change of the ceiling moves the end of the run's lifetime. */
    else if (parking_first_end(machine) != record->parked_until)
        EMIT(machine, EVENT_RUN_PARKED, .wake_at = parking_first_end(machine),
             .busy = record->threads_busy);
}

bool sub_agents_pending(const struct machine *machine)
{
    const struct open_call *open;

    TAILQ_FOREACH (open, &machine->open_calls, link)
        if (*open->call->sub_agent)
            return true;
    return false;
}

void machine_on_sub_agent_ended(struct machine *machine, struct json report)
{
    struct open_call *open;

    TAILQ_FOREACH (open, &machine->open_calls, link) {
        if (!*open->call->sub_agent || !json_is(json_get(report, "child"), open->call->sub_agent))
            continue;
        struct buf data = EVENT_OPEN(EVENT_CALL_FINISHED, .step = open->call->step->number,
                                     .call = open->call->number, .source.str = "live");
        json_put_members(&data, report, NULL);
        machine_emit(machine, EVENT_CALL_FINISHED, &data);
        /* Code that was told of the failure would retry. */
        if (json_is(json_get(json_get(report, "error"), "code"), "journal_damaged"))
            machine_fail(machine, open->call->step->number, "journal_damaged",
                         "The sub-agent %s met a damaged journal, so it is not known what it wrote",
                         open->call->sub_agent);
        else if (json_true(json_get(report, "in_doubt")))
            machine_fail(machine, open->call->step->number, "effect_in_doubt",
                         "It is not known whether a write of the sub-agent %s took place",
                         open->call->sub_agent);
    }
    machine_advance(machine);
}
