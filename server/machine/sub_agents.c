#include "server/machine/internal.h"

#include "base/mem.h"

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
    /* The call stays open until the sub-agent has ended, so that no crash can leave it running. */
    enum command_type order = open->call->step->outcome.text || machine->fault
                                  ? COMMAND_SUB_AGENT_CANCEL
                                  : COMMAND_SUB_AGENT_START;

    if (open->sub_agent_order != order)
        machine_queue_command(machine, order, NULL)->call = open->call;
    open->sub_agent_order = order;
}

void sub_agents_park(struct machine *machine)
{
    const struct record *record = machine->record;
    struct open_call *open;
    int sub_agents = 0, others = 0;

    TAILQ_FOREACH (open, &machine->open_calls, link) {
        if (*open->call->sub_agent)
            sub_agents++;
        else if (open->kind != TOOL_KIND_AGENT && !waits_blocks(machine, open))
            others++;
    }
    bool blocked = sub_agents && !others;
    int64_t wake_at = parking_first_end(machine);
    /* A change of the ceiling moves the end of the run's lifetime. */
    bool has_moved = record->parked && wake_at != record->parked_until;
    if (record->stopping.text || (blocked ? !machine->active && !has_moved : !record->parked))
        return;
    if (blocked)
        EMIT(machine, EVENT_RUN_PARKED, .wake_at = wake_at);
    else
        EMIT(machine, EVENT_RUN_SUSPENDED);
    machine->active = false;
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
