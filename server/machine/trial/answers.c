/*
 * How a trial's calls are answered: from its original's, with no write sent and nobody asked.
 * docs/reference/agents/eval.md has the table. Its writes get no effect id, so the ledger never
 * holds one.
 */
#include "server/machine/internal.h"

#include "server/policy/exchange.h"

#include <sys/param.h>

/* Works out from an event which call it used up, so that a recovery comes to the same state. */
static void note_event(struct machine *machine, const struct journal_event *event)
{
    if (event->type != EVENT_CALL_FINISHED && event->type != EVENT_CALL_DELEGATED)
        return;
    const struct call *call = record_call(machine->record, event->call);
    struct json how = json_get(event->data, "trial");
    struct past_call *used =
        recording_named(json_is(how, "repeated") ? &machine->trial.writes : machine->parts.original,
                        json_get(event->data, "earlier"));

    if (used && json_is(how, "stand_in"))
        used->lent = true;
    else if (used)
        used->taken = true;
    if (call->write && (how.text || call_may_have_written(call)))
        recording_add_call(&machine->trial.writes, machine->record, call);
}

static void catch_up(struct machine *machine)
{
    while (machine->trial.noted < machine->record->event_count)
        note_event(machine, &machine->record->events[machine->trial.noted++]);
}

static void put_name(struct buf *out, const struct past_call *past)
{
    if (!past)
        return;
    json_open(out, NULL, '{');
    json_put_str(out, "run", past->run);
    json_put_int(out, "call", past->call->number);
    json_close(out, '}');
}

/* So that the code's clock moves on, as it would have. */
static void put_waited(struct buf *out, int64_t ms)
{
    json_open(out, NULL, '{');
    json_put_int(out, "ms", ms);
    json_close(out, '}');
}

/* The call ends as `past` did. If that is NULL, or has no outcome to give, it raises. */
static void answer(struct machine *machine, struct open_call *open, const char *how,
                   const struct past_call *past)
{
    const struct call *call = open->call, *given = past ? past->call : NULL;
    scoped_buf struct buf name = {0}, differences = {0}, waited = {0};
    struct EVENT_CALL_FINISHED_fields fields = {
        .status.str = "denied", .outcome.str = "refused", .trial.str = past ? how : "withheld"};

    put_name(&name, past);
    fields.earlier = json_of(&name);
    if (given && given->waited.text) {
        bool timed_out = json_is(json_get(given->waited, "woken_by"), "time");
        put_waited(&waited, timed_out ? MAX(waits_length_ms(open), 0)
                                      : json_int(json_get(given->waited, "ms"), 0));
        fields.waited = json_of(&waited);
    }
    if (given && call->write) {
        identity_put_differences(&differences, NULL, call->target, given->arguments,
                                 call->arguments);
        fields.differences = json_of(&differences);
    }
    if (given && call_settled(given) && given->status != CALL_CANCELLED) {
        fields.status.str = call_status_names[given->status];
        fields.source.str = "journal";
        fields.result = json_get(given->outcome, "result");
        fields.error.json = json_get(given->outcome, "error");
    } else if (call->write) {
        fields.error = (struct event_error){"write_denied", "This run may not make new writes"};
    } else {
        fields.error = (struct event_error){
            "rejected", "This call needs a person or the caller, and in a trial nobody is asked"};
    }
    effects_finish(machine, open, fields);
}

/* The next of its like, or the last once all have been used; NULL if there is none. */
static const struct past_call *next_or_last(const struct recording *original,
                                            enum likeness likeness, const struct identity *identity)
{
    const struct past_call *first = recording_first(original, likeness, identity);

    return first ? recording_unused(original, likeness, identity) ?: first->last[likeness] : NULL;
}

bool trial_write_seems_done(const struct call *call)
{
    int status = (int)(json_int(json_get(json_get(call->outcome, "result"), "status"), 0) & 0x3FF);

    return call->status == CALL_SUCCEEDED && json_present(json_get(call->outcome, "trial")) &&
           (!exchange_is_target(call->target) ||
            write_outcome_of_status(status, true) == WRITE_DONE);
}

/* A write of the trial whose record would answer this one, were they live; or NULL. */
static const struct past_call *find_repeated(struct machine *machine, struct open_call *open,
                                             const struct identity *identity)
{
    const struct recording *own = &machine->trial.writes;

    for (const struct past_call *past =
             recording_first(own, LIKE_DECLARED, effects_identity(machine, open));
         past; past = past->next[LIKE_DECLARED])
        if (past->call->write_outcome == WRITE_DONE || trial_write_seems_done(past->call))
            return past;
    for (const struct past_call *past = recording_first(own, LIKE_EXACT, identity); past;
         past = past->next[LIKE_EXACT])
        if (!past->taken && call_freedom(machine->record, past->call) != HELD)
            return past;
    return NULL;
}

void trial_answer_write(struct machine *machine, struct open_call *open)
{
    const struct recording *original = machine->parts.original;
    const struct identity identity = recording_identity(open->call);

    catch_up(machine);
    const struct past_call *same = recording_unused(original, LIKE_EXACT, &identity);
    const struct past_call *repeated = same ? NULL : find_repeated(machine, open, &identity);
    if (same)
        answer(machine, open, "recorded", same);
    else if (repeated)
        answer(machine, open, "repeated", repeated);
    else /* With a likely result the code goes on, and shows its later writes too. */
        answer(machine, open, "stand_in", next_or_last(original, LIKE_PLACE, &identity));
}

bool trial_answer_read(struct machine *machine, struct open_call *open)
{
    const struct recording *original = machine->parts.original;
    const struct identity identity = recording_identity(open->call);

    catch_up(machine);
    const struct past_call *same = next_or_last(original, LIKE_EXACT, &identity);
    if (same)
        answer(machine, open, "recorded", same);
    else if (open->kind == TOOL_KIND_QUESTION)
        answer(machine, open, "stand_in", next_or_last(original, LIKE_PLACE, &identity));
    /* Code that nobody has approved reaches nothing outside its sandbox. */
    else if (open->kind == TOOL_KIND_CALLER || open->needs_approval ||
             machine->policy.approval == APPROVAL_EVERY_STEP)
        trial_withhold(machine, open);
    return call_settled(open->call);
}

void trial_answer_wait(struct machine *machine, struct open_call *open)
{
    const struct identity identity = recording_identity(open->call);
    const struct past_call *past = recording_first(machine->parts.original, LIKE_PLACE, &identity);
    struct json name = json_get(open->call->arguments, "name");
    scoped_buf struct buf waited = {0};

    catch_up(machine);
    /* Each of the original's once, in order, however long this one would wait. */
    while (past && (past->taken || !past->call->waited.text ||
                    !json_same(json_get(past->call->arguments, "name"), name)))
        past = past->next[LIKE_PLACE];
    if (past || waits_length_ms(open) < 0) {
        answer(machine, open, "recorded", past);
        return;
    }
    put_waited(&waited, waits_length_ms(open));
    effects_finish(machine, open,
                   (struct EVENT_CALL_FINISHED_fields){.status.str = "succeeded",
                                                       .trial.str = "stand_in",
                                                       .waited = json_of(&waited),
                                                       .result = JSON_LITERAL("null")});
}

void trial_withhold(struct machine *machine, struct open_call *open)
{
    answer(machine, open, NULL, NULL);
}

void trial_delegate(struct machine *machine, struct open_call *open, const char *run)
{
    const struct recording *original = machine->parts.original;
    const struct identity identity = recording_identity(open->call);
    scoped_buf struct buf name = {0};

    catch_up(machine);
    const struct past_call *past = recording_unused(original, LIKE_EXACT, &identity)
                                       ?: next_or_last(original, LIKE_PLACE, &identity);
    put_name(&name, past);
    EMIT(machine, EVENT_CALL_DELEGATED, .step = open->call->step->number,
         .call = open->call->number, .child.str = run, .earlier = json_of(&name),
         .original.str = past && *past->call->sub_agent ? past->call->sub_agent : NULL);
}
