#include "server/machine/internal.h"

#include "base/json/fields.h"
#include "base/mem.h"

#include <inttypes.h>
#include <string.h>

#define MAX_COMMENT (16 * KIB)
#define MAX_CLAIM 255

void decisions_wait_with(struct machine *machine, const struct call *call,
                         struct EVENT_RUN_WAITING_fields fields)
{
    const struct record *record = machine->record;
    scoped_free char *id =
        xprintf("wait%s_%" PRId64, strchr(record->id, '_'), record->event_count + 1);

    if (record->trial.text && strcmp(fields.reason.str, "outage") != 0) {
        machine_fault(machine, "a trial came to wait for something other than its model");
        return;
    }
    fields.step = fields.step ?: record->step_count + (strcmp(fields.reason.str, "next_step") == 0);
    fields.id.str = id;
    fields.call = call ? call->number : 0;
    if (!fields.expires_at && strcmp(fields.reason.str, "effect_in_doubt") != 0)
        fields.expires_at =
            machine_calendar(machine) + (int64_t)(machine->policy.approval_expiry_seconds * 1000);
    struct buf data = EVENT_RUN_WAITING_open(&fields);
    machine_emit(machine, EVENT_RUN_WAITING, &data);
    machine->active = false;
}

void decisions_wait(struct machine *machine, const char *reason, const struct call *call,
                    const char *message)
{
    decisions_wait_with(
        machine, call,
        (struct EVENT_RUN_WAITING_fields){.reason.str = reason, .message.str = message});
}

void decisions_resolve(struct machine *machine)
{
    EMIT(machine, EVENT_RUN_DECIDED, .step = machine->record->step_count,
         .id.json = json_get(machine->record->waiting, "id"), .decision.str = "resolved");
}

void machine_on_resolved(struct machine *machine, const char *wait)
{
    if (json_is(json_get(machine->record->waiting, "id"), wait))
        decisions_resolve(machine);
    machine_advance(machine);
}

int64_t decisions_expiry(const struct record *record)
{
    return json_int(json_get(record->waiting, "expires_at"), 0);
}

bool decisions_expired(const struct machine *machine)
{
    int64_t expiry = decisions_expiry(machine->record);

    return expiry && expiry <= machine_calendar(machine);
}

void decisions_expire(struct machine *machine)
{
    /* In an outage the server may have been down too, so the model has a last try. */
    if (record_need(machine->record) != NEEDS_DECISION)
        decisions_resolve(machine);
    else
        EMIT(machine, EVENT_RUN_DECIDED, .step = machine->record->step_count,
             .id.json = json_get(machine->record->waiting, "id"), .decision.str = "reject",
             .expired = true);
}

bool decision_is(struct json decision, const char *word)
{
    return json_is(json_get(decision, "decision"), word);
}

char *decision_rejection(struct json decision, const char *what)
{
    scoped_free char *comment = json_strdup(json_get(decision, "comment"));

    if (json_true(json_get(decision, "expired")))
        return xprintf("%s was rejected, because nobody decided on it in time", what);
    return xprintf("%s was rejected by a reviewer%s%s", what, comment ? ": " : "",
                   comment ? comment : "");
}

static const struct choice {
    const char *reason, *decision;
    const char *field; /* The one member besides "comment" that may go with it, or NULL. */
    bool required;
    bool by_caller;  /* The run's caller may decide it, with no right to review. */
    bool if_offered; /* Only where the wait lists it. */
} choices[] = {
    {"approval", "approve", "code"},
    {"approval", "reject"},
    {"approval", "same", .if_offered = true},
    {"effect_in_doubt", "happened", "result"},
    {"effect_in_doubt", "did_not_happen"},
    {"effect_in_doubt", "retry"},
    {"effect_in_doubt", "fail"},
    {"credential", "renew", .by_caller = true},
    {"credential", "reject"},
    {"question", "answer", "answer", true},
    {"question", "reject"},
    {"call", "answer", "answer", .by_caller = true},
    {"call", "raise", "error", true, .by_caller = true},
    {"call", "claim", "claim", true, .by_caller = true, .if_offered = true},
    {"call", "unknown", "error", true, .by_caller = true, .if_offered = true},
    {"next_step", "run", "code", true, .by_caller = true},
    {"next_step", "finish", "answer", .by_caller = true},
};

static bool is_offered(const struct choice *choice, struct json waiting)
{
    struct json listed = json_get(waiting, "decisions");

    if (!json_is(json_get(waiting, "reason"), choice->reason))
        return false;
    json_each (decision, listed)
        if (json_is(decision, choice->decision))
            return true;
    return !listed.text && !choice->if_offered;
}

/* A doubt that states no cause is about the call's own send. */
static void describe_own_doubt(struct buf *out, const struct record *record,
                               const struct call *call)
{
    struct recorded_write own = {.call = call->number,
                                 .sends = call->sends,
                                 .request = {(char *)call->request.text, call->request.len},
                                 .reply = {(char *)call->outcome.text, call->outcome.len}};

    memcpy(own.id, call->effect_id, ID_SIZE);
    memcpy(own.family, record->family, ID_SIZE);
    memcpy(own.run, record->id, ID_SIZE);
    for (int64_t i = call->request_seq; i < record->event_count && !own.first_sent_at; i++)
        if (record->events[i].type == EVENT_CALL_SENT && record->events[i].call == call->number)
            own.first_sent_at = record->events[i].at;
    json_put_str(out, "cause", "unknown_outcome");
    guard_describe(out, "earlier", &own);
    json_put(out, "differences", JSON_LITERAL("{}"));
}

void decisions_describe(struct buf *out, const struct record *record)
{
    const struct call *call = record_awaited_call(record);
    struct json waiting = record->waiting;

    json_put_str(out, "needs", wait_need_names[record_need(record)]);
    json_put_optional(out, "signals", json_get(waiting, "signals"));
    json_open(out, "decisions", '[');
    for (const struct choice *choice = choices; choice < choices + countof(choices); choice++)
        if (is_offered(choice, waiting))
            json_put_str(out, NULL, choice->decision);
    json_close(out, ']');
    json_put_optional(out, "credentials", json_get(waiting, "credentials"));
    if (json_get(waiting, "cause").text)
        for (const char *const *key = FIELDS("cause", "rules", "earlier", "differences"); *key;
             key++)
            json_put_optional(out, *key, json_get(waiting, *key));
    else if (call && json_is(json_get(waiting, "reason"), "effect_in_doubt"))
        describe_own_doubt(out, record, call);
}

static const struct choice *find_choice(const struct record *record, struct json body,
                                        struct error *err)
{
    scoped_buf struct buf offered = {0};

    for (const struct choice *choice = choices; choice < choices + countof(choices); choice++) {
        if (!is_offered(choice, record->waiting))
            continue;
        if (decision_is(body, choice->decision))
            return choice;
        buf_printf(&offered, "%s%s", offered.len ? ", " : "", choice->decision);
    }
    error_field(err, "invalid_field", "", "decision", "expected one of: %s", buf_str(&offered));
    return NULL;
}

static int check_decision(const struct record *record, struct json body, struct error *err)
{
    static const char *const fields[] = {"code", "result", "answer", "error", "claim"};
    struct json comment = {0}, text = {0};

    if (field_require(body, "", "decision", err) < 0 ||
        field_get(body, "", "comment", JSON_STRING, &comment, err) < 0 ||
        field_get(body, "", "code", JSON_STRING, &text, err) < 0 ||
        field_get(body, "", "claim", JSON_STRING, &text, err) < 0 ||
        field_get(body, "", "error", JSON_STRING, &text, err) < 0)
        return -1;
    const struct choice *choice = find_choice(record, body, err);
    if (!choice || (choice->required && field_require(body, "", choice->field, err) < 0))
        return -1;
    if (comment.len > MAX_COMMENT)
        return error_field(err, "invalid_field", "", "comment", "is longer than %zu KiB",
                           MAX_COMMENT / KIB);
    if (json_present(json_get(body, "code")) && record_awaited_call(record))
        return error_field(err, "invalid_field", "", "code",
                           "goes only with a step, not with a call");
    for (size_t i = 0; i < countof(fields); i++)
        if (json_present(json_get(body, fields[i])) &&
            (!choice->field || strcmp(fields[i], choice->field) != 0))
            return error_field(err, "invalid_field", "", fields[i], "does not go with \"%s\"",
                               choice->decision);
    return 0;
}

/* A caller's decision that names an earlier wait passes too, to be told that it is stale. */
static bool needs_review(const struct record *record, struct json body, bool stale)
{
    for (const struct choice *choice = choices; choice < choices + countof(choices); choice++)
        if (choice->by_caller && (json_is(json_get(record->waiting, "reason"), choice->reason) ||
                                  (stale && decision_is(body, choice->decision))))
            return false;
    return true;
}

/* A backup does not know of a claim that was made after it. */
static bool may_lack_claim(const struct machine *machine, const struct call *call)
{
    struct json wait = machine->parts.restored_wait;

    return wait.text && !call->cleared && json_same(wait, json_get(machine->record->waiting, "id"));
}

/* The first claim on a send wins. It may be repeated, since its reply can be lost. */
static int take_claim(struct machine *machine, struct json claim, const char *author,
                      struct error *err)
{
    const struct call *call = record_awaited_call(machine->record);

    if (claim.len > MAX_CLAIM + strlen("\"\""))
        return error_field(err, "invalid_field", "", "claim", "is longer than %d bytes", MAX_CLAIM);
    if (call->claim.text ? !json_same(call->claim, claim) : may_lack_claim(machine, call))
        return error_set(err, ERR_CONFLICT, "already_claimed",
                         "another attempt may have begun this write");
    if (call->claim.text || EMIT(machine, EVENT_CALL_CLAIMED, .step = call->step->number,
                                 .call = call->number, .claim.json = claim, .author.str = author))
        return 0;
    return error_set(err, ERR_INTERNAL, "internal_error", "%s", machine->fault);
}

int machine_decide(struct machine *machine, struct json body, const char *author, bool may_review,
                   struct error *err)
{
    const struct record *record = machine->record;
    scoped_free char *id = json_strdup(json_get(body, "id"));

    /* An approval that comes after its time, but before the timer, is late too. */
    if (decisions_expired(machine))
        machine_on_time(machine);
    bool stale = !id || !json_is(json_get(record->waiting, "id"), id);
    if (!may_review && needs_review(record, body, stale))
        return error_set(err, ERR_FORBIDDEN, "forbidden",
                         "this decision needs the scope review, which this key lacks; the scope "
                         "run decides only next_step, call and credential");
    if (fields_check(
            body, "",
            FIELDS("id", "decision", "comment", "code", "result", "answer", "error", "claim"),
            err) < 0 ||
        field_require(body, "", "id", err) < 0 || field_str(body, "", "id", &id, err) < 0)
        return -1;
    if (stale)
        return error_set(err, ERR_CONFLICT, "stale_decision",
                         "the run is not waiting on %.80s: it is %s%s", id,
                         run_status_names[record->status],
                         record->status == RUN_WAITING ? " on something else" : "");
    if (record_need(record) != NEEDS_DECISION)
        return error_set(
            err, ERR_CONFLICT, "stale_decision", "there is nothing to decide: the run goes on %s",
            record_need(record) == NEEDS_SIGNAL ? "when it is sent its signal" : "by itself");
    if (check_decision(record, body, err) < 0)
        return -1;
    if (decision_is(body, "claim")) {
        int status = take_claim(machine, json_get(body, "claim"), author, err);
        machine_advance(machine);
        return status;
    }
    struct buf data =
        EVENT_OPEN(EVENT_RUN_DECIDED, .step = record->step_count, .author.str = author);
    json_put_members(&data, body, NULL);
    credentials_forget_lacks(machine);
    bool recorded = machine_emit(machine, EVENT_RUN_DECIDED, &data);
    machine_advance(machine);
    return recorded ? 0 : error_set(err, ERR_INTERNAL, "internal_error", "%s", machine->fault);
}
