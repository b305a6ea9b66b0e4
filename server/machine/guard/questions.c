/*
 * The guard's questions to the ledger. Each judgment rests on a fresh answer, and the ledger is
 * locked until the events that follow from it are durable.
 */
#include "server/machine/guard/judge.h"

#include "base/mem.h"

#include <stdio.h>
#include <string.h>

#define LEDGER_RETRY_MS 200

/* `awaited` is a write in flight whose end must come before the answer, or NULL. */
static void ask_ledger(struct machine *machine, struct open_call *open,
                       const struct recorded_write *awaited)
{
    const struct record *record = machine->record;
    const struct call *call = open->call;
    struct machine_command *command = machine_queue_command(machine, COMMAND_LEDGER_ASK, NULL);
    struct ledger_question *question = command->question = xalloc(sizeof(*question));
    const struct identity *identity = effects_identity(machine, open);
    const struct step *warned = map_get(&record->warned_steps, identity->place);

    *question = (struct ledger_question){
        .serial = ++machine->ledger.serial,
        .call = call->number,
        .of_read = !call->write,
        .ancestors = record->ancestors,
        .in_fork = record->in_fork,
        .in_retry = record_in_retry(record),
        .asks_for_others = record->guard.text && !record_in_retry(record) &&
                           !json_present(writes_setting(machine)),
        .target = call->target,
        .identity = *identity,
        .project_scope = effects_settings(machine, open).project_scope && *identity->declared,
        .spares_copied_kills = json_is(writes_setting(machine), "live"),
        .warned_step = warned ? warned->number : 0,
    };
    memcpy(question->run, record->id, ID_SIZE);
    memcpy(question->family, record->family, ID_SIZE);
    record_line(record, question->line);
    struct json named = call->status == CALL_UNKNOWN          ? call->outcome
                        : decision_is(call->decision, "same") ? json_get(call->wait, "earlier")
                                                              : call->doubted;
    json_copy(json_get(named, "effect_id"), question->named, ID_SIZE);
    if (!*json_copy(json_get(named, "family"), question->named_family, ID_SIZE))
        memcpy(question->named_family, record->family, ID_SIZE);
    snprintf(question->awaited, ID_SIZE, "%s", awaited ? awaited->id : "");
    /* The call's own request need not be durable yet, and so shares a commit with its send. */
    command->after = machine->ledger.asked_after = machine->ledger.changed_at;
    rules_put_checks(&command->data, machine, call);
    question->checks = json_of(&command->data);
    /* What its run has seen and sent must be. */
    if (rule_checks_have(question->checks, "values"))
        command->after = record->event_count;
    machine->ledger.asker = call;
}

static bool is_too_soon(const struct machine *machine, struct open_call *open)
{
    if (open->not_before <= machine_now(machine))
        open->not_before = 0;
    return open->not_before != 0;
}

const struct ledger_answer *guard_consult(struct machine *machine, struct open_call *open)
{
    const struct ledger_answer *answer = machine->ledger.answer;
    const struct call *asker = machine->ledger.asker;

    if (is_too_soon(machine, open))
        return NULL;
    /* Writes take turns already. A read and another call must not end each other's questions. */
    if (asker && asker != open->call && !(asker->write && open->call->write) &&
        !call_settled(asker)) {
        machine->ledger.contended = true;
    } else if (!asker || asker != open->call ||
               (answer && machine->ledger.asked_after != machine->ledger.changed_at)) {
        machine->ledger.answer = NULL;
        ask_ledger(machine, open, NULL);
    } else if (answer) {
        machine->ledger.answer = NULL;
        machine->ledger.asker = NULL;
        return answer;
    }
    return NULL;
}

void guard_advance(struct machine *machine, struct open_call *open)
{
    /* A trial sends nothing and holds no record, so the ledger has nothing to say to it. */
    if (machine->record->trial.text) {
        trial_answer_write(machine, open);
        return;
    }
    if (is_too_soon(machine, open) || judge_by_journal(machine, open))
        return;
    const struct ledger_answer *answer = guard_consult(machine, open);
    if (!answer)
        return;
    const struct recorded_write *awaited = judge_by_ledger(machine, open, answer);
    if (awaited)
        ask_ledger(machine, open, awaited);
    else
        machine_queue_command(machine, COMMAND_LEDGER_RELEASE, NULL);
}

void machine_on_ledger(struct machine *machine, const struct ledger_answer *answer,
                       const struct error *err)
{
    const struct call *asker = machine->ledger.asker;
    struct open_call *open = asker ? effects_find(machine, asker) : NULL;

    if (!asker || answer->serial != machine->ledger.serial)
        return;
    /* A call that has ended meanwhile needs no answer, so a failure to get one is no matter. */
    if (err && open && error_is_ours(err))
        open->not_before = machine_now(machine) + LEDGER_RETRY_MS;
    else if (err && open)
        machine_fail(machine, asker->step->number, err->code, "%s", err->message);
    machine->ledger.answer = err ? NULL : answer;
    machine_advance(machine);
    /* The call has ended, or cannot go on now. */
    if (machine->ledger.asker && answer->serial == machine->ledger.serial) {
        machine->ledger.asker = NULL;
        machine_queue_command(machine, COMMAND_LEDGER_RELEASE, NULL);
    }
    machine->ledger.answer = NULL;
    if (machine->ledger.contended && !machine->ledger.asker) {
        machine->ledger.contended = false;
        machine_advance(machine);
    }
}
