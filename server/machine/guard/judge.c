/*
 * The guard: the one judge of whether a write is sent, answered from a record, held back or put to
 * a person. docs/reference/runs/durability.md has its tables.
 */
#include "server/machine/guard/judge.h"

#include "base/json/fields.h"
#include "base/mem.h"
#include "base/text.h"
#include "server/policy/exchange.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

#define MAX_SENDS 4 /* By one call, of an idempotent write, before a person is asked. */
#define FIRST_RESEND_MS 200
#define MAX_SHOWN_RESULT (64 * KIB)
#define MAX_TOLD 300

/* One judgment. */
struct hearing {
    struct machine *machine;
    struct open_call *open;
    const struct call *call;
    const struct ledger_answer *answer;
    const struct verdict *verdict; /* Of the rules. */
};

static const struct recorded_write *find(const struct hearing *hearing, enum relation relation)
{
    const struct recorded_write *write = &hearing->answer->writes[relation];

    return *write->id ? write : NULL;
}

static struct json arguments_of(const struct recorded_write *write)
{
    return json_get(json_of(&write->request), "arguments");
}

struct json writes_setting(const struct machine *machine)
{
    return json_get(machine->record->guard, "writes");
}

/* NULL for a write of the run's own family. */
static const char *foreign_family(const struct machine *machine, const struct recorded_write *write)
{
    return strcmp(write->family, machine->record->family) != 0 ? write->family : NULL;
}

static void put_differences(struct buf *out, const struct hearing *hearing,
                            const struct recorded_write *write)
{
    identity_put_differences(out, NULL, hearing->call->target, arguments_of(write),
                             hearing->call->arguments);
}

void guard_describe(struct buf *out, const char *key, const struct recorded_write *write)
{
    struct json target = json_get(json_of(&write->request), "target");
    struct json result = json_get(json_of(&write->reply), "result");
    scoped_free char *own_key = identity_own_key(target, arguments_of(write));

    json_open(out, key, '{');
    json_put_str(out, "effect_id", write->id);
    json_put_str(out, "family", write->family);
    json_put_str(out, "run", write->run);
    json_put_int(out, "call", write->call);
    json_put_str(out, "key", own_key ? own_key : write->id);
    json_put_time(out, "sent_at", write->first_sent_at);
    json_put_int(out, "sends", write->sends);
    json_put_str(out, "outcome", write_outcome_names[write->outcome]);
    if (write->deposed_sender)
        json_put_int(out, "may_arrive_from", write->deposed_sender);
    json_put(out, "error", json_get(json_of(&write->reply), "error"));
    if (result.len <= MAX_SHOWN_RESULT)
        json_put(out, "result", result);
    json_put(out, "target", target);
    json_put(out, "arguments", arguments_of(write));
    json_close(out, '}');
}

enum cause {
    CAUSE_UNKNOWN_OUTCOME,
    CAUSE_OTHER_UNKNOWN,
    CAUSE_RESTORED,
    CAUSE_DAMAGED,
    CAUSE_NEAR_MATCH, /* From here on, the wait is for an approval. */
    CAUSE_REWORDED,
    CAUSE_KILLED_STEP,
    CAUSE_KEY_REUSED,
    CAUSE_STOPPED_BEFORE,
    CAUSE_SUPERSEDED,
    CAUSE_UNACCOUNTED,
    CAUSE_NEW_WRITE,
    CAUSE_POLICY,
    CAUSE_TOOL,
    CAUSE_RULE,
};

#define DOUBT "[\"happened\",\"did_not_happen\",\"retry\",\"fail\"]"
#define APPROVAL "[\"approve\",\"reject\"]"
#define APPROVAL_OR_SAME "[\"approve\",\"reject\",\"same\"]"

static const struct {
    const char *name, *decisions, *message;
} causes[] = {
    {"unknown_outcome", DOUBT, "It is not known whether this write took place"},
    {"other_unknown", DOUBT,
     "This write may be an earlier one in other words, and it is not known whether that took "
     "place"},
    {"restored", DOUBT,
     "This run comes from a backup, and may have made this write after the backup was taken."},
    {"damaged_journal", DOUBT,
     "A journal of this run's family is damaged, and may have held this same write."},
    {"near_match", APPROVAL_OR_SAME,
     "This write differs only in its headers from one that was done."},
    {"reworded", APPROVAL_OR_SAME,
     "The earlier write took place, and this one may repeat it in other words."},
    {"killed_step", APPROVAL_OR_SAME,
     "A step that was killed wrote to this target, and this write may repeat it in other words."},
    {"key_reused", APPROVAL, "This write's Idempotency-Key went out before with another request."},
    {"stopped_before", APPROVAL,
     "A person or a rule stopped a write to this target before the run was retried."},
    {"superseded", APPROVAL,
     "A write to this target failed, and the earlier write was made after that, perhaps in its "
     "place."},
    {"unaccounted", APPROVAL_OR_SAME,
     "The earlier write took place and the retry has not made it, so this may be it in other "
     "words."},
    {"new_write", APPROVAL, "This write matches none that the run's family has recorded."},
    {"policy", APPROVAL, "The policy asks for approval of every write."},
    {"tool", APPROVAL, "This tool asks for approval of every call."},
    {"rule", APPROVAL, ""},
};

/* `earlier` and `detail` may be NULL. */
static void ask_person(const struct hearing *hearing, enum cause cause,
                       const struct recorded_write *earlier, const char *detail)
{
    const struct verdict *verdict = hearing->verdict;
    bool by_rule = cause >= CAUSE_NEAR_MATCH && verdict->action == RULE_ASK;
    scoped_free char *message =
        xprintf("%s%s%s%s%s", causes[cause].message, detail ? ": " : "", detail ? detail : "",
                by_rule && cause != CAUSE_RULE ? "\n" : "", by_rule ? verdict->message.data : "");
    const char *decisions = causes[cause].decisions;
    scoped_buf struct buf described = {0}, differences = {0};

    /* A caller is offered its own call, and no other. An imported write has passed no rule. */
    if ((cause == CAUSE_OTHER_UNKNOWN && hearing->open->kind == TOOL_KIND_CALLER) ||
        (cause <= CAUSE_OTHER_UNKNOWN && hearing->answer->imported && !hearing->call->sends))
        decisions = "[\"happened\",\"did_not_happen\",\"fail\"]";
    if (earlier) {
        guard_describe(&described, NULL, earlier);
        if (json_same(json_get(json_of(&earlier->request), "target"), hearing->call->target))
            put_differences(&differences, hearing, earlier);
        else
            buf_puts(&differences, "{}");
    }
    decisions_wait_with(hearing->machine, hearing->call,
                        (struct EVENT_RUN_WAITING_fields){
                            .reason.str = cause < CAUSE_NEAR_MATCH ? "effect_in_doubt" : "approval",
                            .message.str = message,
                            .cause.str = causes[cause].name,
                            .decisions = {decisions, strlen(decisions)},
                            .rules = by_rule ? json_of(&verdict->rules) : (struct json){0},
                            .earlier = json_of(&described),
                            .differences = json_of(&differences)});
}

/* Whether the call's decision was made with this write in view, as it now stands. */
static bool was_shown(const struct call *call, const struct recorded_write *write)
{
    struct json shown = json_get(call->wait, "earlier");

    if (!shown.text)
        return strcmp(call->effect_id, write->id) == 0;
    return json_is(json_get(shown, "effect_id"), write->id) &&
           json_int(json_get(shown, "sends"), 0) == write->sends;
}

static void take_record(const struct hearing *hearing, const struct recorded_write *write)
{
    scoped_buf struct buf earlier = {0}, differences = {0};

    json_open(&earlier, NULL, '{');
    json_put_str(&earlier, "run", write->run);
    json_put_int(&earlier, "call", write->call);
    json_close(&earlier, '}');
    put_differences(&differences, hearing, write);
    effects_finish(hearing->machine, hearing->open,
                   (struct EVENT_CALL_FINISHED_fields){
                       .effect_id.str = write->id,
                       .family.str = foreign_family(hearing->machine, write),
                       .status.str = "succeeded",
                       .outcome.str = "done",
                       .source.str = "journal",
                       .earlier = json_of(&earlier),
                       .differences = json_of(&differences),
                       .result = json_or_null(json_get(json_of(&write->reply), "result"))});
}

/* With part of its digest, so that a run restored from an old backup cannot give one write the key
 * that another had. */
char *guard_new_effect_id(struct machine *machine, struct open_call *open)
{
    const struct identity *identity = effects_identity(machine, open);
    scoped_free char *attempt = xprintf("%s %d", identity->exact, open->call->refusals);
    char digest[DIGEST_SIZE];

    sha256_hex(attempt, strlen(attempt), digest);
    return xprintf("eff%s_%d_%.8s", strchr(machine->record->id, '_'), open->call->number, digest);
}

/* `first` is the write whose request goes out again, or NULL. */
static void send_write(const struct hearing *hearing, const struct recorded_write *first)
{
    struct machine *machine = hearing->machine;
    const struct call *call = hearing->call;
    scoped_free char *id = first ? xstrdup(first->id) : guard_new_effect_id(machine, hearing->open);
    bool to_caller = hearing->open->kind == TOOL_KIND_CALLER;
    scoped_buf struct buf identity = {0};

    identity_write(&identity, effects_identity(machine, hearing->open));
    if (!EMIT(machine, EVENT_CALL_SENT, .step = call->step->number, .call = call->number,
              .effect_id.str = id, .family.str = first ? foreign_family(machine, first) : NULL,
              .resend = first != NULL, .to_caller = to_caller, .identity = json_of(&identity)))
        return;
    if (!to_caller)
        effects_start(machine, hearing->open, id, first ? arguments_of(first) : (struct json){0});
}

static void resolve(const struct hearing *hearing, const struct recorded_write *write,
                    enum write_outcome outcome)
{
    const struct call *call = hearing->call;

    EMIT(hearing->machine, EVENT_WRITE_RESOLVED, .step = call->step->number, .call = call->number,
         .effect_id.str = write->id, .family.str = foreign_family(hearing->machine, write),
         .outcome.str = write_outcome_names[outcome],
         .result = outcome == WRITE_DONE ? json_or_null(json_get(call->decision, "result"))
                                         : (struct json){0});
}

/* The call counts as that write, which a person says took place. */
static void take_as_done(const struct hearing *hearing, const char *id, const char *family)
{
    effects_finish(hearing->machine, hearing->open,
                   (struct EVENT_CALL_FINISHED_fields){
                       .effect_id.str = id,
                       .family.str = family,
                       .status.str = "succeeded",
                       .outcome.str = "done",
                       .result = json_or_null(json_get(hearing->call->decision, "result"))});
}

static void resend(const struct hearing *hearing, const struct recorded_write *write, bool same)
{
    struct machine *machine = hearing->machine;
    const struct call *call = hearing->call;
    struct error err;

    /* The first request may have been another run's, with other grants. */
    if (effects_check_grant(machine, hearing->open, &err) < 0 ||
        (exchange_is_target(call->target) &&
         effects_check_exchange(machine, call, arguments_of(write), &err) < 0))
        ask_person(hearing, same ? CAUSE_UNKNOWN_OUTCOME : CAUSE_OTHER_UNKNOWN, write, err.message);
    else if (same)
        send_write(hearing, write);
    else if (EMIT(machine, EVENT_WRITE_RESENT, .step = call->step->number, .call = call->number,
                  .effect_id.str = write->id, .family.str = foreign_family(machine, write)))
        effects_start(machine, hearing->open, write->id, arguments_of(write));
}

/* A resend under the first key is safe only while the service remembers that key. */
static bool may_resend_unasked(const struct hearing *hearing, const struct recorded_write *write)
{
    const struct write_settings settings = effects_settings(hearing->machine, hearing->open);

    /* It may not have taken place, and since have been made another way. */
    if (!hearing->call->sends && find(hearing, WRITE_SUPERSEDING))
        return false;
    /* A resend passes no rule and no approval, and a file can claim any write. */
    if (!hearing->call->sends && hearing->answer->imported)
        return false;
    /* The service's window has run on while this machine was suspended. */
    int64_t now = MAX(machine_now(hearing->machine), machine_calendar(hearing->machine));
    return settings.idempotent && hearing->call->sends < MAX_SENDS && !hearing->answer->restored &&
           now - write->first_sent_at < settings.window_ms;
}

/* Or NULL. */
static char *explain_doubt(const struct recorded_write *write)
{
    if (write->deposed_sender)
        return xprintf("server %" PRId64 " was cut off while sending it, and it may yet arrive "
                       "until that server is known to have stopped",
                       write->deposed_sender);
    return json_strdup(json_get(json_get(json_of(&write->reply), "error"), "message"));
}

/* `same` says that the call is that write again, and not another to the same place. */
static void judge_doubt(const struct hearing *hearing, const struct recorded_write *write,
                        bool same)
{
    const struct call *call = hearing->call;
    struct json decision = was_shown(call, write) ? call->decision : (struct json){0};
    scoped_free char *cause = explain_doubt(write);

    if (decision_is(decision, "happened") && same)
        take_as_done(hearing, write->id, foreign_family(hearing->machine, write));
    else if (decision_is(decision, "happened"))
        resolve(hearing, write, WRITE_DONE);
    else if (decision_is(decision, "did_not_happen"))
        resolve(hearing, write, WRITE_REFUSED);
    else if (decision_is(decision, "retry"))
        resend(hearing, write, same);
    else if (!same || !may_resend_unasked(hearing, write))
        ask_person(hearing, same ? CAUSE_UNKNOWN_OUTCOME : CAUSE_OTHER_UNKNOWN, write, cause);
    else if (!call->sends || call->finished_at + (FIRST_RESEND_MS << 2 * (call->sends - 1)) <=
                                 machine_now(hearing->machine))
        resend(hearing, write, true);
    else
        hearing->open->not_before = call->finished_at + (FIRST_RESEND_MS << 2 * (call->sends - 1));
}

static void put_start(struct buf *out, struct json value)
{
    scoped_buf struct buf text = {0};

    json_minify(&text, json_or_null(value));
    text_shorten(out, buf_str(&text), text.len, MAX_TOLD);
}

static void warn_of_repeat(const struct hearing *hearing, const struct recorded_write *write)
{
    const struct call *call = hearing->call;
    scoped_buf struct buf message = {0}, arguments = {0};

    json_open(&arguments, NULL, '{');
    broker_put_unbound(&arguments, hearing->machine->record, call->target, arguments_of(write));
    json_close(&arguments, '}');
    buf_puts(&message, "This write to ");
    json_decode(call->target, &message);
    buf_printf(&message,
               " was not sent. It may repeat %s, which took place before an error: ", write->id);
    put_start(&message, json_of(&arguments));
    buf_puts(&message, " gave ");
    put_start(&message, json_get(json_of(&write->reply), "result"));
    buf_puts(&message, ". If it is the same write, use that result. If it is another, make it "
                       "again in the next step, and it will be sent.");
    effects_conclude(hearing->machine, hearing->open, CALL_DENIED, "may_repeat", message.data);
}

/* Why a write that resembles no other must be approved; or -1. */
static int cause_to_approve(const struct hearing *hearing)
{
    const struct machine *machine = hearing->machine;
    /* A caller sees each call before it runs it, so the policy binds it only under `writes`. */
    bool is_callers = hearing->open->kind == TOOL_KIND_CALLER && !machine->record->guard.text;

    if (json_is(writes_setting(machine), "ask") || hearing->answer->others_wrote)
        return CAUSE_NEW_WRITE;
    if (machine->policy.approval >= APPROVAL_WRITES && !is_callers)
        return CAUSE_POLICY;
    return hearing->open->needs_approval ? CAUSE_TOOL : -1;
}

/* Likewise for a retry, which asks only where its family's past gives it a reason. */
static int cause_in_retry(const struct hearing *hearing, const struct recorded_write **earlier)
{
    switch (ledger_retry_objection(hearing->answer)) {
    case OBJECTION_STOPPED:
        return CAUSE_STOPPED_BEFORE;
    case OBJECTION_SUPERSEDED:
        *earlier = find(hearing, WRITE_SUPERSEDING);
        return CAUSE_SUPERSEDED;
    case OBJECTION_UNACCOUNTED:
        *earlier = find(hearing, WRITE_UNACCOUNTED);
        return CAUSE_UNACCOUNTED;
    case OBJECTION_NONE:
        break;
    }
    return cause_to_approve(hearing);
}

/* The write is not the same as any that stands in its way. */
static void judge_new(const struct hearing *hearing)
{
    const struct call *call = hearing->call;
    const struct recorded_write *named = find(hearing, WRITE_NAMED), *earlier = NULL;
    const struct recorded_write *raised = find(hearing, WRITE_OTHER_RAISED);
    bool is_task = !json_present(hearing->machine->record->script);
    bool unrecorded = !call->cleared && (hearing->answer->restored || hearing->answer->incomplete);
    int cause;

    if ((earlier = find(hearing, WRITE_NEAR_FREE)))
        cause = CAUSE_NEAR_MATCH;
    else if (call->doubted.text && named && named->outcome == WRITE_DONE && (earlier = named))
        cause = CAUSE_REWORDED;
    else if ((earlier = find(hearing, WRITE_OTHER_KILLED)))
        cause = CAUSE_KILLED_STEP;
    else if ((earlier = find(hearing, WRITE_SAME_KEY)))
        cause = CAUSE_KEY_REUSED;
    else
        cause = record_in_retry(hearing->machine->record) ? cause_in_retry(hearing, &earlier)
                                                          : cause_to_approve(hearing);
    bool shown = !earlier || was_shown(call, earlier);

    if (hearing->verdict->action == RULE_DENY)
        rules_deny(hearing->machine, hearing->open, hearing->verdict);
    else if (raised && is_task && (!earlier || cause == CAUSE_KEY_REUSED))
        warn_of_repeat(hearing, raised);
    else if (unrecorded)
        ask_person(hearing, hearing->answer->restored ? CAUSE_RESTORED : CAUSE_DAMAGED, NULL, NULL);
    else if (cause >= 0 && !(shown && decision_is(call->decision, "approve")))
        ask_person(hearing, (enum cause)cause, earlier, NULL);
    else if (rules_need_approval(call, hearing->verdict))
        ask_person(hearing, cause >= 0 ? (enum cause)cause : CAUSE_RULE, earlier, NULL);
    else if (rules_count(hearing->machine, hearing->open, hearing->verdict))
        send_write(hearing, NULL);
}

/* The call's own send has no known outcome. Another run may have learnt it since. */
static const struct recorded_write *judge_own(const struct hearing *hearing)
{
    const struct call *call = hearing->call;
    const struct recorded_write *own = find(hearing, WRITE_NAMED);
    /* One write cannot answer two calls that each mean one, as those of two sub-agents do. */
    bool is_owed = hearing->answer->named_is_taken && !call->abandoned;
    /* Its row has gone if it was another family's, and that was deleted. */
    struct recorded_write lost = {.call = call->number,
                                  .request = {(char *)call->request.text, call->request.len}};

    if (!own) {
        memcpy(lost.id, call->effect_id, ID_SIZE);
        memcpy(lost.family, hearing->machine->record->family, ID_SIZE);
        memcpy(lost.run, hearing->machine->record->id, ID_SIZE);
        judge_doubt(hearing, &lost, true);
    } else if (own->in_flight) {
        return own;
    } else if (own->outcome == WRITE_DONE && !is_owed) {
        take_record(hearing, own);
    } else if (own->outcome != WRITE_UNKNOWN) {
        resolve(hearing, own, own->outcome);
    } else {
        judge_doubt(hearing, own, true);
    }
    return NULL;
}

/* Returns the write in flight whose outcome must come first, or NULL. */
static const struct recorded_write *judge(const struct hearing *hearing)
{
    const struct call *call = hearing->call;
    const struct recorded_write *write;

    if (call->status == CALL_UNKNOWN)
        return judge_own(hearing);
    /* The person's word stands, even if another call has taken that record since. */
    if (decision_is(call->decision, "same") && (write = find(hearing, WRITE_NAMED))) {
        take_record(hearing, write);
        return NULL;
    }
    if ((write = find(hearing, WRITE_IN_FLIGHT)))
        return write;
    if ((write = find(hearing, WRITE_SAME_FREE)) || (write = find(hearing, WRITE_SAME_DECLARED)))
        take_record(hearing, write);
    else if (json_is(writes_setting(hearing->machine), "deny"))
        effects_conclude(hearing->machine, hearing->open, CALL_DENIED, "write_denied",
                         "This run may not make new writes");
    else if ((write = find(hearing, WRITE_SAME_UNKNOWN)))
        judge_doubt(hearing, write, true);
    else if ((write = find(hearing, WRITE_OTHER_UNKNOWN)))
        judge_doubt(hearing, write, false);
    else
        judge_new(hearing);
    return NULL;
}

const struct recorded_write *judge_by_ledger(struct machine *machine, struct open_call *open,
                                             const struct ledger_answer *answer)
{
    scoped_verdict struct verdict verdict = {0};

    rules_judge(json_of(&answer->checks), &verdict);
    return judge(&(struct hearing){machine, open, open->call, answer, &verdict});
}

bool judge_by_journal(struct machine *machine, struct open_call *open)
{
    const struct call *call = open->call;
    const struct call *rejected =
        record_find_rejection(machine->record, call->step, effects_identity(machine, open)->exact);

    if (call->status == CALL_UNKNOWN)
        return false;
    if (call->cleared && decision_is(call->decision, "happened") &&
        !json_get(call->wait, "earlier").text) {
        scoped_free char *id = guard_new_effect_id(machine, open);
        rules_count_unchecked(machine, open);
        take_as_done(&(struct hearing){machine, open, call}, id, NULL);
    } else if (rejected) {
        effects_conclude_like(machine, open, rejected);
    }
    return call_settled(call);
}
