#include "server/journal/record.h"

#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/mem.h"
#include "server/journal/manifest.h"

#include <assert.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

/* Keeps sums of an imported journal's figures from overflowing. */
#define MAX_FIGURE ((int64_t)1 << 44)

const char *const event_type_names[] = {
    "run.created",
    "run.seeded",
    "run.started",
    "run.suspended",
    "run.parked",
    "run.message",
    "run.planned",
    "run.compacted",
    "run.waiting",
    "run.decided",
    "run.stopping",
    "run.finished",
    "sandbox.delayed",
    "sandbox.started",
    "sandbox.lost",
    "rebuild.differed",
    "model.replied",
    "step.proposed",
    "step.repaired",
    "step.previewed",
    "step.started",
    "step.clock",
    "step.finished",
    "step.observed",
    "call.requested",
    "call.delegated",
    "call.sent",
    "call.finished",
    NULL,
};
const char *const run_kind_names[] = {"run", "replay", "fork", "follow_up", "child", NULL};
const char *const run_status_names[] = {"queued", "running",   "waiting", "succeeded",
                                        "failed", "cancelled", NULL};
const char *const call_status_names[] = {"pending",  "pending", "unknown",   "succeeded", "failed",
                                         "rejected", "denied",  "cancelled", NULL};

struct record *record_new(const char *id)
{
    struct record *record = xalloc(sizeof(*record));

    snprintf(record->id, sizeof(record->id), "%s", id);
    return record;
}

void record_free(struct record *record)
{
    if (!record)
        return;
    for (int64_t i = 0; i < record->event_count; i++)
        free((char *)record->events[i].data.text);
    for (int i = 0; i < record->step_count; i++) {
        free(record->steps[i]->clock);
        free(record->steps[i]->repairs);
        free(record->steps[i]->comments);
        free(record->steps[i]);
    }
    for (int i = 0; i < record->call_count; i++)
        free(record->calls[i]);
    free(record->events);
    free(record->steps);
    free(record->calls);
    map_free(&record->calls_by_match);
    map_free(&record->calls_by_effect);
    map_free(&record->inherited_effects);
    map_free(&record->inherited_targets);
    map_free(&record->killed_targets);
    free(record);
}

void record_free_indirect(struct record **record)
{
    record_free(*record);
}

bool record_ended(const struct record *record)
{
    return record->status >= RUN_SUCCEEDED;
}

struct step *record_step(const struct record *record, int number)
{
    return number >= 1 && number <= record->step_count ? record->steps[number - 1] : NULL;
}

struct step *record_last_step(const struct record *record)
{
    return record_step(record, record->step_count);
}

static struct call *named_call(const struct record *record, struct json data)
{
    int64_t number = json_int(json_get(data, "call"), 0);

    return number >= 1 && number <= record->call_count ? record->calls[number - 1] : NULL;
}

struct call *record_awaited_call(const struct record *record)
{
    return named_call(record, record->waiting);
}

static char *match_name(int step, const char *match, int64_t occurrence)
{
    return xprintf("%d %s %" PRId64, step, match, occurrence);
}

struct call *record_find_call(const struct record *record, int step, const char *match,
                              int occurrence)
{
    scoped_free char *name = match_name(step, match, occurrence);

    return map_get(&record->calls_by_match, name);
}

bool record_calls_tools(const struct record *record)
{
    return json_is(json_get(record->agent, "style"), "tool_calling");
}

bool record_interactive(const struct record *record)
{
    return json_true(json_get(record->created, "interactive"));
}

bool record_may_reuse(const struct record *record, const char *effect_id)
{
    const struct call *user = map_get(&record->calls_by_effect, effect_id);
    bool inherited = map_get(&record->inherited_effects, effect_id) != NULL;

    return user ? user->step->killed : inherited != record->in_fork;
}

bool record_guards_against(const struct record *record, const struct step *step)
{
    return step->killed &&
           !(step->from_journal && json_is(json_get(record->guard, "writes"), "live"));
}

static void note_names(struct map *map, struct json names, void *value)
{
    json_each (item, names) {
        scoped_free char *name = json_strdup(item);
        if (name)
            map_put(map, name, value);
    }
}

bool call_may_have_written(const struct call *call)
{
    return *call->effect_id && call->status != CALL_FAILED;
}

bool call_settled(const struct call *call)
{
    return call->status >= CALL_SUCCEEDED;
}

bool step_in_state(const struct step *step)
{
    return step->start.text && !step->killed;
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

static bool apply_created(struct record *record, struct json data)
{
    record->created = data;
    record->kind = json_get(data, "kind");
    record->agent = json_get(data, "agent");
    record->tools = json_get(data, "tools");
    record->script = json_get(data, "script");
    record->prompt = json_get(data, "prompt");
    record->replay = json_get(data, "replay");
    record->fork = json_get(data, "fork");
    record->parent = json_get(data, "parent");
    if (json_present(json_get(data, "writes")))
        record->guard = data;
    else if (json_present(record->fork))
        record->guard = record->fork;
    else if (json_true(json_get(record->parent, "guarded")))
        record->guard = record->parent;
    record->in_fork = json_present(record->fork) || json_get(record->parent, "used").text;
    note_names(&record->inherited_effects,
               json_get(record->parent, record->in_fork ? "used" : "lost"), record);
    note_names(&record->inherited_targets, json_get(record->parent, "killed_targets"), record);
    record->earlier_steps = (int)(json_int(json_get(data, "earlier_steps"), 0) & 0xFFFF);
    record->inputs = json_get(data, "inputs");
    json_copy(json_get(data, "family"), record->family, sizeof(record->family));
    return json_int(json_get(data, "format"), 0) == JOURNAL_FORMAT &&
           id_valid("run", record->family) && manifest_valid(record->inputs);
}

static bool apply_decided(struct record *record, struct journal_event *event)
{
    struct json data = event->data;
    struct call *call = record_awaited_call(record);
    struct step *step = record_last_step(record);

    if (json_is(json_get(record->waiting, "reason"), "next_step")) {
        record->next_step = data;
        record->waiting = (struct json){0};
        record->status = RUN_QUEUED;
        return true;
    }
    if (record->status != RUN_WAITING || !step)
        return false;
    event->step = step->number;
    if (call) {
        event->call = call->number;
        call->decision = data;
        call->asked = record->waiting;
    }
    step_apply(step, event);
    record->waiting = (struct json){0};
    record->status = RUN_QUEUED;
    return true;
}

static bool apply_to_run(struct record *record, struct journal_event *event)
{
    struct json data = event->data;
    int status;

    switch (event->type) {
    case EVENT_RUN_CREATED:
        return apply_created(record, data);
    case EVENT_RUN_SEEDED:
        record->seed = json_get(data, "seed");
        return true;
    case EVENT_RUN_STARTED:
        record->recoveries += record->status == RUN_RUNNING && !record->parked;
        record->status = RUN_RUNNING;
        return true;
    case EVENT_RUN_SUSPENDED:
        record->status = RUN_QUEUED;
        return true;
    case EVENT_RUN_MESSAGE:
        record->preface.message = data;
        event->step = record->step_count + 1;
        return true;
    case EVENT_RUN_PLANNED:
        record->preface.plan = data;
        event->step = record->step_count + 1;
        add_usage(record, data);
        return true;
    case EVENT_RUN_COMPACTED:
        record->shortened = (int)json_int(json_get(data, "shortened"), 0);
        record->dropped = (int)json_int(json_get(data, "dropped"), 0);
        return record->dropped >= 0 && record->dropped <= record->step_count;
    case EVENT_RUN_PARKED:
        return true;
    case EVENT_RUN_WAITING:
        record->waiting = data;
        record->status = RUN_WAITING;
        return true;
    case EVENT_RUN_DECIDED:
        return apply_decided(record, event);
    case EVENT_RUN_STOPPING:
        record->stopping = data;
        record->waiting = (struct json){0};
        record->status = RUN_RUNNING;
        return true;
    case EVENT_RUN_FINISHED:
        status = choice_index(json_get(data, "status"), run_status_names);
        record->finished = data;
        add_usage(record, data);
        record->waiting = (struct json){0};
        record->status = status < 0 ? RUN_QUEUED : (enum run_status)status;
        return record_ended(record);
    case EVENT_SANDBOX_DELAYED:
        record->sandbox_delay = json_get(data, "message");
        return true;
    case EVENT_SANDBOX_STARTED:
        record->sandbox = data;
        return true;
    case EVENT_SANDBOX_LOST:
        record->losses++;
        return true;
    default:
        record->differing_step = (int)json_int(json_get(data, "step"), 0);
        return true;
    }
}

/* The step that the event names: the last, or a new one if the event can begin a step. */
static struct step *step_for(struct record *record, const struct journal_event *event)
{
    int64_t number = json_int(json_get(event->data, "step"), 0);
    struct step *step = record_last_step(record);

    if (number == record->step_count)
        return step;
    if (number != record->step_count + 1 || (step && !step->outcome.text) ||
        (event->type != EVENT_MODEL_REPLIED && event->type != EVENT_STEP_PROPOSED))
        return NULL;
    step = xalloc(sizeof(*step));
    *step = (struct step){
        .number = (int)number,
        .preface = record->preface,
        .first_call = record->call_count,
    };
    record->preface = (struct preface){0};
    record->next_step = (struct json){0};
    *array_push(record->steps, record->step_count) = step;
    return step;
}

static void finish_step(struct record *record, struct step *step)
{
    record->killed_steps += step->killed;
    for (int i = 0; step->killed && i < step->call_count; i++) {
        const struct call *call = record->calls[step->first_call + i];
        scoped_free char *target = json_strdup(call->target);
        if (call_may_have_written(call))
            map_put(&record->killed_targets, target, step);
        note_names(&record->killed_targets, json_get(call->outcome, "targets"), step);
    }
}

static bool add_call(struct record *record, struct step *step, struct journal_event *event)
{
    struct json data = event->data;
    char match[DIGEST_SIZE];

    if (json_int(json_get(data, "call"), 0) != record->call_count + 1 ||
        json_type(json_get(data, "target")) != JSON_STRING)
        return false;
    struct call *call = xalloc(sizeof(*call));
    *call = (struct call){
        .number = record->call_count + 1,
        .step = step,
        .write = !json_is(json_get(data, "effect"), "read"),
        .target = json_get(data, "target"),
        .arguments = json_get(data, "arguments"),
        .request = data,
        .request_seq = record->event_count,
        .started_at = event->at,
    };
    event->call = call->number;
    *array_push(record->calls, record->call_count) = call;
    step->call_count++;
    scoped_free char *name =
        match_name(step->number, json_copy(json_get(data, "match"), match, sizeof(match)),
                   json_int(json_get(data, "occurrence"), 0));
    map_put(&record->calls_by_match, name, call);
    return true;
}

static bool apply_to_step(struct record *record, struct journal_event *event)
{
    struct step *step = step_for(record, event);
    struct json data = event->data;

    if (!step || (step->outcome.text != NULL) != (event->type == EVENT_STEP_OBSERVED))
        return false;
    event->step = step->number;
    step_apply(step, event);
    switch (event->type) {
    case EVENT_MODEL_REPLIED:
        add_usage(record, data);
        return true;
    case EVENT_STEP_PROPOSED:
        return true;
    case EVENT_STEP_REPAIRED:
        add_usage(record, data);
        return step->proposal.text && !step->start.text;
    case EVENT_STEP_PREVIEWED:
        return step->proposal.text && !step->start.text;
    case EVENT_STEP_STARTED:
        return step->proposal.text && json_type(json_get(data, "code")) == JSON_STRING;
    case EVENT_STEP_CLOCK:
        *array_push(step->clock, step->clock_count) = json_get(data, "readings");
        step->clock_bytes += data.len;
        return true;
    case EVENT_STEP_FINISHED:
        finish_step(record, step);
        return step->proposal.text && manifest_valid(step->artifacts);
    case EVENT_STEP_OBSERVED:
        record->differing_step = 0;
        return true;
    default:
        return step->start.text && add_call(record, step, event);
    }
}

static bool apply_to_call(struct record *record, struct journal_event *event)
{
    struct call *call = named_call(record, event->data);
    struct json effect_id = json_get(event->data, "effect_id");

    if (!call || call_settled(call))
        return false;
    event->step = call->step->number;
    event->call = call->number;
    call->decision = (struct json){0};
    event->in_ledger = json_type(effect_id) == JSON_STRING;
    if (event->in_ledger)
        map_put(&record->calls_by_effect,
                json_copy(effect_id, call->effect_id, sizeof(call->effect_id)), call);
    if (json_get(event->data, "child").text)
        json_copy(json_get(event->data, "child"), call->sub_agent, sizeof(call->sub_agent));
    if (event->type == EVENT_CALL_DELEGATED)
        return id_valid("run", call->sub_agent);
    if (event->type == EVENT_CALL_SENT) {
        call->status = CALL_SENT;
        call->sends++;
        return true;
    }
    int status = choice_index(json_get(event->data, "status"), call_status_names);
    if (status < CALL_UNKNOWN)
        return false;
    call->status = (enum call_status)status;
    call->outcome = event->data;
    call->outcome_seq = record->event_count;
    call->from_journal = from_journal(event->data);
    call->finished_at = event->at;
    if (*call->sub_agent) {
        struct json targets = json_get(event->data, "targets");
        event->in_ledger |= json_at(targets, 0).text != NULL;
        note_names(&record->calls_by_effect, json_get(event->data, "effects"), call);
        if (call->step->killed)
            note_names(&record->killed_targets, targets, call->step);
        add_usage(record, event->data);
    }
    return true;
}

static void hash_event(const struct record *record, struct journal_event *event)
{
    int64_t seq = event - record->events + 1;
    scoped_free char *prefix =
        xprintf("%s\n%s\n%" PRId64 "\n%s\n%" PRId64 "\n", seq > 1 ? event[-1].hash : "", record->id,
                seq, event_type_names[event->type], event->at);

    sha256_hex2(prefix, strlen(prefix), event->data.text, event->data.len, event->hash);
}

/* Takes `data`. Returns whether the event can follow those before it. */
static bool add(struct record *record, enum event_type type, int64_t at, struct json data)
{
    struct journal_event *event = array_push(record->events, record->event_count);

    *event = (struct journal_event){.type = type, .at = at, .data = data};
    hash_event(record, event);
    record->bytes += data.len;
    if (record_ended(record) || (type == EVENT_RUN_CREATED) != (record->event_count == 1) ||
        at < 0 || at > MAX_FIGURE)
        return false;
    /* The gap before run.started is time that the server was down. */
    if (record->status == RUN_RUNNING && !record->parked && type != EVENT_RUN_STARTED &&
        at > event[-1].at && record->active_ms < MAX_FIGURE)
        record->active_ms += at - event[-1].at;
    if (type == EVENT_MODEL_REPLIED || type == EVENT_STEP_FINISHED || type == EVENT_CALL_FINISHED)
        record->recoveries = record->losses = 0;
    if (type == EVENT_SANDBOX_STARTED || type == EVENT_STEP_PREVIEWED)
        record->sandbox_delay = (struct json){0};
    if (type < EVENT_MODEL_REPLIED) {
        bool fits = apply_to_run(record, event);
        record->parked = type == EVENT_RUN_PARKED || (record->parked && type > EVENT_RUN_FINISHED);
        return fits;
    }
    return type <= EVENT_CALL_REQUESTED ? apply_to_step(record, event)
                                        : apply_to_call(record, event);
}

void record_append(struct record *record, enum event_type type, int64_t at, struct json data)
{
    struct buf line = {0};

    json_minify(&line, data);
    bool fits = add(record, type, at, (struct json){xrealloc(line.data, line.len + 1), line.len});
    assert(fits);
}

static int damaged(const struct record *record, int64_t seq, const char *problem, struct error *err)
{
    return error_set(err, ERR_CONFLICT, "journal_damaged", "event %" PRId64 " of %s %s", seq,
                     record->id, problem);
}

int record_restore(void *arg, const struct stored_event *event, struct error *err)
{
    struct record *record = arg;
    int64_t seq = record->event_count + 1;
    struct json data;
    int type = 0;

    while (event_type_names[type] && strcmp(event_type_names[type], event->type) != 0)
        type++;
    if (event->seq != seq)
        return damaged(record, seq, "is missing", err);
    if (!event_type_names[type])
        return damaged(record, seq, "has a type that this version does not know", err);
    if (json_parse_wrapped(event->data, event->data_len, &data, err) < 0 ||
        json_type(data) != JSON_OBJECT || data.len != event->data_len)
        return damaged(record, seq, "is not a JSON object", err);
    bool fits = add(record, (enum event_type)type, event->at,
                    (struct json){xmemdup(data.text, data.len), data.len});
    if (strcmp(record->events[seq - 1].hash, event->hash) != 0)
        return damaged(record, seq, "does not match its hash, so it was changed", err);
    return fits ? 0 : damaged(record, seq, "cannot follow the events before it", err);
}

struct stored_event record_event(const struct record *record, int64_t seq)
{
    const struct journal_event *event = &record->events[seq - 1];

    return (struct stored_event){
        .run = record->id,
        .seq = seq,
        .type = event_type_names[event->type],
        .at = event->at,
        .hash = event->hash,
        .in_ledger = event->in_ledger,
        .data = event->data.text,
        .data_len = event->data.len,
    };
}
