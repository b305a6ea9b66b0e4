/* Applying rules to a call. A write's are checked with the guard's question to the ledger. */
#include "server/machine/internal.h"

#include "base/json/fields.h"
#include "base/mem.h"

void rules_put_checks(struct buf *out, const struct machine *machine, const struct call *call)
{
    const struct catalog *catalog = machine->parts.catalog;
    const struct record *record = machine->record;
    const struct rule_lists lists = {catalog->rules, catalog->project_rules,
                                     json_get(record->agent, "rules")};

    if (lists.configuration.text || lists.project.text || lists.agent.text)
        rules_select(out, &lists, catalog_toolset(catalog),
                     &(struct ruled_call){call->target, call->arguments,
                                          broker_tool(machine, call->target), record->subject,
                                          machine_now(machine)});
}

/* An approval covers only the rules that its reviewer was shown. */
bool rules_need_approval(const struct call *call, const struct verdict *verdict)
{
    json_each (name, json_of(&verdict->rules)) {
        bool shown = false;
        json_each (other, json_get(call->wait, "rules"))
            shown |= json_same(name, other);
        if (!shown || !decision_is(call->decision, "approve"))
            return true;
    }
    return false;
}

void rules_deny(struct machine *machine, struct open_call *open, const struct verdict *verdict)
{
    effects_finish(
        machine, open,
        (struct EVENT_CALL_FINISHED_fields){.status.str = "denied",
                                            .outcome.str = "refused",
                                            .error = {RULE_DENIED, verdict->message.data},
                                            .rules = json_of(&verdict->rules)});
}

bool rules_count(struct machine *machine, struct open_call *open, const struct verdict *verdict)
{
    const struct call *call = open->call;

    if (!verdict->amounts.len)
        return true;
    scoped_free char *id = call->write ? guard_new_effect_id(machine, open) : NULL;
    return EMIT(machine, EVENT_CALL_COUNTED, .step = call->step->number, .call = call->number,
                .effect_id.str = id, .amounts = json_of(&verdict->amounts));
}

void rules_count_unchecked(struct machine *machine, struct open_call *open)
{
    scoped_buf struct buf checks = {0}, unspared = {0};
    scoped_verdict struct verdict verdict = {0};

    rules_put_checks(&checks, machine, open->call);
    json_open(&unspared, NULL, '[');
    json_each (check, json_of(&checks))
        json_put_except(&unspared, NULL, check, FIELDS("values"));
    json_close(&unspared, ']');
    rules_judge(json_of(&unspared), &verdict);
    rules_count(machine, open, &verdict);
}

static bool judge_read(struct machine *machine, struct open_call *open, struct json checks)
{
    const struct call *call = open->call;
    scoped_verdict struct verdict verdict = {0};

    rules_judge(checks, &verdict);
    if (verdict.action == RULE_DENY)
        rules_deny(machine, open, &verdict);
    else if (rules_need_approval(call, &verdict) && machine->record->trial.text)
        trial_withhold(machine, open);
    else if (rules_need_approval(call, &verdict))
        decisions_wait_with(machine, call,
                            (struct EVENT_RUN_WAITING_fields){.reason.str = "approval",
                                                              .message.buf = &verdict.message,
                                                              .cause.str = "rule",
                                                              .rules = json_of(&verdict.rules)});
    else if (open->needs_approval && !decision_is(call->decision, "approve"))
        decisions_wait(machine, "approval", call, "This tool asks for approval of every call.");
    else
        return rules_count(machine, open, &verdict);
    return false;
}

bool rules_admit_read(struct machine *machine, struct open_call *open)
{
    scoped_buf struct buf checks = {0};

    /* It was admitted, and is being sent again. */
    if (open->call->counted)
        return true;
    if (!open->consults) {
        rules_put_checks(&checks, machine, open->call);
        open->consults = rule_checks_have(json_of(&checks), "counter") ||
                         rule_checks_have(json_of(&checks), "values");
    }
    if (!open->consults)
        return judge_read(machine, open, json_of(&checks));
    const struct ledger_answer *answer = guard_consult(machine, open);
    if (!answer)
        return false;
    bool admitted = judge_read(machine, open, json_of(&answer->checks));
    machine_queue_command(machine, COMMAND_LEDGER_RELEASE, NULL);
    return admitted;
}
