#include "server/machine/internal.h"

#include "base/mem.h"
#include "server/journal/copy.h"
#include "server/policy/exchange.h"

#include <stdio.h>

/* An honest worker has at most one call outstanding for each thread. */
#define MAX_OUTSTANDING 4096
#define MAX_HELD_BYTES (64 * MIB)
#define MAX_TARGET 512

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

void broker_begin(struct machine *machine)
{
    const struct step *step = broker_recorded_step(machine);

    machine->execution.recorded_calls = step->first_call + step->call_count;
    for (int i = 0; i < step->call_count; i++)
        machine->execution.unmade +=
            must_recur(broker_recording(machine)->calls[step->first_call + i]);
}

static const char *number_text(const struct call *call, char text[16])
{
    snprintf(text, 16, "%d", call->number);
    return text;
}

static const struct call *first_unmade(const struct machine *machine)
{
    const struct step *step = broker_recorded_step(machine);
    char number[16];

    for (int i = 0; machine->execution.unmade && i < step->call_count; i++) {
        const struct call *call = broker_recording(machine)->calls[step->first_call + i];
        if (must_recur(call) && !map_get(&machine->execution.made, number_text(call, number)))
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
    const struct call *expected = first_unmade(machine);
    scoped_buf struct buf recorded = {0};
    scoped_buf struct buf replayed = {0};

    if (expected)
        describe(&recorded, expected->target, expected->arguments);
    if (wanted)
        describe(&replayed, wanted->target, wanted->arguments);
    machine_diverge(machine, machine->execution.step->number,
                    &(struct difference){"calls", json_of(&recorded), json_of(&replayed)});
}

bool broker_missed_call(struct machine *machine)
{
    const struct execution *execution = &machine->execution;

    if (execution->unmade)
        diverge(machine, execution->held_count ? execution->held : NULL);
    return execution->unmade > 0;
}

void broker_answer(struct machine *machine, int64_t frame_id, const struct call *call)
{
    /* Code that was told of an unknown outcome would retry. */
    if (call_settled(call) && call->status != CALL_CANCELLED &&
        !abandonment_withholds(machine, frame_id, call))
        broker_send_result(machine, frame_id, call);
}

void broker_send_result(struct machine *machine, int64_t frame_id, const struct call *call)
{
    struct buf frame = frame_open("result", 0);

    json_put_int(&frame, "id", frame_id);
    if (call->status == CALL_SUCCEEDED)
        json_put(&frame, "value", json_get(call->outcome, "result"));
    else
        json_put(&frame, "error", json_get(call->outcome, "error"));
    json_close(&frame, '}');
    machine_queue_command(machine, COMMAND_SANDBOX_SEND, &frame);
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
    scoped_buf struct buf arguments = {0};
    put_arguments(&arguments, record, wanted);
    if (EMIT(machine, EVENT_CALL_REQUESTED, .step = machine->execution.step->number,
             .call = record->call_count + 1, .target.json = wanted->target,
             .effect.str = reads ? "read" : "write", .match.str = wanted->match,
             .occurrence = next_occurrence(machine, wanted->match), .thread = wanted->thread,
             .arguments = json_of(&arguments))) {
        await_call(effects_open(machine, record->calls[record->call_count - 1]), wanted);
        abandonment_track(machine, wanted, record->calls[record->call_count - 1]);
    }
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

static void release_held(struct machine *machine)
{
    scoped_free struct worker_call *held = machine->execution.held;
    int count = machine->execution.held_count;

    machine->execution.held = NULL;
    machine->execution.held_count = 0;
    for (int i = 0; i < count; i++) {
        if (machine->execution.step)
            admit(machine, &held[i]);
        free(held[i].frame);
    }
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
        release_held(machine);
}

static int read_call(struct json frame, struct worker_call *wanted)
{
    scoped_buf struct buf canonical = {0};
    scoped_buf struct buf masked = {0};
    struct error err;

    wanted->id = json_int(json_get(frame, "id"), -1);
    wanted->thread = (int)(json_int(json_get(frame, "thread"), 0) & 0xFFFF);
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

/* A thread that is ahead of its record must not take the place of the main thread's like call, or
 * of one by a later step's threads, which would then wait for a step that never comes. */
static struct call *find_recorded(struct machine *machine, const struct worker_call *wanted)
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
    while (call && by_thread && json_int(json_get(call->request, "thread"), 0) != wanted->thread);
    return call && call->number <= execution->recorded_calls ? call : NULL;
}

static void defer(struct machine *machine, const struct worker_call *wanted)
{
    struct buf frame = frame_open("result", 0);

    machine->execution.deferred = true;
    json_put_int(&frame, "id", wanted->id);
    json_put_bool(&frame, "later", true);
    json_close(&frame, '}');
    machine_queue_command(machine, COMMAND_SANDBOX_SEND, &frame);
}

int broker_on_call(struct machine *machine, struct json frame)
{
    struct execution *execution = &machine->execution;
    struct worker_call wanted = {0};

    if (read_call(frame, &wanted) < 0 ||
        machine->open_count + execution->held_count + execution->withheld_count >=
            MAX_OUTSTANDING ||
        execution->held_bytes > MAX_HELD_BYTES)
        return -1;
    struct call *recorded = find_recorded(machine, &wanted);
    bool may_go_live = !execution->rebuilding && !machine->parts.tape;

    if (recorded)
        repeat_call(machine, &wanted, recorded);
    else if (may_go_live && !execution->unmade)
        admit(machine, &wanted);
    else if (may_go_live && !json_true(json_get(frame, "alone")))
        hold(execution, &wanted, frame);
    /* The proxy cannot tell whose a subprocess's request is. */
    else if ((wanted.thread || exchange_is_target(wanted.target)) &&
             background_may_defer(broker_recorded_step(machine)))
        defer(machine, &wanted);
    else
        diverge(machine, &wanted);
    return 0;
}
