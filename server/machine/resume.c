/* Gives a sandbox the state of the run's finished steps, by the first of the ways in
 * docs/reference/runs/resuming.md that works, and tells whoever writes the steps what could not be
 * had. */
#include "server/machine/internal.h"

#include "base/json/fields.h"
#include "base/mem.h"
#include "server/agent/prompt.h"
#include "server/policy/placeholders.h"

#include <math.h>
#include <string.h>

/* Steps that a checkpoint covers are run again, for what it lacks, only up to this cost. */
#define CHEAP_MS 5000
#define MS_PER_STEP_OR_CALL 2
#define MAX_OPTIONAL_MS 30000
#define MIN_RESTORE_MS 60000
#define MIN_UNWIND_MS 1000
#define MAX_NAMES 200
#define MAX_NAME 1024
#define MAX_CODE_SHOWN (4 * MIB)

static bool is_script(const struct record *record)
{
    return json_present(record->script) && !record_interactive(record);
}

/* The last finished step that is part of the state, or 0. */
static int last_in_state(const struct record *record)
{
    int number = record->step_count;

    while (number > 0 && !(record_step(record, number)->outcome.text &&
                           step_in_state(record_step(record, number))))
        number--;
    return number;
}

bool resume_is_needed(const struct record *record)
{
    return last_in_state(record) > 0;
}

static void put_placeholders(struct buf *frame, struct json names)
{
    json_each (item, names) {
        scoped_free char *name = json_strdup(item);
        if (!name || !is_python_name(name))
            continue;
        scoped_free char *placeholder = placeholder_of(name);
        json_put_str(frame, name, placeholder);
    }
}

/* Opens a `start` or `turn` frame with what the run grants. */
static struct buf open_grants(const struct machine *machine, const char *type)
{
    const struct record *record = machine->record;
    struct buf frame = frame_open(type, 0);

    json_put_int(&frame, "output_kb", machine->policy.output_kb);
    json_open(&frame, "tools", '[');
    json_each (tool, record->tools)
        json_put(&frame, NULL, tool);
    json_each (tool, json_get(record->created, "earlier_tools"))
        json_put(&frame, NULL, tool);
    json_close(&frame, ']');
    json_open(&frame, "environment", '{');
    put_placeholders(&frame, json_get(record->agent, "secrets"));
    put_placeholders(&frame, json_get(record->created, "earlier_secrets"));
    json_close(&frame, '}');
    return frame;
}

static bool announce_sandbox(struct machine *machine, struct json info)
{
    struct buf data = EVENT_OPEN(EVENT_SANDBOX_STARTED);

    json_put_members(&data, info, NULL);
    return machine_emit(machine, EVENT_SANDBOX_STARTED, &data);
}

void machine_on_sandbox_ready(struct machine *machine, struct json info)
{
    const struct record *record = machine->record;

    if (machine->sandbox != SANDBOX_STARTING)
        return;
    if (announce_sandbox(machine, info)) {
        struct buf frame = open_grants(machine, "start");
        json_put(&frame, "seed", record->seed);
        json_put(&frame, "runtime", json_get(json_get(record->created, "runtime"), "name"));
        json_put_int(&frame, "memory_mb", machine->policy.memory_mb);
        json_put(&frame, "variables", record->variables);
        machine->sandbox = SANDBOX_READY;
        machine->failed_starts = 0;
        machine_send_early(machine, frame_send(machine, &frame));
    }
    machine_advance(machine);
}

/* The sandbox is the last turn's. */
static void begin_turn(struct machine *machine)
{
    scoped_buf struct buf info = machine->keeping.inherited;

    machine->keeping.inherited = (struct buf){0};
    machine->keeping.has_old_grants = true;
    if (announce_sandbox(machine, json_of(&info)))
        EMIT(machine, EVENT_RUN_RESUMED, .step = machine_current_step(machine), .way.str = "kept");
}

void resume_renew_grants(struct machine *machine)
{
    if (!machine->keeping.has_old_grants)
        return;
    struct buf frame = open_grants(machine, "turn");
    machine->keeping.has_old_grants = false;
    machine_send_early(machine, frame_send(machine, &frame));
}

void resume_forget_sandbox(struct resume *resume)
{
    buf_free(&resume->differed);
    *resume = (struct resume){.under_way = resume->under_way,
                              .began_ms = resume->began_ms,
                              .only_restore = resume->only_restore,
                              .failed_step = resume->failed_step};
}

/* Whether to run the steps between the two checkpoints, for what the latest lacks. */
static bool is_worth_running_again(const struct machine *machine)
{
    const struct checkpoint *from = &machine->checkpoints.complete;
    const struct checkpoint *to = &machine->checkpoints.latest;
    int64_t cost = to->cpu_ms - from->cpu_ms;
    bool must = is_script(machine->record);

    if (from->step == to->step || machine->resume.only_restore)
        return false;
    for (int number = from->step + 1; number <= to->step; number++)
        cost +=
            MS_PER_STEP_OR_CALL * (1 + (int64_t)record_step(machine->record, number)->call_count);
    /* Its threads may have writes to make. */
    must |=
        json_is(json_get(record_step(machine->record, to->step)->outcome, "left_running"), "work");
    return must || cost <= CHEAP_MS;
}

/* A step ends at its final_answer(), but its code can catch that, and never return. */
static bool may_be_stuck(const struct machine *machine)
{
    return machine->built > machine->resume.restored && !machine->resume.restoring &&
           record_step(machine->record, machine->built)->final;
}

static void await_answer(struct machine *machine, struct buf *frame)
{
    double ms = machine->policy.step_wall_seconds * 1000;

    ms = may_be_stuck(machine) ? fmin(fmax(ms, MIN_UNWIND_MS) * REBUILD_TIME_FACTOR, MIN_RESTORE_MS)
                               : fmax(ms, MIN_RESTORE_MS);
    machine->resume.deadline = machine_active_ms(machine) + (int64_t)ceil(ms);
    frame_send(machine, frame)->cpu_seconds = (double)MIN_RESTORE_MS / 1000;
}

static void restore(struct machine *machine, const struct checkpoint *checkpoint)
{
    struct buf frame = frame_open("restore", checkpoint->step);

    json_put(&frame, "parts", json_get(json_of(&checkpoint->data), "parts"));
    json_put(&frame, "index", json_get(json_of(&checkpoint->data), "index"));
    machine->resume.restoring = checkpoint->step;
    await_answer(machine, &frame);
}

/* The next finished step whose state the sandbox lacks, or NULL. */
static struct step *next_in_state(const struct machine *machine, int after)
{
    struct step *step = record_step(machine->record, after + 1);

    while (step && step->outcome.text && !step_in_state(step))
        step = record_step(machine->record, step->number + 1);
    return step && step->outcome.text ? step : NULL;
}

static void put_code(struct machine *machine, struct buf *frame, struct json code)
{
    if (frame->len + code.len > MAX_CODE_SHOWN)
        machine->resume.code_left_out = true;
    else if (json_type(code) == JSON_STRING)
        json_put(frame, NULL, code);
}

static void assess(struct machine *machine)
{
    const struct record *record = machine->record;
    const struct step *last = record_last_step(record);
    struct buf frame = frame_open("assess", 0);
    int number = 0;

    json_open(&frame, "differed", '[');
    buf_add(&frame, machine->resume.differed.data, machine->resume.differed.len);
    json_close(&frame, ']');
    json_open(&frame, "skipped", '[');
    for (const struct step *step = next_in_state(machine, machine->built); step;
         step = next_in_state(machine, step->number))
        put_code(machine, &frame, json_get(step->start, "code"));
    json_close(&frame, ']');
    json_open(&frame, "ahead", '[');
    if (!last->outcome.text)
        put_code(machine, &frame, last->code);
    json_each (code, record->script)
        if (++number > last->number)
            put_code(machine, &frame, code);
    json_close(&frame, ']');
    machine->resume.assessing = true;
    await_answer(machine, &frame);
}

/* Whether the same was said before the current step, and no code has run since. */
static bool was_told(const struct record *record, int step, const struct buf *notice)
{
    return (record->notice_step < step || !record->notice_in_step) &&
           last_in_state(record) < record->notice_step && json_is(record->notice, buf_str(notice));
}

static void tell_before_next_step(struct machine *machine, const struct buf *notice)
{
    scoped_free char *told = json_strdup(json_get(machine->record->preface.message, "text"));

    if (!told || !strstr(told, notice->data))
        steps_tell_before_next(machine, notice->data, 0);
}

/* No code that was written in ignorance may meet what has changed. */
static void tell(struct machine *machine, const struct buf *notice, bool affects)
{
    const struct step *step = record_last_step(machine->record);

    if (is_script(machine->record)) {
        if (affects)
            machine_fail(machine, step->number, "rebuild_diverged", "%s", notice->data);
    } else if (step->outcome.text) {
        tell_before_next_step(machine, notice);
    } else if (!step->start.text) {
        execution_abort(machine, "state_changed", notice->data);
    } else if (affects) {
        execution_cut(machine, notice->data);
    }
}

static void finish(struct machine *machine, struct json report)
{
    const struct record *record = machine->record;
    struct resume resume = machine->resume;
    struct json lost = json_get(report, "lost"), changed = json_get(report, "changed");
    int step = machine_current_step(machine);
    scoped_buf struct buf notice = {0};

    prompt_state(&notice, lost, changed);
    if (was_told(record, step, &notice))
        buf_free(&notice);
    buf_free(&resume.differed);
    machine->resume = (struct resume){0};
    if (EMIT(machine, EVENT_RUN_RESUMED, .step = step,
             .way.str = resume.restored ? "restored" : "rerun", .checkpoint_step = resume.restored,
             .steps_run = resume.steps_run, .ms = machine_active_ms(machine) - resume.began_ms,
             .lost = lost, .changed = changed, .notice.buf = notice.len ? &notice : NULL) &&
        notice.len)
        tell(machine, &notice, resume.code_left_out || json_true(json_get(report, "affects")));
}

static void run_again(struct machine *machine, struct step *step)
{
    struct execution *execution = &machine->execution;
    int64_t limit = machine->resume.began_ms + MAX_OPTIONAL_MS;

    if (!large_results_ready(machine, step))
        return;
    machine->resume.steps_run++;
    execution_begin(machine, step);
    if (step->number <= machine->checkpoints.latest.step && !is_script(machine->record) &&
        execution->deadline > limit)
        execution->deadline = limit;
}

static void take_next_way(struct machine *machine)
{
    struct resume *resume = &machine->resume;
    const struct checkpoints *checkpoints = &machine->checkpoints;
    struct step *next = next_in_state(machine, machine->built);
    int latest = checkpoints->latest.step;

    if (resume->restored < latest && (machine->built >= latest || !is_worth_running_again(machine)))
        restore(machine, &checkpoints->latest);
    else if (machine->built < checkpoints->complete.step)
        restore(machine, &checkpoints->complete);
    else if (next && next->number != resume->failed_step)
        run_again(machine, next);
    else if (!machine->parts.tape &&
             (next || resume->restored || resume->differed.len || may_be_stuck(machine)))
        assess(machine);
    else
        finish(machine, (struct json){0});
}

bool resume_advance(struct machine *machine)
{
    struct resume *resume = &machine->resume;
    int64_t events = machine->record->event_count;

    if (machine->sandbox == SANDBOX_NONE) {
        machine->sandbox = SANDBOX_STARTING;
        machine_send_early(machine, machine_queue_command(machine, COMMAND_SANDBOX_START, NULL));
        if (!resume->under_way)
            resume->began_ms = machine_active_ms(machine);
        resume->under_way = resume_is_needed(machine->record);
    }
    if (machine->sandbox != SANDBOX_READY || machine->execution.step || resume->deadline)
        return false;
    if (machine->keeping.inherited.len)
        begin_turn(machine);
    else if (resume->under_way)
        take_next_way(machine);
    /* After an event, the caller's step may have ended. */
    return !resume->under_way && events == machine->record->event_count;
}

void resume_note_difference(struct machine *machine, const struct difference *found)
{
    struct execution *execution = &machine->execution;
    scoped_buf struct buf difference = {0};

    if (execution->differed)
        return;
    execution->differed = true;
    if (execution->rebuilding)
        json_put_int(&machine->resume.differed, NULL, execution->step->number);
    difference_write(&difference, NULL, execution->step->number, found);
    EMIT(machine, EVENT_REBUILD_DIFFERED, .step = execution->step->number,
         .difference = json_of(&difference));
}

void resume_fail(struct machine *machine, const char *why)
{
    struct resume *resume = &machine->resume;
    struct checkpoints *checkpoints = &machine->checkpoints;
    const struct step *step = machine->execution.step;
    int number = step ? step->number : resume->restoring;

    if (step && number <= checkpoints->latest.step) {
        resume->only_restore = true;
    } else if (step && (is_script(machine->record) || machine->parts.tape)) {
        machine_fail(machine, number, "rebuild_diverged",
                     "When the run's state was rebuilt, step %d did not finish: %s", number, why);
    } else if (step) {
        resume->failed_step = number;
    } else if (resume->assessing && resume->steps_run && !is_script(machine->record)) {
        /* What ran again has broken the worker. */
        resume->only_restore = true;
        step = next_in_state(machine, checkpoints->latest.step);
        resume->failed_step = step ? step->number : 0;
    } else if (resume->assessing && !resume->restored) {
        machine_fail(machine, machine_current_step(machine), "worker_died", "%s", why);
    } else {
        number = number ?: resume->restored;
        if (number == checkpoints->complete.step)
            checkpoint_set(&checkpoints->complete, (struct json){0});
        if (number == checkpoints->latest.step)
            checkpoint_set(&checkpoints->latest, json_of(&checkpoints->complete.data));
    }
    if (!machine->record->stopping.text) {
        scoped_free char *message = machine->execution.step
                                        ? xprintf("Step %d could not be run again: %s", number, why)
                                        : xprintf("The saved state could not be used: %s", why);
        EMIT(machine, EVENT_RESUME_FAILED, .step = machine_current_step(machine),
             .message.str = message);
    }
    execution_drop(machine);
}

static bool is_name_list(struct json list)
{
    json_each (item, list)
        if (json_type(item) != JSON_STRING || item.len > MAX_NAME)
            return false;
    return json_type(list) == JSON_ARRAY && json_count(list) <= MAX_NAMES;
}

int resume_on_frame(struct machine *machine, struct json frame)
{
    struct resume *resume = &machine->resume;
    struct json type = json_get(frame, "type"), failure = json_get(frame, "failed");
    char why[300];

    if (resume->assessing && json_is(type, "assessed") && is_name_list(json_get(frame, "lost")) &&
        is_name_list(json_get(frame, "changed"))) {
        /* A wait may not be cut short, so the sandbox is resumed again after it. */
        if (machine->active)
            finish(machine, frame);
        else
            execution_drop(machine);
    } else if (!resume->restoring || !json_is(type, "restored")) {
        return -1;
    } else if (failure.text) {
        resume_fail(machine, json_copy(failure, why, sizeof(why)));
    } else {
        machine->built = resume->restored = resume->restoring;
        resume->restoring = 0;
        resume->deadline = 0;
    }
    return 0;
}
