#include "server/machine/internal.h"

#include "base/log.h"
#include "base/mem.h"

#include <stdarg.h>
#include <stdio.h>
#include <sys/param.h>

/* A run that brings the server down must not do so for ever; one that is merely unlucky, during
 * a spell of crashes, should still finish. */
#define MAX_RECOVERIES 32
#define MAX_JOURNAL_BYTES (256 * MIB)

struct machine *machine_new(const struct machine_parts *parts)
{
    struct machine *machine = xalloc(sizeof(*machine));
    struct record *record = parts->record;
    const struct step *last = record_last_step(record);

    machine->parts = *parts;
    machine->record = record;
    machine->ledger.changed_at = machine->code_waits_for = record->event_count;
    TAILQ_INIT(&machine->commands);
    TAILQ_INIT(&machine->open_calls);
    policy_load(json_get(record->agent, "policy"), &parts->catalog->ceiling, &machine->policy);
    checkpoint_set(&machine->checkpoints.latest, parts->checkpoint);
    checkpoint_set(&machine->checkpoints.complete, parts->complete_checkpoint);
    /* A copied step's calls are history, whatever became of them. */
    for (int i = 0; last && !last->from_journal && i < last->call_count; i++)
        if (!call_settled(record->calls[last->first_call + i]))
            effects_open(machine, record->calls[last->first_call + i]);
    return machine;
}

void machine_free(struct machine *machine)
{
    if (!machine)
        return;
    for (struct machine_command *command = TAILQ_FIRST(&machine->commands), *next; command;
         command = next) {
        next = TAILQ_NEXT(command, link);
        machine_command_free(command);
    }
    effects_free(machine);
    execution_clear(&machine->execution);
    checkpoints_free(&machine->checkpoints);
    context_free(&machine->context);
    resume_forget_sandbox(&machine->resume);
    buf_free(&machine->keeping.inherited);
    map_free(&machine->calls_by_frame);
    recording_free(&machine->trial.writes);
    free(machine->fault);
    free(machine);
}

int64_t machine_now(const struct machine *machine)
{
    return machine->parts.now(machine->parts.arg);
}

int64_t machine_calendar(const struct machine *machine)
{
    return (machine->parts.calendar ?: machine->parts.now)(machine->parts.arg);
}

int64_t machine_time_of(const struct machine *machine, int64_t calendar_ms)
{
    int64_t time = calendar_ms - machine_calendar(machine) + machine_now(machine);

    return calendar_ms ? MAX(1, time) : 0;
}

bool machine_skip_time(struct machine *machine, int64_t ms)
{
    const struct record *record = machine->record;

    if (machine->active || (record->status == RUN_RUNNING && !record->parked))
        return false;
    /* Neither a kept sandbox nor a checkpoint that is on its way has had that time. */
    machine->last_active_at += ms;
    machine->checkpoints.saving.since += ms;
    return true;
}

static int64_t last_event_at(const struct machine *machine)
{
    return machine->record->events[machine->record->event_count - 1].at;
}

int64_t machine_active_ms(const struct machine *machine)
{
    return machine->record->active_ms +
           (machine->active ? machine_now(machine) - last_event_at(machine) : 0);
}

const struct policy *machine_policy(const struct machine *machine)
{
    return &machine->policy;
}

bool machine_active(const struct machine *machine)
{
    return machine->active;
}

bool machine_idle(const struct machine *machine)
{
    return !machine->active && machine->sandbox == SANDBOX_NONE && !effects_in_flight(machine) &&
           TAILQ_EMPTY(&machine->commands);
}

struct buf frame_open(const char *type, int step)
{
    struct buf frame = {0};

    json_open(&frame, NULL, '{');
    json_put_str(&frame, "type", type);
    if (step)
        json_put_int(&frame, "step", step);
    return frame;
}

struct machine_command *frame_send(struct machine *machine, struct buf *frame)
{
    json_close(frame, '}');
    return machine_queue_command(machine, COMMAND_SANDBOX_SEND, frame);
}

void machine_send_early(struct machine *machine, struct machine_command *command)
{
    if (!machine->is_watched)
        command->after = machine->code_waits_for;
}

void machine_set_watched(struct machine *machine, bool is_watched)
{
    machine->is_watched = is_watched;
}

/* If a crash loses these, the run is as it was while the model's reply was still arriving. */
static bool only_prepares_step(enum event_type type)
{
    return type == EVENT_MODEL_REPLIED || type == EVENT_STEP_PROPOSED ||
           type == EVENT_STEP_REPAIRED || type == EVENT_STEP_PREVIEWED ||
           type == EVENT_STEP_STARTED || type == EVENT_SANDBOX_STARTED;
}

int64_t machine_preparing_since(const struct machine *machine)
{
    int64_t durable = machine->parts.durable;

    if (durable < machine->code_waits_for || durable >= machine->record->event_count ||
        !TAILQ_EMPTY(&machine->commands))
        return 0;
    return machine->record->events[durable].at;
}

bool machine_emit(struct machine *machine, enum event_type type, struct buf *data)
{
    struct record *record = machine->record;
    struct error err;

    json_close(data, '}');
    int status = record_append(record, type, machine_now(machine), json_of(data), &err);
    buf_free(data);
    if (status < 0)
        return machine_fault(machine, err.message);
    if (machine->active)
        machine->last_active_at = last_event_at(machine);
    if (!only_prepares_step(type))
        machine->code_waits_for = record->event_count;
    if (record_changes_ledger(record, record->event_count))
        machine->ledger.changed_at = record->event_count;
    return true;
}

struct machine_command *machine_queue_command(struct machine *machine, enum command_type type,
                                              struct buf *data)
{
    struct machine_command *command = xalloc(sizeof(*command));

    command->type = type;
    command->after = machine->record->event_count;
    if (data) {
        command->data = *data;
        *data = (struct buf){0};
    }
    TAILQ_INSERT_TAIL(&machine->commands, command, link);
    return command;
}

static enum command_type stop_for(enum command_type type)
{
    if (type <= COMMAND_MODEL_STOP)
        return COMMAND_MODEL_STOP;
    if (type <= COMMAND_PREVIEW_STOP)
        return COMMAND_PREVIEW_STOP;
    return type <= COMMAND_SANDBOX_STOP ? COMMAND_SANDBOX_STOP : COMMAND_CALL_STOP;
}

void machine_queue_stop(struct machine *machine, enum command_type stop, const struct call *call)
{
    struct machine_command *command, *next;

    for (command = TAILQ_FIRST(&machine->commands); command; command = next) {
        next = TAILQ_NEXT(command, link);
        if (command->type < COMMAND_LEDGER_ASK && stop_for(command->type) == stop &&
            command->call == call) {
            TAILQ_REMOVE(&machine->commands, command, link);
            machine_command_free(command);
        }
    }
    command = xalloc(sizeof(*command));
    *command = (struct machine_command){.type = stop, .call = call};
    TAILQ_INSERT_HEAD(&machine->commands, command, link);
}

bool machine_asks_model_next(const struct machine *machine)
{
    const struct machine_command *command = TAILQ_FIRST(&machine->commands);

    return command && command->type == COMMAND_MODEL_START;
}

struct machine_command *machine_next_command(struct machine *machine)
{
    struct machine_command *command = TAILQ_FIRST(&machine->commands);

    if (!command || command->after > machine->parts.durable)
        return NULL;
    TAILQ_REMOVE(&machine->commands, command, link);
    return command;
}

void machine_command_free(struct machine_command *command)
{
    buf_free(&command->data);
    free(command->question);
    free(command);
}

void machine_on_durable(struct machine *machine, int64_t events)
{
    machine->parts.durable = events;
}

int machine_current_step(const struct machine *machine)
{
    const struct record *record = machine->record;
    const struct step *last = record_last_step(record);

    return last && !last->outcome.text ? last->number : record->step_count + 1;
}

int machine_step_being_written(const struct machine *machine)
{
    return machine->model_purpose == PURPOSE_STEP ? machine->record->step_count + 1 : 0;
}

int machine_step_being_run(const struct machine *machine)
{
    const struct execution *execution = &machine->execution;

    return execution->step && !execution->rebuilding &&
                   execution->began_after <= machine->parts.durable
               ? execution->step->number
               : 0;
}

static bool is_over(const struct record *record)
{
    return record->stopping.text || record_ended(record);
}

void machine_fail(struct machine *machine, int step, const char *code, const char *format, ...)
{
    char message[2048];
    va_list args;

    if (is_over(machine->record))
        return;
    va_start(args, format);
    vsnprintf(message, sizeof(message), format, args);
    va_end(args);
    EMIT(machine, EVENT_RUN_STOPPING, .status.str = "failed", .error = {code, message, step});
}

bool machine_fault(struct machine *machine, const char *what)
{
    bool first = !machine->fault;

    log_error(machine->record->id, "internal error: %s", what);
    machine->cannot_wind_down = is_over(machine->record);
    machine->active = false;
    if (first) {
        machine->fault = xprintf("A fault in Reprise ended the run: %s", what);
        machine_fail(machine, machine_current_step(machine), "internal_error", "%s",
                     machine->fault);
    }
    return false;
}

void machine_break(struct machine *machine, const char *what)
{
    machine_fault(machine, what);
    machine_advance(machine);
}

void machine_diverge(struct machine *machine, int step, const struct difference *found)
{
    bool replay = machine->parts.tape != NULL;
    scoped_buf struct buf difference = {0};
    scoped_free char *message =
        xprintf("%s, step %d differed from its record in: %s",
                replay ? "In the replay" : "When the run's state was rebuilt", step, found->field);

    if (is_over(machine->record))
        return;
    difference_write(&difference, NULL, step, found);
    EMIT(machine, EVENT_RUN_STOPPING, .status.str = "failed",
         .error = {replay ? "replay_diverged" : "rebuild_diverged", message, step},
         .first_difference = json_of(&difference));
}

static void stop_model_and_preview(struct machine *machine)
{
    if (machine->model_purpose)
        machine_queue_stop(machine, COMMAND_MODEL_STOP, NULL);
    if (machine->previewing)
        machine_queue_stop(machine, COMMAND_PREVIEW_STOP, NULL);
    model_requests_abandon(machine);
    machine->previewing = false;
}

/* Carries out run.stopping: everything ends now, but for a write in flight. */
static void wind_down(struct machine *machine)
{
    struct record *record = machine->record;
    struct json error = json_get(record->stopping, "error");
    const struct step *last = record_last_step(record);

    stop_model_and_preview(machine);
    if (last && last->start.text && !last->outcome.text) {
        scoped_free char *code = json_strdup(json_get(error, "code"));
        scoped_free char *message = json_strdup(json_get(error, "message"));
        execution_abort(machine, code, message);
    }
    execution_drop(machine);
    effects_stop_reads(machine);
    effects_advance(machine);
    machine->active = false;
    /* A sub-agent has been told to stop by now, and its report may be what cannot be recorded. */
    if (effects_in_flight(machine) || (sub_agents_pending(machine) && !machine->cannot_wind_down))
        return;
    if (!machine->cannot_wind_down) {
        struct buf data =
            EVENT_OPEN(EVENT_RUN_FINISHED, .work_cut_off = background_cut_off(record));
        json_splice(&data, record->stopping);
        if (machine_emit(machine, EVENT_RUN_FINISHED, &data))
            return;
    }
    EMIT(machine, EVENT_RUN_FINISHED, .status.str = "failed",
         .error = {"internal_error", machine->fault, machine_current_step(machine)});
}

void machine_advance(struct machine *machine)
{
    struct record *record = machine->record;

    for (int64_t seen = -1; seen != record->event_count && !record_ended(record);) {
        seen = record->event_count;
        if (record->bytes > MAX_JOURNAL_BYTES)
            machine_fail(machine, machine_current_step(machine), "journal_limit",
                         "The run's journal grew past %zu MiB", MAX_JOURNAL_BYTES / MIB);
        if (record->stopping.text) {
            wind_down(machine);
            continue;
        }
        background_advance(machine);
        waits_advance(machine);
        effects_advance(machine);
        parking_advance(machine);
        sub_agents_park(machine);
        if (!machine->active || record->stopping.text)
            continue;
        if (machine->parts.tape)
            replay_advance(machine);
        else
            steps_advance(machine);
    }
    if (record_ended(record)) {
        machine->active = false;
        if (!keeping_outlasts_run(machine))
            execution_drop(machine);
    }
    if (!machine->active)
        context_free(&machine->context);
    keeping_advance(machine);
}

void machine_start(struct machine *machine)
{
    struct record *record = machine->record;

    if (machine->active || record->status > RUN_RUNNING || record->deferred)
        return;
    if (record->parked || record->stopping.text) {
        machine_advance(machine);
        return;
    }
    machine->active = EMIT(machine, EVENT_RUN_STARTED, .recovery = record->status == RUN_RUNNING);
    machine->waking.is_behind = !machine->execution.step && machine->open_count;
    machine->waking.active_ms = record->active_ms;
    checkpoints_on_start(machine);
    if (record->recoveries > MAX_RECOVERIES)
        machine_fail(machine, machine_current_step(machine), "recovery_limit",
                     "The server crashed %d times while this run made no progress", MAX_RECOVERIES);
    machine_advance(machine);
}

static void give_up_slot(struct machine *machine, const char *cause)
{
    const struct record *record = machine->record;
    bool is_news = cause && record->status == RUN_QUEUED && !json_is(record->delay, cause);

    if ((machine->active || is_news) && !EMIT(machine, EVENT_RUN_SUSPENDED, .message.str = cause))
        machine_advance(machine);
    machine->active = false;
    context_free(&machine->context);
    stop_model_and_preview(machine);
    effects_stop_reads(machine);
}

void machine_delay(struct machine *machine, const char *cause)
{
    give_up_slot(machine, cause);
    execution_drop(machine);
}

void machine_hold(struct machine *machine, const char *cause)
{
    machine->checkpoints.saving.held = machine->checkpoints.saving.step != 0;
    give_up_slot(machine, cause);
    if (machine->sandbox != SANDBOX_READY || machine->resume.under_way)
        execution_drop(machine);
}

void machine_suspend(struct machine *machine)
{
    machine_delay(machine, NULL);
}

void machine_cancel(struct machine *machine, const char *author)
{
    if (!is_over(machine->record))
        EMIT(machine, EVENT_RUN_STOPPING, .status.str = "cancelled", .author.str = author,
             .error = {"cancelled", "The run was cancelled", machine_current_step(machine)});
    machine_advance(machine);
}

void machine_interrupt(struct machine *machine, int step)
{
    if (machine->record->status != RUN_WAITING)
        machine->interrupted_step = step;
    machine_advance(machine);
}

int64_t machine_when_active(const struct machine *machine, int64_t active_ms)
{
    return last_event_at(machine) + active_ms - machine->record->active_ms;
}

static int64_t run_deadline(const struct machine *machine)
{
    return machine->active && !machine->resume.under_way
               ? machine_when_active(machine, (int64_t)(machine->policy.run_wall_seconds * 1000))
               : 0;
}

static int64_t resume_deadline(const struct machine *machine)
{
    int64_t deadline = machine->resume.deadline;

    return machine->active && deadline ? machine_when_active(machine, deadline) : 0;
}

static bool is_interrupted(const struct machine *machine)
{
    const struct execution *execution = &machine->execution;

    return machine->active && execution->step && !execution->rebuilding &&
           execution->step->number == machine->interrupted_step;
}

static int64_t step_deadline(const struct machine *machine)
{
    const struct execution *execution = &machine->execution;

    if (is_interrupted(machine))
        return machine_now(machine);
    return machine->active && execution->step && !execution->parking.holds_clock
               ? machine_when_active(machine, execution->deadline)
               : 0;
}

int64_t machine_deadline(const struct machine *machine)
{
    int64_t deadlines[] = {run_deadline(machine),
                           step_deadline(machine),
                           resume_deadline(machine),
                           checkpoints_deadline(machine),
                           large_results_deadline(machine),
                           reply_order_deadline(&machine->execution.order),
                           machine_time_of(machine, record_wake_at(machine->record)),
                           parking_deadline(machine),
                           abandonment_deadline(machine),
                           broker_deadline(machine),
                           background_deadline(machine),
                           machine->active ? machine->retry_at : 0};
    int64_t first = keeping_deadline(machine);

    for (size_t i = 0; i < countof(deadlines) && !is_over(machine->record); i++)
        if (deadlines[i] && (!first || deadlines[i] < first))
            first = deadlines[i];
    return first;
}

static bool has_come(const struct machine *machine, int64_t deadline)
{
    return deadline && deadline <= machine_now(machine) && !is_over(machine->record);
}

void machine_on_time(struct machine *machine)
{
    if (machine->record->deferred && machine->record->due_at <= machine_calendar(machine))
        EMIT(machine, EVENT_RUN_DUE);
    if (has_come(machine, run_deadline(machine)))
        machine_fail(machine, machine_current_step(machine), "run_wall_limit",
                     "The run was stopped at its limit of %g seconds",
                     machine->policy.run_wall_seconds);
    if (is_interrupted(machine) && !is_over(machine->record)) {
        execution_lost(machine, "interrupted", "The step was stopped, because its caller left");
    } else if (has_come(machine, step_deadline(machine))) {
        scoped_free char *message = xprintf(
            "The step was stopped at its limit of %g seconds%s", machine->policy.step_wall_seconds,
            tools_have_kind(machine->record->tools, TOOL_KIND_SLEEP)
                ? ". time.sleep counts toward that limit, and the tool sleep does not"
                : "");
        execution_lost(machine, "step_wall_limit", message);
    }
    if (has_come(machine, resume_deadline(machine)))
        resume_fail(machine, "it took too long");
    abandonment_on_time(machine);
    broker_on_time(machine);
    reply_order_on_time(machine);
    checkpoints_on_time(machine);
    large_results_on_time(machine);
    if (keeping_deadline(machine) && keeping_deadline(machine) <= machine_now(machine))
        machine_evict(machine);
    if (decisions_expired(machine) && !is_over(machine->record))
        decisions_expire(machine);
    machine_advance(machine);
}
