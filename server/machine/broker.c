#include "server/machine/internal.h"

#include "base/mem.h"
#include "server/journal/copy.h"
#include "server/policy/exchange.h"

#include <stdio.h>
#include <string.h>

/* An honest worker has at most one call outstanding for each thread. */
#define MAX_OUTSTANDING 4096
#define MAX_HELD_BYTES (64 * MIB)
#define MAX_TARGET 512
/* Past this, a finished step that runs again is taken to be retrying for ever. */
#define MAX_UNRECORDED 100
#define LANE_PATIENCE_MS 5000

const struct record *broker_recording(const struct machine *machine)
{
    return machine->parts.tape ? machine->parts.tape : machine->record;
}

const struct step *broker_recorded_step(const struct machine *machine)
{
    return record_step(broker_recording(machine), machine->execution.step->number);
}

/* A cancelled call lost a race with its step's end, and need not be made again. */
static bool must_recur(const struct call *call)
{
    return call->status != CALL_CANCELLED;
}

/* Names the next of a lane's calls with that digest. `side` keeps two counts apart. */
static char *next_in_lane(struct execution *execution, const char *side, const char *match,
                          const char *lane)
{
    scoped_free char *counter = xprintf("%s %s %s", side, match, lane);

    return xprintf("%s %d %s", match, map_count_up(&execution->occurrences, counter), lane);
}

void broker_begin(struct machine *machine)
{
    const struct record *record = broker_recording(machine);
    const struct step *step = broker_recorded_step(machine);
    struct execution *execution = &machine->execution;

    execution->recorded_calls = step->first_call + step->call_count;
    for (int i = 0; i < step->call_count; i++) {
        struct call *call = record->calls[step->first_call + i];
        struct worker_call made;
        execution->unmade += must_recur(call);
        if (!*json_copy(json_get(call->request, "lane"), made.lane, sizeof(made.lane)))
            continue;
        json_copy(json_get(call->request, "match"), made.match, sizeof(made.match));
        scoped_free char *key = next_in_lane(execution, "recorded", made.match, made.lane);
        map_put(&execution->by_lane, key, call);
    }
    reply_order_begin(&execution->order, record, step);
}

static const char *number_text(const struct call *call, char text[16])
{
    snprintf(text, 16, "%d", call->number);
    return text;
}

static bool was_made(const struct machine *machine, const struct call *call)
{
    char number[16];

    return map_get(&machine->execution.made, number_text(call, number)) != NULL;
}

/* The first recorded call after `after` that the code has yet to make, or NULL. */
static struct call *next_unmade(const struct machine *machine, const struct call *after)
{
    const struct step *step = broker_recorded_step(machine);
    const struct execution *execution = &machine->execution;

    for (int i = after ? after->number : step->first_call;
         execution->unmade && i < execution->recorded_calls; i++) {
        struct call *call = broker_recording(machine)->calls[i];
        if (must_recur(call) && !was_made(machine, call))
            return call;
    }
    return NULL;
}

static void describe(struct buf *out, struct json target, struct json arguments)
{
    json_open(out, NULL, '{');
    json_put(out, "target", target);
    json_put(out, "arguments", arguments);
    json_close(out, '}');
}

/* `wanted` is the call that the record lacks, or NULL. */
static void diverge(struct machine *machine, const struct worker_call *wanted)
{
    const struct call *expected = next_unmade(machine, NULL);
    scoped_buf struct buf recorded = {0};
    scoped_buf struct buf replayed = {0};

    if (expected)
        describe(&recorded, expected->target, expected->arguments);
    if (wanted)
        describe(&replayed, wanted->target, wanted->arguments);
    const struct difference found = {"calls", json_of(&recorded), json_of(&replayed)};
    const struct record *record = machine->record;
    bool rebuilding = machine->execution.rebuilding;

    if (machine->parts.tape ||
        (!rebuilding && json_present(record->script) && !record_interactive(record))) {
        machine_diverge(machine, machine->execution.step->number, &found);
        return;
    }
    resume_note_difference(machine, &found);
    if (!rebuilding)
        execution_cut(machine, "The step was interrupted, and made other calls when it was run "
                               "again, so it was stopped before any of them was sent.");
}

/* What a finished step leaves is checked afterwards, so it may go on with other calls. */
static bool is_lenient(const struct machine *machine)
{
    return machine->execution.rebuilding && !machine->parts.tape;
}

bool broker_missed_call(struct machine *machine)
{
    const struct execution *execution = &machine->execution;
    bool fatal = execution->unmade && !is_lenient(machine);

    if (execution->unmade)
        diverge(machine, execution->held_count ? execution->held : NULL);
    return fatal;
}

void broker_answer(struct machine *machine, int64_t frame_id, const struct call *call)
{
    /* Code that was told of an unknown outcome would retry. */
    if (call_settled(call) && call->status != CALL_CANCELLED &&
        !abandonment_withholds(machine, frame_id, call) &&
        !reply_order_takes(machine, frame_id, call))
        broker_send_result(machine, frame_id, call);
}

void broker_send_result(struct machine *machine, int64_t frame_id, const struct call *call)
{
    struct buf frame = frame_open("result", 0);

    machine->execution.parking.exchanges++;
    json_put_int(&frame, "id", frame_id);
    json_put_optional(&frame, "waited_ms", json_get(call->waited, "ms"));
    if (call->status == CALL_SUCCEEDED)
        json_put(&frame, "value", json_get(call->outcome, "result"));
    else
        json_put(&frame, "error", json_get(call->outcome, "error"));
    frame_send(machine, &frame);
}

struct json broker_tool(const struct machine *machine, struct json target)
{
    scoped_free char *name = json_strdup(target);

    json_each (tool, machine->record->tools)
        if (json_is(json_get(tool, "name"), name))
            return tool;
    return (struct json){0};
}

static void await_call(struct open_call *open, const struct worker_call *wanted)
{
    open->awaited = true;
    open->frame_id = wanted->id;
}

struct json broker_put_unbound(struct buf *out, const struct record *record, struct json target,
                               struct json arguments)
{
    scoped_free char *tool = json_strdup(target);
    struct json bound = json_get(json_get(record->agent, "bind"), tool);
    scoped_map struct map names = {0};

    json_each_member (key, value, bound) {
        scoped_free char *name = json_strdup(key);
        map_put(&names, name, out);
    }
    json_each_member (key, value, arguments) {
        scoped_free char *name = bound.text ? json_strdup(key) : NULL;
        if (!name || !map_get(&names, name)) {
            json_put_key(out, key);
            json_put(out, NULL, value);
        }
    }
    return bound;
}

/* What the caller bound wins, and is journalled, approved and matched like the rest. */
static void put_arguments(struct buf *data, const struct record *record,
                          const struct worker_call *wanted)
{
    json_open(data, NULL, '{');
    struct json bound = broker_put_unbound(data, record, wanted->target, wanted->arguments);
    json_put_members(data, bound, NULL);
    json_close(data, '}');
}

static int next_occurrence(struct machine *machine, const char *match)
{
    struct execution *execution = &machine->execution;
    int occurrence;

    do
        occurrence = map_count_up(&execution->occurrences, match);
    while (record_find_call(machine->record, execution->step->number, match, occurrence));
    return occurrence;
}

/* Journals a call that no record has. effects.c takes it from here. */
static void admit(struct machine *machine, const struct worker_call *wanted)
{
    struct record *record = machine->record;
    struct json effect = json_get(broker_tool(machine, wanted->target), "effect");
    bool reads = exchange_is_target(wanted->target) ? exchange_is_read(wanted->arguments)
                                                    : json_is(effect, "read");

    if (record->call_count >= machine->policy.max_calls) {
        scoped_free char *message =
            xprintf("The run has reached its limit of %d calls", (int)machine->policy.max_calls);
        execution_lost(machine, "call_limit", message);
        return;
    }
    /* Run again, the step has that reply at once, and makes the write anew only if it means to. */
    if (keeping_may_be_retry(machine, wanted)) {
        execution_drop(machine);
        return;
    }
    scoped_buf struct buf arguments = {0};
    put_arguments(&arguments, record, wanted);
    if (EMIT(machine, EVENT_CALL_REQUESTED, .step = machine->execution.step->number,
             .call = record->call_count + 1, .target.json = wanted->target,
             .effect.str = reads ? "read" : "write", .match.str = wanted->match,
             .occurrence = next_occurrence(machine, wanted->match), .thread = wanted->thread,
             .lane.str = *wanted->lane ? wanted->lane : NULL, .arguments = json_of(&arguments))) {
        await_call(effects_open(machine, record->calls[record->call_count - 1]), wanted);
        abandonment_track(machine, wanted, record->calls[record->call_count - 1]);
    }
}

static struct call *find_in_lane(struct machine *machine, const struct worker_call *wanted)
{
    struct execution *execution = &machine->execution;

    if (!*wanted->lane)
        return NULL;
    scoped_free char *key = next_in_lane(execution, "made", wanted->match, wanted->lane);
    struct call *call = map_get(&execution->by_lane, key);
    return call && !was_made(machine, call) ? call : NULL;
}

/* A thread that is ahead of its record must not take the place of the main thread's like call, or
 * of one by a later step's threads, which would then wait for a step that never comes. */
static struct call *find_in_order(struct machine *machine, const struct worker_call *wanted)
{
    struct execution *execution = &machine->execution;
    const struct record *record = broker_recording(machine);
    bool by_thread = background_overlaps(record, broker_recorded_step(machine));
    char cursor[DIGEST_SIZE + 16];
    struct call *call;

    snprintf(cursor, sizeof(cursor), "%s %d", wanted->match, by_thread ? wanted->thread : 0);
    do
        call = record_find_call(record, execution->step->number, wanted->match,
                                map_count_up(&execution->occurrences, cursor));
    while (call &&
           (was_made(machine, call) ||
            (by_thread && json_int(json_get(call->request, "thread"), 0) != wanted->thread)));
    return call && call->number <= execution->recorded_calls ? call : NULL;
}

/* The main thread has no lane, and neither has a subprocess's request or a released journal's. */
static bool is_lane_known(const char *lane, int64_t thread, struct json target)
{
    return *lane || (!thread && !exchange_is_target(target));
}

static bool is_of_another_lane(const struct call *call, const struct worker_call *wanted)
{
    char lane[sizeof(wanted->lane)];

    json_copy(json_get(call->request, "lane"), lane, sizeof(lane));
    return strcmp(lane, wanted->lane) != 0 &&
           is_lane_known(lane, json_int(json_get(call->request, "thread"), 0), call->target) &&
           is_lane_known(wanted->lane, wanted->thread, wanted->target);
}

/* With threads, a new call can come before the recorded ones. It goes live only after them. */
static void hold(struct execution *execution, const struct worker_call *wanted, struct json frame)
{
    struct worker_call *held = array_push(execution->held, execution->held_count);

    *held = *wanted;
    held->frame = xmemdup(frame.text, frame.len);
    held->target.text = held->frame + (wanted->target.text - frame.text);
    held->arguments.text = held->frame + (wanted->arguments.text - frame.text);
    execution->held_bytes += frame.len;
}

/* A thread that is ahead of its record would take the call from the thread that made it, whose
 * later calls could then never be made again. So that thread is given time to come. */
static void hold_for_lane(struct machine *machine, struct worker_call *wanted, struct call *like,
                          struct json frame)
{
    struct execution *execution = &machine->execution;

    wanted->like = like;
    hold(execution, wanted, frame);
    if (execution->lanes_awaited_until)
        return;
    execution->lanes_awaited_until = machine_active_ms(machine) + LANE_PATIENCE_MS;
    execution->deadline += LANE_PATIENCE_MS; /* The time is not the code's to answer for. */
}

static void repeat_call(struct machine *machine, const struct worker_call *wanted,
                        struct call *recorded);

static void take_up_held(struct machine *machine)
{
    struct execution *execution = &machine->execution;
    scoped_free struct worker_call *held = execution->held;
    int count = execution->held_count;

    execution->held = NULL;
    execution->held_count = 0;
    execution->lanes_awaited_until = 0;
    for (int i = 0; i < count; i++) {
        struct call *like = execution->step && execution->unmade ? held[i].like : NULL;
        if (like && was_made(machine, like))
            like = find_in_order(machine, &held[i]);
        if (like) {
            repeat_call(machine, &held[i], like);
        } else if (execution->step && execution->unmade) {
            *array_push(execution->held, execution->held_count) = held[i];
            continue;
        } else if (execution->step) {
            admit(machine, &held[i]);
        }
        free(held[i].frame);
    }
}

int64_t broker_deadline(const struct machine *machine)
{
    int64_t until = machine->execution.lanes_awaited_until;

    return until && machine->active ? machine_now(machine) + until - machine_active_ms(machine) : 0;
}

void broker_on_time(struct machine *machine)
{
    int64_t until = machine->execution.lanes_awaited_until;

    if (!until || machine_active_ms(machine) < until)
        return;
    machine->execution.lanes_differ = true;
    take_up_held(machine);
}

static void repeat_call(struct machine *machine, const struct worker_call *wanted,
                        struct call *recorded)
{
    struct execution *execution = &machine->execution;
    struct open_call *open = effects_find(machine, recorded);
    struct copier copier = {machine->record, machine_now(machine)};
    char number[16];

    map_put(&execution->made, number_text(recorded, number), recorded);
    execution->unmade -= must_recur(recorded);
    execution->parking.is_catching_up |= open && *recorded->sub_agent;
    abandonment_track(machine, wanted, recorded);
    if (machine->parts.tape && !execution->rebuilding)
        copy_call(&copier, recorded);
    if (copier.err.code)
        machine_fault(machine, copier.err.message);
    else if (open)
        await_call(open, wanted);
    else
        broker_answer(machine, wanted->id, recorded);
    if (!execution->unmade)
        take_up_held(machine);
}

static int read_call(struct json frame, struct worker_call *wanted)
{
    scoped_buf struct buf canonical = {0};
    scoped_buf struct buf masked = {0};
    struct error err;

    wanted->id = json_int(json_get(frame, "id"), -1);
    wanted->thread = (int)(json_int(json_get(frame, "thread"), 0) & 0xFFFF);
    json_copy(json_get(frame, "lane"), wanted->lane, sizeof(wanted->lane));
    wanted->target = json_get(frame, "target");
    wanted->arguments = json_get(frame, "arguments");
    if (wanted->id < 0 || json_type(wanted->target) != JSON_STRING ||
        wanted->target.len > MAX_TARGET || json_type(wanted->arguments) != JSON_OBJECT ||
        json_parse(wanted->arguments.text, wanted->arguments.len, &wanted->arguments, &err) < 0 ||
        json_canonical(&canonical, wanted->target, &err) < 0 ||
        json_canonical(&canonical, wanted->arguments, &err) < 0)
        return -1;
    compare_mask_addresses(&masked, json_of(&canonical));
    sha256_hex(masked.data, masked.len, wanted->match);
    return 0;
}

bool broker_is_same_request(const struct call *call, const struct worker_call *wanted)
{
    const struct json none = {0};

    if (!exchange_is_target(wanted->target) || !json_same(call->target, wanted->target))
        return false;
    const struct identity first = identity_of(call->target, call->arguments, none, none);
    const struct identity now = identity_of(wanted->target, wanted->arguments, none, none);
    return strcmp(first.exact, now.exact) == 0;
}

/* With `loosely`, any call to the same target will do. */
static struct call *find_like(const struct machine *machine, const struct worker_call *wanted,
                              bool loosely)
{
    scoped_buf struct buf with_frames = {0};
    struct call *call = NULL;

    if (!loosely && machine->execution.unmade && compare_has_worker_frames(wanted->arguments))
        put_arguments(&with_frames, machine->record, wanted);
    else if (!loosely && !exchange_is_target(wanted->target))
        return NULL;
    for (int i = 0; i < MAX_COMPARED_CALLS && (call = next_unmade(machine, call)); i++)
        if (json_same(call->target, wanted->target) &&
            (loosely || broker_is_same_request(call, wanted) ||
             (with_frames.len && compare_arguments_alike(call->arguments, json_of(&with_frames)))))
            return call;
    return NULL;
}

/* A finished step sends nothing, whatever it asks for. */
static void answer_unrecorded(struct machine *machine, const struct worker_call *wanted)
{
    struct call *like = find_like(machine, wanted, true);

    diverge(machine, wanted);
    if (like) {
        repeat_call(machine, wanted, like);
    } else if (++machine->execution.unrecorded > MAX_UNRECORDED) {
        resume_fail(machine, "it kept making calls that it had not made before");
    } else {
        struct buf frame = frame_open("result", 0);
        json_put_int(&frame, "id", wanted->id);
        json_put(&frame, "error",
                 JSON_LITERAL("{\"code\":\"cancelled\",\"message\":\"The step has run before, "
                              "and did not make this call\"}"));
        frame_send(machine, &frame);
    }
}

static void defer(struct machine *machine, const struct worker_call *wanted)
{
    struct buf frame = frame_open("result", 0);

    machine->execution.deferred = true;
    json_put_int(&frame, "id", wanted->id);
    json_put_bool(&frame, "later", true);
    frame_send(machine, &frame);
}

int broker_on_call(struct machine *machine, struct json frame)
{
    struct execution *execution = &machine->execution;
    struct worker_call wanted = {0};

    if (read_call(frame, &wanted) < 0 ||
        machine->open_count + execution->held_count + execution->withheld_count +
                execution->order.held >=
            MAX_OUTSTANDING ||
        execution->held_bytes > MAX_HELD_BYTES)
        return -1;
    execution->parking.exchanges++;
    execution->parking.has_threads = !json_true(json_get(frame, "alone"));
    struct call *exact = find_in_lane(machine, &wanted) ?: find_in_order(machine, &wanted);
    struct call *recorded = exact ?: find_like(machine, &wanted, false);
    bool may_go_live = !execution->rebuilding && !machine->parts.tape;

    if (exact && must_recur(exact) && may_go_live && execution->parking.has_threads &&
        !execution->lanes_differ && is_of_another_lane(exact, &wanted))
        hold_for_lane(machine, &wanted, exact, frame);
    else if (recorded)
        repeat_call(machine, &wanted, recorded);
    else if (may_go_live && !execution->unmade)
        admit(machine, &wanted);
    else if (may_go_live && execution->parking.has_threads)
        hold(execution, &wanted, frame);
    /* The proxy cannot tell whose a subprocess's request is. */
    else if ((wanted.thread || exchange_is_target(wanted.target)) &&
             background_may_defer(broker_recorded_step(machine)))
        defer(machine, &wanted);
    else if (is_lenient(machine))
        answer_unrecorded(machine, &wanted);
    else
        diverge(machine, &wanted);
    return 0;
}
