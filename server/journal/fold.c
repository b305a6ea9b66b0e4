#include "server/journal/fold.h"

#include "base/json/fields.h"
#include "base/mem.h"
#include "server/journal/files/manifest.h"
#include "server/journal/ledger.h"

#include <inttypes.h>
#include <string.h>
#include <sys/param.h>

/* An event, and the step or call that its scope gives it. */
struct fold {
    struct json data;
    struct journal_event *event;
    struct step *step;
    struct call *call;
};

/* Each checks all that it needs before it changes anything. One that opens a step cannot refuse.
 * What the event says of its step alone is left to step_apply(), which follows. */
typedef bool fold_function(struct record *record, struct fold *in);

char *fold_match_key(int step, const char *match, int64_t occurrence)
{
    return xprintf("%d %s %" PRId64, step, match, occurrence);
}

static void note_names(struct map *map, struct json names, void *value)
{
    json_each (item, names) {
        scoped_free char *name = json_strdup(item);
        if (name)
            map_put(map, name, value);
    }
}

static bool from_journal(struct json data)
{
    return json_is(json_get(data, "source"), "journal");
}

static void add_usage(struct record *record, struct json data)
{
    if (!from_journal(data))
        usage_add(&record->usage, json_get(data, "usage"));
}

static void note_reply(struct record *record, struct json data)
{
    add_usage(record, data);
    record->has_reply |= !from_journal(data);
    record->outage_waits = 0;
}

/* Whether the record was begun from the turn that the event names, if it names one. */
static bool has_earlier_turn(const struct record *record, struct json data)
{
    const struct earlier_turns *earlier = &record->earlier;
    struct json named = json_get(data, "earlier_turn");

    if (!earlier->count)
        return !json_present(named);
    return json_is(json_get(named, "of"), earlier->run) &&
           json_is(json_get(named, "head"), earlier->head) &&
           json_is(json_get(data, "family"), record->family) &&
           json_int(json_get(data, "earlier_steps"), 0) == earlier->steps &&
           !json_present(json_get(data, "replay")) && !json_present(json_get(data, "script"));
}

static void note_queueing(struct record *record, struct json data, int64_t created_at)
{
    int64_t priority = json_int(json_get(data, "priority"), 0);
    int64_t start_at = MIN(json_int(json_get(data, "start_at"), 0), MAX_START_AT);
    struct json key = json_get(data, "concurrency_key");

    record->priority = (int)MAX(-MAX_PRIORITY, MIN(priority, MAX_PRIORITY));
    record->due_at = MAX(start_at, created_at);
    record->deferred = start_at > created_at;
    record->begun = json_present(record->parent);
    record->concurrency_key =
        json_present(key) && !json_present(record->replay) ? key : (struct json){0};
}

static bool fold_created(struct record *record, struct fold *in)
{
    struct json data = in->data, inputs = json_get(data, "inputs");
    int64_t format = json_int(json_get(data, "format"), 0);
    char family[ID_SIZE];

    if (format < 1 || format > NEWEST_FORMAT || !manifest_inputs_valid(inputs) ||
        !has_earlier_turn(record, data) ||
        !id_valid("run", json_copy(json_get(data, "family"), family, sizeof(family))))
        return false;
    memcpy(record->family, family, strlen(family) + 1);
    record->created = data;
    record->inputs = inputs;
    if (!record->earlier.count) {
        record->variables = json_get(data, "variables");
        record->images = json_get(data, "images");
    }
    record->kind = json_get(data, "kind");
    record->subject = json_get(data, "subject");
    record->agent = json_get(data, "agent");
    record->tools = json_get(data, "tools");
    record->script = json_get(data, "script");
    record->prompt = json_get(data, "prompt");
    record->replay = json_get(data, "replay");
    record->fork = json_get(data, "fork");
    record->parent = json_get(data, "parent");
    if (json_present(json_get(data, "trial")))
        record->trial = json_get(data, "trial");
    if (json_present(json_get(data, "writes")))
        record->guard = data;
    else if (json_present(record->fork))
        record->guard = record->fork;
    else if (json_true(json_get(record->parent, "guarded")))
        record->guard = record->parent;
    record->earlier_steps = (int)(json_int(json_get(data, "earlier_steps"), 0) & 0xFFFF);
    record->settled_steps =
        (int)(json_int(json_get(data, "settled_steps"), record->earlier_steps) & 0xFFFF);
    record->ancestors = json_get(record->parent, "ancestors");
    /* The first journals tell a fork's sub-agent by the list of writes that its parents used. */
    record->in_fork = json_present(record->fork) || json_true(json_get(data, "in_fork")) ||
                      json_get(record->parent, "used").text;
    note_queueing(record, data, in->event->at);
    return true;
}

static bool fold_seeded(struct record *record, struct fold *in)
{
    record->seed = json_get(in->data, "seed");
    return true;
}

static bool fold_due(struct record *record, struct fold *in)
{
    if (!record->deferred)
        return false;
    record->deferred = false;
    return true;
}

static bool fold_started(struct record *record, struct fold *in)
{
    record->begun = true;
    if (record->delay_ends_at_start)
        record->delay = (struct json){0};
    record->delay_ends_at_start = false;
    record->started_at = record->started_at ?: in->event->at;
    record->recoveries += record->status == RUN_RUNNING && !record->parked;
    record->status = RUN_RUNNING;
    return true;
}

static bool fold_suspended(struct record *record, struct fold *in)
{
    struct json cause = json_get(in->data, "message");

    if (cause.text)
        record->delay = cause;
    record->delay_ends_at_start |= cause.text != NULL;
    record->status = RUN_QUEUED;
    return true;
}

/* The time that went on running a step again, which the run gets back. */
static int64_t rerun_ms_of(struct json data)
{
    return json_int(json_get(data, "rerun_ms"), 0);
}

static bool is_valid_rerun(struct json data)
{
    return rerun_ms_of(data) >= 0 && rerun_ms_of(data) <= INT32_MAX;
}

static bool fold_parked(struct record *record, struct fold *in)
{
    if (!is_valid_rerun(in->data))
        return false;
    record->active_ms -= rerun_ms_of(in->data);
    record->threads_busy = json_true(json_get(in->data, "busy"));
    record->parked_until = json_int(json_get(in->data, "wake_at"), 0);
    return true;
}

static bool fold_message(struct record *record, struct fold *in)
{
    if (!from_journal(in->data) &&
        !mailbox_tell(&record->mailbox, json_int(json_get(in->data, "messages"), 0),
                      record->step_count + 1))
        return false;
    record->preface.message = in->data;
    in->event->step = record->step_count + 1;
    return true;
}

static bool fold_planned(struct record *record, struct fold *in)
{
    record->preface.plan = in->data;
    in->event->step = record->step_count + 1;
    note_reply(record, in->data);
    return true;
}

static bool fold_discarded(struct record *record, struct fold *in)
{
    add_usage(record, in->data);
    return true;
}

static bool fold_compacted(struct record *record, struct fold *in)
{
    int dropped = (int)json_int(json_get(in->data, "dropped"), 0);

    if (dropped < 0 || dropped > record->step_count)
        return false;
    record->shortened = (int)json_int(json_get(in->data, "shortened"), 0);
    record->dropped = dropped;
    return true;
}

static bool fold_waiting(struct record *record, struct fold *in)
{
    int64_t ms = json_int(json_get(in->data, "ms"), 0);

    if (ms < 0 || ms > INT32_MAX)
        return false;
    record->active_ms -= ms;
    record->waiting = in->data;
    if (record_in_outage(record) && !record->outage_waits++)
        record->outage_expiry = json_int(json_get(in->data, "expires_at"), 0);
    struct call *call = record_awaited_call(record);
    if (call && json_is(json_get(in->data, "cause"), "other_unknown"))
        call->doubted = json_get(in->data, "earlier");
    if (call && json_get(in->data, "rules").text)
        call->rules = json_get(in->data, "rules");
    record->status = RUN_WAITING;
    return true;
}

static bool end_wait(struct record *record, enum run_status status)
{
    record->waiting = (struct json){0};
    record->status = status;
    return true;
}

static bool fold_decided(struct record *record, struct fold *in)
{
    if (json_is(json_get(record->waiting, "reason"), "next_step")) {
        record->next_step = in->data;
        return end_wait(record, RUN_QUEUED);
    }
    if (record_need(record) != NEEDS_DECISION)
        return end_wait(record, RUN_QUEUED);
    in->step = record_last_step(record);
    in->call = record_awaited_call(record);
    if (record->status != RUN_WAITING || !in->step)
        return false;
    /* A renewal approves nothing, and takes no approval away. */
    if (in->call && !json_is(json_get(in->data, "decision"), "renew")) {
        in->call->decision = in->data;
        in->call->wait = record->waiting;
        in->call->cleared |= choice_index(json_get(record->waiting, "cause"),
                                          FIELDS("restored", "damaged_journal")) >= 0;
    }
    return end_wait(record, RUN_QUEUED);
}

static bool fold_stopping(struct record *record, struct fold *in)
{
    record->stopping = in->data;
    record->deferred = false;
    return end_wait(record, RUN_RUNNING);
}

static bool fold_finished(struct record *record, struct fold *in)
{
    int status = choice_index(json_get(in->data, "status"), run_status_names);

    if (status < RUN_SUCCEEDED)
        return false;
    record->finished = in->data;
    record->deferred = false;
    add_usage(record, in->data);
    return end_wait(record, (enum run_status)status);
}

static bool fold_signal(struct record *record, struct fold *in)
{
    return mailbox_add_signal(&record->mailbox, in->data, record->event_count + 1, in->event->at);
}

static bool fold_mailed_message(struct record *record, struct fold *in)
{
    return mailbox_add_message(&record->mailbox, in->data, record->event_count + 1, in->event->at);
}

static bool fold_callback(struct record *record, struct fold *in)
{
    char digest[DIGEST_SIZE];

    map_count_up(&record->callbacks,
                 json_copy(json_get(in->data, "digest"), digest, sizeof(digest)));
    return true;
}

static bool fold_inherited(struct record *record, struct fold *in)
{
    struct json waits = json_get(in->data, "waits");

    json_each (wait, waits)
        *array_push(record->inherited, record->inherited_count) =
            (struct inherited_wait){wait, json_get(wait, "match")};
    return true;
}

static bool fold_sandbox_delayed(struct record *record, struct fold *in)
{
    record->delay = json_get(in->data, "message");
    return true;
}

static bool fold_sandbox_started(struct record *record, struct fold *in)
{
    record->sandbox = in->data;
    record->delay = (struct json){0};
    return true;
}

static bool fold_sandbox_lost(struct record *record, struct fold *in)
{
    record->losses++;
    return true;
}

static bool fold_resumed(struct record *record, struct fold *in)
{
    int64_t ms = json_int(json_get(in->data, "ms"), 0);

    if (ms < 0 || ms > INT32_MAX)
        return false;
    record->active_ms -= ms;
    record->resumed = in->data;
    if (json_present(json_get(in->data, "notice"))) {
        record->notice = json_get(in->data, "notice");
        record->notice_step = (int)(json_int(json_get(in->data, "step"), 0) & 0xFFFF);
        record->notice_in_step = record->notice_step <= record->step_count;
    }
    return true;
}

static bool fold_replied(struct record *record, struct fold *in)
{
    note_reply(record, in->data);
    record->recoveries = record->losses = 0;
    return true;
}

static bool fold_repaired(struct record *record, struct fold *in)
{
    if (!in->step->proposal.text || in->step->start.text)
        return false;
    add_usage(record, in->data);
    return true;
}

static bool fold_previewed(struct record *record, struct fold *in)
{
    if (!in->step->proposal.text || in->step->start.text)
        return false;
    record->delay = (struct json){0};
    return true;
}

static bool fold_step_started(struct record *record, struct fold *in)
{
    return in->step->proposal.text && json_type(json_get(in->data, "code")) == JSON_STRING;
}

static bool fold_clock(struct record *record, struct fold *in)
{
    *array_push(in->step->clock, in->step->clock_count) = json_get(in->data, "readings");
    in->step->clock_bytes += in->data.len;
    return true;
}

static bool fold_step_finished(struct record *record, struct fold *in)
{
    struct step *step = in->step;
    bool killed = json_true(json_get(in->data, "killed"));

    if (!step->proposal.text || !manifest_valid(json_get(in->data, "artifacts")))
        return false;
    record->killed_steps += killed;
    /* The variables that held them are gone, and a later step may ask again. */
    if (killed && !record->stopping.text)
        mailbox_give_back(&record->mailbox, step->number);
    /* The model reads a warning only if the step ends with it, which a killed one does not. */
    if (record->warning && record->warning->step == step &&
        json_is(json_get(json_get(in->data, "error"), "code"), "may_repeat")) {
        struct identity warned = identity_read(json_get(record->warning->outcome, "identity"));
        map_put(&record->warned_steps, warned.place, step);
    }
    record->excused_steps +=
        !step->start.text && step->number > record->earlier_steps &&
        json_is(json_get(json_get(in->data, "error"), "code"), "state_changed");
    record->recoveries = record->losses = 0;
    return true;
}

static bool fold_observed(struct record *record, struct fold *in)
{
    record->excused_steps += json_true(json_get(in->data, "answer_held"));
    return true;
}

static bool fold_requested(struct record *record, struct fold *in)
{
    struct json data = in->data;
    char match[DIGEST_SIZE];

    if (!in->step->start.text || json_int(json_get(data, "call"), 0) != record->call_count + 1 ||
        json_type(json_get(data, "target")) != JSON_STRING)
        return false;
    struct call *call = in->call = xalloc(sizeof(*call));
    *call = (struct call){
        .number = record->call_count + 1,
        .step = in->step,
        .write = !json_is(json_get(data, "effect"), "read"),
        .target = json_get(data, "target"),
        .arguments = json_get(data, "arguments"),
        .request = data,
        .request_seq = record->event_count + 1,
        .started_at = in->event->at,
    };
    *array_push(record->calls, record->call_count) = call;
    in->step->call_count++;
    scoped_free char *key =
        fold_match_key(in->step->number, json_copy(json_get(data, "match"), match, sizeof(match)),
                       json_int(json_get(data, "occurrence"), 0));
    map_put(&record->calls_by_match, key, call);
    return true;
}

/* What every event of a call does: it uses up the decision, and may name a write or a sub-agent. */
static bool update_call(struct record *record, struct fold *in)
{
    struct call *call = in->call;
    struct json effect_id = json_get(in->data, "effect_id"), run = json_get(in->data, "child");

    call->decision = (struct json){0};
    if (json_type(effect_id) == JSON_STRING)
        map_put(&record->calls_by_effect,
                json_copy(effect_id, call->effect_id, sizeof(call->effect_id)), call);
    call->effect_family = json_get(in->data, "family");
    if (run.text)
        json_copy(run, call->sub_agent, sizeof(call->sub_agent));
    return true;
}

static bool fold_delegated(struct record *record, struct fold *in)
{
    struct json run = json_get(in->data, "child");
    char id[ID_SIZE];

    return id_valid("run", run.text ? json_copy(run, id, sizeof(id)) : in->call->sub_agent) &&
           update_call(record, in);
}

static bool fold_call_waiting(struct record *record, struct fold *in)
{
    int64_t inherited = json_int(json_get(in->data, "inherited"), 0);

    if (inherited < 0 || inherited > record->inherited_count)
        return false;
    in->call->wait_seq = record->event_count + 1;
    in->call->wait_since = json_int(json_get(in->data, "since"), 0);
    in->call->wait_until = json_int(json_get(in->data, "until"), 0);
    if (inherited) {
        record->inherited[inherited - 1].used = true;
        in->call->inherited_wait = record->inherited[inherited - 1].data;
    }
    return true;
}

static bool add_notice(struct record *record, const struct fold *in)
{
    struct step *step = record_last_step(record);

    *array_push(step->notices, step->notice_count) =
        (struct call_notice){in->event->type, in->call->number, in->data};
    return true;
}

static bool fold_overdue(struct record *record, struct fold *in)
{
    int64_t after_ms = json_int(json_get(in->data, "after_ms"), 0);

    if (after_ms < 1 || after_ms > INT32_MAX)
        return false;
    in->call->overdue_ms = (int)after_ms;
    return add_notice(record, in);
}

static bool fold_abandoned(struct record *record, struct fold *in)
{
    in->call->abandoned = in->event->type == EVENT_CALL_ABANDONED;
    in->call->changes++;
    return add_notice(record, in);
}

static bool fold_counted(struct record *record, struct fold *in)
{
    in->call->counted = true;
    return true;
}

static bool fold_sent(struct record *record, struct fold *in)
{
    in->call->status = CALL_SENT;
    in->call->approval = in->call->decision;
    in->call->claim = (struct json){0};
    in->call->resent = in->call->sends++ > 0 || json_true(json_get(in->data, "resend"));
    return update_call(record, in);
}

static bool fold_claimed(struct record *record, struct fold *in)
{
    if (in->call->status != CALL_SENT || in->call->claim.text)
        return false;
    in->call->claim = json_get(in->data, "claim");
    return true;
}

static bool fold_resent(struct record *record, struct fold *in)
{
    in->call->decision = (struct json){0};
    in->call->resending = true;
    return true;
}

/* A write is counted once, under its latest outcome. */
static void count_write(struct record *record, const char *effect_id, enum write_outcome outcome)
{
    static const enum write_outcome outcomes[] = {WRITE_UNKNOWN, WRITE_DONE, WRITE_REFUSED};
    const enum write_outcome *before = map_get(&record->outcomes, effect_id);

    if (before)
        record->write_counts[*before]--;
    record->write_counts[outcome]++;
    if (*effect_id)
        map_put(&record->outcomes, effect_id, (void *)&outcomes[outcome]);
}

static bool fold_resolved(struct record *record, struct fold *in)
{
    struct call *call = in->call;
    enum write_outcome outcome = write_outcome_read(call, in->data);
    char id[ID_SIZE];

    if (!*json_copy(json_get(in->data, "effect_id"), id, sizeof(id)))
        return false;
    if (map_get(&record->outcomes, id))
        count_write(record, id, outcome);
    call->decision = (struct json){0};
    call->resending = false;
    if (outcome == WRITE_UNKNOWN || strcmp(id, call->effect_id) != 0)
        return true;
    /* Its send came to nothing, or counts as another call's. It starts over, as if unsent. */
    call->status = CALL_REQUESTED;
    call->outcome = (struct json){0};
    call->outcome_seq = call->sends = 0;
    call->effect_id[0] = '\0';
    call->effect_family = (struct json){0};
    call->refusals++;
    if (json_true(json_get(in->data, "for_credential")))
        call->decision = call->approval;
    return true;
}

static void fold_write_finished(struct record *record, struct call *call)
{
    struct identity identity = identity_read(json_get(call->outcome, "identity"));

    call->write_outcome = write_outcome_read(call, call->outcome);
    count_write(record, call->effect_id, call->write_outcome);
    if (call->status == CALL_REJECTED && !*call->effect_id) {
        scoped_free char *key = fold_match_key(call->step->number, identity.exact, 0);
        map_put(&record->rejections, key, call);
    }
    /* The step's later writes are denied in the same words, but were not what it was warned of. */
    if (call->status == CALL_DENIED &&
        json_is(json_get(json_get(call->outcome, "error"), "code"), "may_repeat") &&
        !(record->warning && record->warning->step == call->step))
        record->warning = call;
}

/* For a wait that began in this run. */
static bool end_call_wait(struct record *record, const struct call *call, struct json waited)
{
    int64_t signal = json_int(json_get(waited, "signal"), 0);

    if (!is_valid_rerun(waited) ||
        (signal && !mailbox_take_signal(&record->mailbox, signal, call->step->number)))
        return false;
    record->active_ms -= rerun_ms_of(waited);
    return true;
}

static bool fold_call_finished(struct record *record, struct fold *in)
{
    struct call *call = in->call;
    int status = choice_index(json_get(in->data, "status"), call_status_names);
    struct json waited = json_get(in->data, "waited");

    if (status < CALL_UNKNOWN || (call->wait_seq && !end_call_wait(record, call, waited)))
        return false;
    update_call(record, in);
    record->threads_busy = true;
    call->waited = waited;
    call->status = (enum call_status)status;
    call->outcome = in->data;
    call->outcome_seq = record->event_count + 1;
    call->from_journal = from_journal(in->data);
    call->finished_at = in->event->at;
    record->recoveries = record->losses = 0;
    if (call->write)
        fold_write_finished(record, call);
    if (*call->sub_agent) {
        note_names(&record->calls_by_effect, json_get(in->data, "effects"), call);
        add_usage(record, in->data);
    }
    return true;
}

static struct step *open_step(struct record *record)
{
    struct step *step = xalloc(sizeof(*step));

    *step = (struct step){
        .number = record->step_count + 1,
        .preface = record->preface,
        .first_call = record->call_count,
    };
    record->preface = (struct preface){0};
    record->next_step = (struct json){0};
    return *array_push(record->steps, record->step_count) = step;
}

/* Finds the step or call that the event belongs to. Returns false if there is none. */
static bool find_owner(struct record *record, enum event_scope scope, struct fold *in)
{
    if (scope == OF_RUN || scope == OF_SANDBOX || scope == TO_RUN)
        return true;
    if (scope == OF_CALL || scope == OF_ANY_CALL) {
        in->call = record_call(record, json_int(json_get(in->data, "call"), 0));
        return in->call && (scope == OF_ANY_CALL ||
                            (!call_settled(in->call) && in->call->number > record->earlier.calls));
    }
    int64_t number = json_int(json_get(in->data, "step"), 0);
    in->step = record_last_step(record);
    if (scope == OPENS_STEP && number == record->step_count + 1 &&
        (!in->step || in->step->outcome.text))
        in->step = open_step(record);
    return in->step && number == in->step->number &&
           (in->step->outcome.text != NULL) == (scope == AFTER_STEP);
}

bool fold_event(struct record *record, struct journal_event *event)
{
    static fold_function *const functions[] = {
#define EVENT(type, name, format, scope, fold, ...) fold,
#include "server/journal/event_table.h"
    };
    enum event_type type = event->type;
    struct fold in = {event->data, event};

    if (record_ended(record) || (type == EVENT_RUN_CREATED) != (record->event_count == 0) ||
        !find_owner(record, event_definitions[type].scope, &in) ||
        (functions[type] && !functions[type](record, &in)))
        return false;
    if (in.call) {
        event->step = in.call->step->number;
        event->call = in.call->number;
    }
    if (in.step) {
        event->step = in.step->number;
        step_apply(in.step, event);
    }
    if (event_definitions[type].scope == OF_RUN)
        record->parked = type == EVENT_RUN_PARKED;
    return true;
}
