/* A sandbox between its uses: frozen while its run waits, passed to a follow-up, or given up. */
#include "server/machine/internal.h"

#include "base/mem.h"
#include "server/policy/exchange.h"

#include <string.h>
#include <sys/param.h>

#define MAX_MEMORY_KB ((int64_t)1 << 32)
/* For the estimate of what it would cost to do without a sandbox. */
#define RESTORED_BYTES_PER_MS 100000
#define NEW_SANDBOX_MS 100
#define LOSS_MS 60000

bool keeping_outlasts_run(const struct machine *machine)
{
    const struct record *record = machine->record;

    return !json_present(record->script) && !json_present(record->parent) && !machine->parts.tape;
}

bool machine_evictable(const struct machine *machine)
{
    return !machine->active && machine->sandbox != SANDBOX_NONE && !effects_in_flight(machine);
}

void machine_evict(struct machine *machine)
{
    if (!machine_evictable(machine))
        return;
    execution_drop(machine);
    if (machine->record->parked)
        machine_advance(machine);
}

/* Nothing that code can add to the journal may put this off. */
int64_t keeping_deadline(const struct machine *machine)
{
    int64_t idle = machine->last_active_at + machine->parts.keep_ms;

    return machine_evictable(machine) ? checkpoints_saving_until(machine) ?: MAX(idle, 1) : 0;
}

struct kept machine_kept(const struct machine *machine)
{
    const struct checkpoints *checkpoints = &machine->checkpoints;
    int64_t cost = checkpoints->unsaved_ms + checkpoints->latest.bytes / RESTORED_BYTES_PER_MS;

    if (!machine_evictable(machine))
        return (struct kept){0};
    if (machine->execution.step)
        cost += machine_active_ms(machine) - machine->execution.began_active_ms;
    if (checkpoints->saving.step || checkpoints->latest.step != checkpoints->complete.step)
        cost += LOSS_MS;
    /* A run that waits will go on, and one that has ended may never be followed up. */
    if (!record_ended(machine->record))
        cost += NEW_SANDBOX_MS;
    return (struct kept){true, machine->keeping.memory_kb + (int64_t)(machine->record->bytes / KIB),
                         cost};
}

static void tell(struct machine *machine, const char *type)
{
    struct buf frame = frame_open(type, 0);

    frame_send(machine, &frame);
}

static void freeze(struct machine *machine)
{
    struct open_call *open;

    machine->keeping.frozen = true;
    tell(machine, "freeze");
    TAILQ_FOREACH (open, &machine->open_calls, link)
        if (open->awaited && exchange_is_target(open->call->target))
            *array_push(machine->execution.frozen_calls, machine->execution.frozen_count) =
                open->call;
}

/* A client's timeout has run on, so it must find its reply there when it wakes. */
static bool awaits_reply(const struct machine *machine)
{
    const struct execution *execution = &machine->execution;

    for (int i = 0; i < execution->frozen_count && !execution->unmade; i++)
        if (!call_settled(execution->frozen_calls[i]))
            return true;
    return false;
}

/* It would be given up before the run needs it. */
static bool sleeps_too_long(const struct machine *machine)
{
    const struct record *record = machine->record;

    return json_is(json_get(record->waiting, "reason"), "sleep") &&
           machine_time_of(machine, record_wake_at(record)) > keeping_deadline(machine);
}

void keeping_advance(struct machine *machine)
{
    const struct record *record = machine->record;
    struct keeping *keeping = &machine->keeping;
    bool rests = record->status >= RUN_WAITING;

    if (machine->sandbox != SANDBOX_READY)
        return;
    if (sleeps_too_long(machine)) {
        machine_evict(machine);
    } else if (rests && !keeping->frozen && !machine->checkpoints.saving.step) {
        freeze(machine);
    } else if (keeping->frozen && (record->parked || (machine->active && !awaits_reply(machine)))) {
        keeping->frozen = false;
        keeping->memory_kb = 0;
        tell(machine, "thaw");
    }
}

void keeping_on_frozen(struct machine *machine, struct json frame)
{
    int64_t memory_kb = json_int(json_get(frame, "memory_kb"), 0);

    if (machine->keeping.frozen)
        machine->keeping.memory_kb = MIN(MAX(memory_kb, 0), MAX_MEMORY_KB);
}

bool keeping_froze(const struct machine *machine, const struct call *call)
{
    for (int i = 0; i < machine->execution.frozen_count; i++)
        if (machine->execution.frozen_calls[i] == call)
            return true;
    return false;
}

bool keeping_may_be_retry(const struct machine *machine, const struct worker_call *wanted)
{
    const struct execution *execution = &machine->execution;
    int first = MAX(execution->frozen_count - MAX_COMPARED_CALLS, 0);

    for (int i = first; i < execution->frozen_count; i++)
        if (execution->frozen_calls[i]->write &&
            broker_is_same_request(execution->frozen_calls[i], wanted))
            return true;
    return false;
}

static bool fits(const struct machine *machine, const struct machine *source)
{
    const struct record *record = machine->record, *earlier = source->record;
    const struct policy *ours = &machine->policy, *theirs = &source->policy;
    /* Only a sandbox that has run no code can be kept from changing its inputs. */
    bool sealed = json_at(earlier->inputs, 0).text || !json_at(record->inputs, 0).text;

    return sealed && record->step_count == earlier->step_count &&
           json_same(json_get(record->created, "runtime"), json_get(earlier->created, "runtime")) &&
           ours->memory_mb == theirs->memory_mb && ours->max_processes == theirs->max_processes &&
           ours->workspace_mb == theirs->workspace_mb &&
           ours->fresh_interpreter == theirs->fresh_interpreter;
}

bool machine_take_over(struct machine *machine, struct machine *source)
{
    if (!record_ended(source->record) || source->sandbox != SANDBOX_READY ||
        source->resume.under_way || source->execution.step || !TAILQ_EMPTY(&source->commands) ||
        machine->sandbox != SANDBOX_NONE || !fits(machine, source))
        return false;
    checkpoints_free(&machine->checkpoints);
    machine->checkpoints = source->checkpoints;
    machine->checkpoints.spent_bytes = 0;
    machine->keeping = source->keeping;
    if (!machine->keeping.inherited.len)
        json_put(&machine->keeping.inherited, NULL, source->record->sandbox);
    machine->sandbox = SANDBOX_READY;
    machine->built = source->built;
    machine->last_active_at = machine_now(machine);
    source->checkpoints = (struct checkpoints){0};
    source->keeping = (struct keeping){0};
    source->sandbox = SANDBOX_NONE;
    return true;
}
