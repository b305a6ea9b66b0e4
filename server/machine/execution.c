#include "server/machine/internal.h"

#include "base/json/fields.h"
#include "base/mem.h"
#include "base/text.h"
#include "server/agent/runtime_hint.h"
#include "server/journal/copy.h"
#include "server/journal/files/images.h"
#include "server/policy/exchange.h"

#include <string.h>

#define MAX_START_ATTEMPTS 3
/* Code may be what gets its pod evicted, each time. */
#define MAX_LOSSES 10
#define MAX_CLOCK_FRAGMENT (512 * KIB)
#define MAX_CLOCK_PER_STEP (8 * MIB)
#define MAX_CALL_RESULTS MIB
#define MAX_ANSWERS_TOLD (4 * KIB)
#define MAX_SKIPPED ((int64_t)1 << 40)

/* A worker cannot claim any other, so it cannot pose as a limit that the server keeps. */
static const char *const worker_error_codes[] = {
    "exception",    "syntax_error",    "exit",          "missing_dependency",
    "memory_limit", "workspace_limit", "process_limit", NULL,
};

void execution_clear(struct execution *execution)
{
    capture_free(&execution->out);
    capture_free(&execution->err);
    buf_free(&execution->files);
    buf_free(&execution->ended);
    map_free(&execution->occurrences);
    map_free(&execution->by_lane);
    map_free(&execution->made);
    free(execution->order.replies);
    free(execution->frozen_calls);
    for (int i = 0; i < execution->held_count; i++)
        free(execution->held[i].frame);
    free(execution->held);
    map_free(&execution->overdue);
    free(execution->withheld);
    *execution = (struct execution){0};
}

bool execution_is_live(const struct execution *execution)
{
    return execution->step && !execution->rebuilding && !execution->unmade;
}

static void end_execution(struct machine *machine)
{
    struct open_call *open;

    execution_clear(&machine->execution);
    TAILQ_FOREACH (open, &machine->open_calls, link)
        open->awaited = false;
}

void execution_drop(struct machine *machine)
{
    if (machine->sandbox != SANDBOX_NONE)
        machine_queue_stop(machine, COMMAND_SANDBOX_STOP, NULL);
    machine->sandbox = SANDBOX_NONE;
    machine->built = 0;
    machine->checkpoints.saving = (struct saving){0};
    resume_forget_sandbox(&machine->resume);
    buf_free(&machine->keeping.inherited);
    machine->keeping = (struct keeping){0};
    map_free(&machine->calls_by_frame);
    end_execution(machine);
}

/* Not HTTP requests, which the process that counts calls does not see. */
static int count_tool_calls(const struct record *record, const struct step *step)
{
    int count = 0;

    for (int i = 0; i < step->call_count; i++)
        count += !exchange_is_target(record->calls[step->first_call + i]->target);
    return count;
}

/* Those of the follow-ups that have begun since the last step that the sandbox ran. */
static void put_variables(struct buf *frame, const struct machine *machine, const struct step *step)
{
    json_open(frame, "variables", '[');
    for (int number = machine->built + 1; number <= step->number; number++)
        json_put_optional(
            frame, NULL,
            json_get(record_step(machine->record, number)->preface.message, "variables"));
    json_close(frame, ']');
}

void execution_begin(struct machine *machine, struct step *step)
{
    bool rebuilding = step->outcome.text != NULL;
    bool interrupted = step->call_count || step->clock_count;
    double factor = rebuilding ? REBUILD_TIME_FACTOR : 1;
    size_t output_limit = (size_t)machine->policy.output_kb * KIB;
    struct buf frame = frame_open("exec", step->number);

    machine->execution = (struct execution){
        .step = step,
        .rebuilding = rebuilding,
        .began_at = machine_now(machine),
        .began_after = machine->record->event_count,
        .began_active_ms = machine_active_ms(machine),
        .deadline = machine_active_ms(machine) +
                    (int64_t)(machine->policy.step_wall_seconds * 1000 * factor),
        .out = {.limit = output_limit},
        .err = {.limit = output_limit},
    };
    broker_begin(machine);
    resume_renew_grants(machine);

    json_put_str(&frame, "mode",
                 rebuilding || machine->parts.tape ? "repeat"
                 : interrupted                     ? "resume"
                                                   : "live");
    json_put_int(&frame, "capture_bytes",
                 rebuilding ? 0 : machine->policy.workspace_mb * (int64_t)MIB);
    json_put_int(&frame, "recorded_calls", count_tool_calls(machine->record, step));
    json_open(&frame, "clock", '[');
    for (int i = 0; i < step->clock_count; i++)
        json_put(&frame, NULL, step->clock[i]);
    json_close(&frame, ']');
    json_put_optional(&frame, "answer_checks", json_get(step->start, "answer_checks"));
    background_put_later_clock(&frame, broker_recording(machine), broker_recorded_step(machine));
    json_put_bool(&frame, "has_record", machine->execution.unmade > 0);
    json_put_optional(&frame, "waits", json_get(step->start, "waits"));
    json_put_optional(&frame, "yielded",
                      json_get(broker_recorded_step(machine)->outcome, "yielded"));
    json_put_optional(&frame, "edition", json_get(step->start, "edition"));
    json_put_optional(&frame, "salt", json_get(step->start, "salt"));
    checkpoints_ask(machine, &frame);
    put_variables(&frame, machine, step);
    json_put(&frame, "code", json_get(step->start, "code"));
    struct machine_command *command = frame_send(machine, &frame);
    command->cpu_seconds = machine->policy.step_cpu_seconds * factor;
    machine_send_early(machine, command);
}

void execution_advance(struct machine *machine, struct step *step)
{
    if (resume_advance(machine) && !checkpoints_awaited(machine) &&
        large_results_ready(machine, step))
        execution_begin(machine, step);
}

static struct buf outcome_begin(const struct execution *execution, const struct step *step,
                                bool killed, bool final)
{
    static const struct capture silence = {0};
    bool running = execution->step == step;
    struct json files = running ? json_of(&execution->files) : (struct json){0};
    struct buf data =
        EVENT_OPEN(EVENT_STEP_FINISHED, .step = step->number, .killed = killed, .final = final,
                   .artifacts = files.text ? json_get(files, "artifacts") : JSON_LITERAL("[]"),
                   .skipped_outputs = json_get(files, "skipped_outputs"));

    capture_write(running ? &execution->out : &silence, &data, "stdout");
    capture_write(running ? &execution->err : &silence, &data, "stderr");
    return data;
}

/* The error of the step's first write that was stopped as a possible repeat, or absent. */
static struct json possible_repeat(const struct record *record, const struct step *step)
{
    for (int i = 0; i < step->call_count; i++) {
        const struct call *call = record->calls[step->first_call + i];
        struct json error =
            call->status == CALL_DENIED ? json_get(call->outcome, "error") : (struct json){0};
        if (json_is(json_get(error, "code"), "may_repeat"))
            return error;
    }
    return (struct json){0};
}

static void put_error(struct buf *data, const struct machine *machine, struct json error)
{
    struct json message = json_get(error, "message");
    scoped_buf struct buf hinted = {0};

    json_open(data, "error", '{');
    json_put(data, "code", json_get(error, "code"));
    json_put(data, "type", json_get(error, "type"));
    if (json_is(json_get(error, "code"), "missing_dependency")) {
        json_decode(message, &hinted);
        runtime_hint_add(&hinted, machine->parts.catalog,
                         json_get(machine->record->agent, "runtime"));
        json_put_buf(data, "message", &hinted);
    } else {
        json_put(data, "message", message);
    }
    json_put(data, "traceback", json_get(error, "traceback"));
    json_close(data, '}');
}

/* From a `done` frame, or if the sandbox was lost first, from `ended`. */
static struct buf outcome_of(const struct machine *machine, struct json frame, bool killed)
{
    const struct execution *execution = &machine->execution;
    struct json stop = possible_repeat(machine->record, execution->step);
    struct json error = stop.text ? stop : json_get(frame, "error");
    bool final = json_true(json_get(frame, "final")), overruled = final && stop.text;
    struct buf data = outcome_begin(execution, execution->step, killed, final && !overruled);
    /* A replay says what its original did, since it is run again by that. */
    struct json threads = machine->parts.tape ? broker_recorded_step(machine)->outcome : frame;

    json_put(&data, "result", overruled ? (struct json){0} : json_get(frame, "result"));
    json_put(&data, "result_text", overruled ? (struct json){0} : json_get(frame, "result_text"));
    json_put_optional(&data, "call_results", json_get(frame, "call_results"));
    json_put_optional(&data, "images", json_get(frame, "images"));
    json_put_optional(&data, "displays", json_get(frame, "displays"));
    json_put_optional(&data, "left_running", json_get(threads, "left_running"));
    if (killed || json_true(json_get(threads, "work_cut_off")))
        json_put_bool(&data, "work_cut_off", true);
    if (json_present(json_get(threads, "yielded")))
        json_put_bool(&data, "yielded", json_true(json_get(threads, "yielded")));
    if (machine->record->notice_in_step && machine->record->notice_step == execution->step->number)
        json_put(&data, "notice", machine->record->notice);
    if (json_present(error))
        put_error(&data, machine, error);
    else
        json_put_null(&data, "error");
    return data;
}

/* What the code ended with stands, whatever its threads then brought about. */
static void finish_as_ended(struct machine *machine)
{
    struct buf data = outcome_of(machine, json_of(&machine->execution.ended), true);

    machine_emit(machine, EVENT_STEP_FINISHED, &data);
    execution_drop(machine);
}

void execution_abort(struct machine *machine, const char *code, const char *message)
{
    const struct step *step = record_last_step(machine->record);
    bool started = step->start.text != NULL;
    struct buf data = outcome_begin(&machine->execution, step, started, false);

    json_open(&data, "error", '{');
    json_put_str(&data, "code", code);
    json_put_str(&data, "message", message);
    json_close(&data, '}');
    machine_emit(machine, EVENT_STEP_FINISHED, &data);
    if (started)
        execution_drop(machine);
}

void execution_cut(struct machine *machine, const char *why)
{
    const struct record *record = machine->record;
    const struct step *step = record_last_step(record);
    scoped_buf struct buf message = {0}, answers = {0};

    /* Nobody should have to answer twice. */
    for (int i = 0; i < step->call_count; i++) {
        const struct call *call = record->calls[step->first_call + i];
        struct json question = json_get(call->arguments, "question");
        struct json answer = json_get(call->outcome, "result");
        if (question.text && answer.text &&
            tool_kind_of(broker_tool(machine, call->target)) == TOOL_KIND_QUESTION)
            buf_printf(&answers, "\nThe question %.*s was answered: %.*s", (int)question.len,
                       question.text, (int)answer.len, answer.text);
    }
    buf_puts(&message, why);
    text_shorten(&message, buf_str(&answers), answers.len, MAX_ANSWERS_TOLD);
    execution_abort(machine, "not_repeatable", message.data);
}

void execution_lost(struct machine *machine, const char *code, const char *message)
{
    const struct execution *execution = &machine->execution;
    const struct step *step = execution->step;
    bool out_of_time = !strcmp(code, "step_wall_limit") || !strcmp(code, "step_cpu_limit");
    /* Calls that were put off mean that the code went another way, and then waited for ever. */
    bool strayed =
        (out_of_time && (execution->held_count || execution->deferred)) || execution->ended.len;

    if (step && machine->active && strayed && broker_missed_call(machine))
        return;
    if (!machine->active || (!step && !machine->resume.deadline))
        execution_drop(machine);
    else if (step && machine->parts.tape && out_of_time)
        machine_fail(machine, step->number, code, "%s", message);
    else if (!step || execution->rebuilding)
        resume_fail(machine, message);
    else if (execution->ended.len)
        finish_as_ended(machine);
    else
        execution_abort(machine, code, message);
}

void machine_on_sandbox_delayed(struct machine *machine, const char *cause)
{
    if (!json_is(machine->record->delay, cause) &&
        !EMIT(machine, EVENT_SANDBOX_DELAYED, .step = machine_current_step(machine),
              .message.str = cause))
        machine_advance(machine);
}

/* The step is left interrupted, as by a crash, and so runs again on its recorded calls. */
static void start_over(struct machine *machine, const struct error *why)
{
    EMIT(machine, EVENT_SANDBOX_LOST, .step = machine_current_step(machine),
         .message.str = why->message);
    execution_drop(machine);
    if (machine->record->losses >= MAX_LOSSES)
        machine_fail(machine, machine_current_step(machine), why->code,
                     "The run lost %d sandboxes while it made no progress. The last: %s",
                     MAX_LOSSES, why->message);
}

void machine_on_sandbox_closed(struct machine *machine, const struct error *why)
{
    if (record_ended(machine->record))
        execution_drop(machine);
    else if (strcmp(why->code, "sandbox_lost") == 0)
        start_over(machine, why);
    else if (machine->sandbox == SANDBOX_STARTING && ++machine->failed_starts >= MAX_START_ATTEMPTS)
        machine_fail(machine, machine->record->step_count, why->code, "%s", why->message);
    else
        execution_lost(machine, why->code, why->message);
    machine_advance(machine);
}

static int on_output(struct execution *execution, struct json frame, const char *body, size_t len)
{
    int stream = choice_index(json_get(frame, "stream"), FIELDS("stdout", "stderr"));
    int64_t skipped = json_int(json_get(frame, "skipped"), 0);

    if (stream < 0 || skipped < 0 || skipped > MAX_SKIPPED)
        return -1;
    capture_add(stream ? &execution->err : &execution->out, (uint64_t)skipped, body, len);
    return 0;
}

/* Readings are committed before whatever the code did with them. */
static int record_clock(struct machine *machine, struct json frame)
{
    const struct execution *execution = &machine->execution;
    struct json readings = json_get(frame, "clock");
    struct error err;

    if (!json_present(readings) || execution->rebuilding || machine->parts.tape)
        return 0;
    if (readings.len > MAX_CLOCK_FRAGMENT || execution->step->clock_bytes > MAX_CLOCK_PER_STEP ||
        json_parse(readings.text, readings.len, &readings, &err) < 0)
        return -1;
    return EMIT(machine, EVENT_STEP_CLOCK, .step = execution->step->number, .readings = readings)
               ? 0
               : -1;
}

static bool is_text_or_null(struct json value)
{
    return !json_present(value) || json_type(value) == JSON_STRING;
}

static bool is_text_list(struct json list, size_t most)
{
    json_each (item, list)
        if (json_type(item) != JSON_STRING)
            return false;
    return !json_present(list) || (json_type(list) == JSON_ARRAY && list.len <= most);
}

static bool is_valid_done(struct json frame, const struct step *step)
{
    struct json result = json_get(frame, "result"), error = json_get(frame, "error");
    struct json left = json_get(frame, "left_running");
    struct error err;

    if (json_int(json_get(frame, "step"), 0) != step->number ||
        !is_text_or_null(json_get(frame, "result_text")) ||
        !is_text_list(json_get(frame, "call_results"), MAX_CALL_RESULTS) ||
        !is_text_list(json_get(frame, "displays"), SIZE_MAX) ||
        (json_present(left) && choice_index(left, FIELDS("work", "daemons")) < 0) ||
        images_check(json_get(frame, "images"), &err) < 0 ||
        (result.text && json_parse(result.text, result.len, &result, &err) < 0))
        return false;
    return !json_present(error) ||
           (!json_true(json_get(frame, "final")) &&
            choice_index(json_get(error, "code"), worker_error_codes) >= 0 &&
            json_type(json_get(error, "message")) == JSON_STRING &&
            is_text_or_null(json_get(error, "type")) &&
            is_text_or_null(json_get(error, "traceback")));
}

static void check_rebuilt(struct machine *machine, const struct step *step, struct buf *outcome)
{
    scoped_buf struct buf rebuilt = {0};

    json_close(outcome, '}');
    json_minify(&rebuilt, json_of(outcome));
    struct difference found = compare_outcome(step->outcome, json_of(&rebuilt));
    if (found.field && machine->parts.tape) {
        machine_diverge(machine, step->number, &found);
        return;
    }
    if (!found.field)
        found = compare_output(step->outcome, json_of(&rebuilt));
    if (found.field)
        resume_note_difference(machine, &found);
}

static void finish_step(struct machine *machine, const struct step *step, struct buf *outcome)
{
    const struct record *tape = machine->parts.tape;
    struct copier copier = {machine->record, machine_now(machine)};

    if (tape)
        copy_notices(&copier, tape, record_step(tape, step->number));
    if (copier.err.code)
        machine_fault(machine, copier.err.message);
    else
        machine_emit(machine, EVENT_STEP_FINISHED, outcome);
}

static int on_done(struct machine *machine, struct json frame)
{
    const struct step *step = machine->execution.step;

    if (!is_valid_done(frame, step) || record_clock(machine, frame) < 0)
        return -1;
    if (!machine->active) {
        /* Another thread ended the step while a call waits. It will run again. */
        execution_drop(machine);
        parking_wake(machine);
        return 0;
    }
    if (broker_missed_call(machine))
        return 0;
    scoped_buf struct buf outcome = outcome_of(machine, frame, false);
    if (machine->execution.rebuilding) {
        check_rebuilt(machine, step, &outcome);
    } else {
        checkpoints_expect(machine, frame, &outcome);
        finish_step(machine, step, &outcome);
    }
    machine->built = step->number;
    end_execution(machine);
    return 0;
}

static int on_ended(struct machine *machine, struct json frame)
{
    struct execution *execution = &machine->execution;

    if (!is_valid_done(frame, execution->step) || record_clock(machine, frame) < 0)
        return -1;
    buf_free(&execution->ended);
    buf_add(&execution->ended, frame.text, frame.len);
    return 0;
}

static int on_frame(struct machine *machine, struct json frame, const char *body, size_t len)
{
    struct json type = json_get(frame, "type");

    if (json_is(type, "saving") || json_is(type, "checkpoint"))
        return checkpoints_on_frame(machine, frame, (struct json){len ? body : NULL, len});
    if (json_is(type, "frozen")) {
        keeping_on_frozen(machine, frame);
        return 0;
    }
    if (!machine->execution.step)
        return resume_on_frame(machine, frame);
    if (json_is(type, "idle")) {
        parking_on_idle(machine, frame);
        return 0;
    }
    if (json_is(type, "output"))
        return on_output(&machine->execution, frame, body, len);
    if (json_is(type, "clock"))
        return record_clock(machine, frame);
    if (json_is(type, "ended"))
        return on_ended(machine, frame);
    if (json_is(type, "call"))
        return record_clock(machine, frame) < 0 ? -1 : broker_on_call(machine, frame);
    return json_is(type, "done") ? on_done(machine, frame) : abandonment_on_frame(machine, frame);
}

void machine_on_captured(struct machine *machine, struct json files)
{
    if (machine->execution.step)
        json_put(&machine->execution.files, NULL, files);
}

void machine_on_frame(struct machine *machine, struct json header, const char *body, size_t len)
{
    if (on_frame(machine, header, body, len) < 0)
        execution_lost(machine, "worker_protocol",
                       "The worker sent a frame that breaks the protocol");
    machine_advance(machine);
}
