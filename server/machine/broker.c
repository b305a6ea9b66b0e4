#include "server/machine/internal.h"

#include "base/mem.h"
#include "server/journal/copy.h"
#include "server/policy/exchange.h"

#include <stdio.h>

/* An honest worker has at most one call outstanding for each thread. */
#define MAX_OUTSTANDING 4096
#define MAX_HELD_BYTES (64 * MIB)
#define MAX_TARGET 512

/* The journal that holds the running step's recorded calls. */
static const struct record *recording(const struct machine *machine)
{
    return machine->parts.tape ? machine->parts.tape : machine->record;
}

static const struct step *recorded_step(const struct machine *machine)
{
    return record_step(recording(machine), machine->execution.step->number);
}

/* A cancelled call lost a race with its step's end, and need not be made again. */
static bool must_recur(const struct call *call)
{
    return call->status != CALL_CANCELLED;
}

void broker_begin(struct machine *machine)
{
    const struct step *step = recorded_step(machine);

    for (int i = 0; i < step->call_count; i++)
        machine->execution.unmade += must_recur(recording(machine)->calls[step->first_call + i]);
}

static const char *number_text(const struct call *call, char text[16])
{
    snprintf(text, 16, "%d", call->number);
    return text;
}

static const struct call *first_unmade(const struct machine *machine)
{
    const struct step *step = recorded_step(machine);
    char number[16];

    for (int i = 0; machine->execution.unmade && i < step->call_count; i++) {
        const struct call *call = recording(machine)->calls[step->first_call + i];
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

/* `ask` is the call that the record lacks, or NULL. */
static void diverge(struct machine *machine, const struct ask *ask)
{
    const struct call *expected = first_unmade(machine);
    scoped_buf struct buf recorded = {0};
    scoped_buf struct buf replayed = {0};

    if (expected)
        describe(&recorded, expected->target, expected->arguments);
    if (ask)
        describe(&replayed, ask->target, ask->arguments);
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

void broker_answer(struct machine *machine, int64_t asker, const struct call *call)
{
    /* Code that was told of an unknown outcome would retry. */
    if (!call_settled(call) || call->status == CALL_CANCELLED)
        return;
    struct buf frame = frame_open("result", 0);
    json_put_int(&frame, "id", asker);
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

static void await_call(struct open_call *open, const struct ask *ask)
{
    open->asked = true;
    open->asker = ask->id;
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
static void put_arguments(struct buf *data, const struct record *record, const struct ask *ask)
{
    json_open(data, NULL, '{');
    struct json bound = broker_put_unbound(data, record, ask->target, ask->arguments);
    json_put_members(data, bound, NULL);
    json_close(data, '}');
}

/* Journals a call that no record has. effects.c takes it from here. */
static void admit(struct machine *machine, const struct ask *ask)
{
    struct record *record = machine->record;
    struct json effect = json_get(broker_tool(machine, ask->target), "effect");
    bool reads = exchange_is_target(ask->target) ? exchange_is_read(ask->arguments)
                                                 : json_is(effect, "read");

    if (record->call_count >= machine->policy.max_calls) {
        scoped_free char *message =
            xprintf("The run has reached its limit of %d calls", (int)machine->policy.max_calls);
        execution_lost(machine, "call_limit", message);
        return;
    }
    scoped_buf struct buf arguments = {0};
    put_arguments(&arguments, record, ask);
    if (EMIT(machine, EVENT_CALL_REQUESTED, .step = machine->execution.step->number,
             .call = record->call_count + 1, .target.json = ask->target,
             .effect.str = reads ? "read" : "write", .match.str = ask->match,
             .occurrence = ask->occurrence, .arguments = json_of(&arguments)))
        await_call(effects_open(machine, record->calls[record->call_count - 1]), ask);
}

/* With threads, a new call can come before the recorded ones. It goes live only after them. */
static void hold(struct execution *execution, const struct ask *ask, struct json frame)
{
    struct ask *held = array_push(execution->held, execution->held_count);

    *held = *ask;
    held->frame = xmemdup(frame.text, frame.len);
    held->target.text = held->frame + (ask->target.text - frame.text);
    held->arguments.text = held->frame + (ask->arguments.text - frame.text);
    execution->held_bytes += frame.len;
}

static void release_held(struct machine *machine)
{
    scoped_free struct ask *held = machine->execution.held;
    int count = machine->execution.held_count;

    machine->execution.held = NULL;
    machine->execution.held_count = 0;
    for (int i = 0; i < count; i++) {
        if (machine->execution.step)
            admit(machine, &held[i]);
        free(held[i].frame);
    }
}

static void repeat_call(struct machine *machine, const struct ask *ask, struct call *recorded)
{
    struct execution *execution = &machine->execution;
    struct open_call *open = effects_find(machine, recorded);
    struct copier copier = {machine->record, machine_now(machine)};
    char number[16];

    map_put(&execution->made, number_text(recorded, number), recorded);
    execution->unmade -= must_recur(recorded);
    if (machine->parts.tape && !execution->rebuilding)
        copy_call(&copier, recorded);
    if (copier.err.code)
        machine_fault(machine, copier.err.message);
    else if (open)
        await_call(open, ask);
    else
        broker_answer(machine, ask->id, recorded);
    if (!execution->unmade)
        release_held(machine);
}

static int read_ask(struct json frame, struct ask *ask)
{
    scoped_buf struct buf canonical = {0};
    scoped_buf struct buf masked = {0};
    struct error err;

    ask->id = json_int(json_get(frame, "id"), -1);
    ask->target = json_get(frame, "target");
    ask->arguments = json_get(frame, "arguments");
    if (ask->id < 0 || json_type(ask->target) != JSON_STRING || ask->target.len > MAX_TARGET ||
        json_type(ask->arguments) != JSON_OBJECT ||
        json_parse(ask->arguments.text, ask->arguments.len, &ask->arguments, &err) < 0 ||
        json_canonical(&canonical, ask->target, &err) < 0 ||
        json_canonical(&canonical, ask->arguments, &err) < 0)
        return -1;
    compare_mask_addresses(&masked, json_of(&canonical));
    sha256_hex(masked.data, masked.len, ask->match);
    return 0;
}

int broker_on_call(struct machine *machine, struct json frame)
{
    struct execution *execution = &machine->execution;
    struct ask ask = {0};

    if (read_ask(frame, &ask) < 0 ||
        machine->open_count + execution->held_count >= MAX_OUTSTANDING ||
        execution->held_bytes > MAX_HELD_BYTES)
        return -1;
    ask.occurrence = map_count_up(&execution->occurrences, ask.match);
    struct call *recorded =
        record_find_call(recording(machine), execution->step->number, ask.match, ask.occurrence);
    bool may_go_live = !execution->rebuilding && !machine->parts.tape;

    if (recorded)
        repeat_call(machine, &ask, recorded);
    else if (may_go_live && !execution->unmade)
        admit(machine, &ask);
    else if (may_go_live && !json_true(json_get(frame, "alone")))
        hold(execution, &ask, frame);
    else
        diverge(machine, &ask);
    return 0;
}
