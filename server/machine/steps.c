#include "server/machine/internal.h"

#include "base/json/fields.h"
#include "base/mem.h"
#include "server/agent/briefing.h"
#include "server/agent/calls/calling.h"
#include "server/agent/reply.h"
#include "server/machine/proposal.h"
#include "server/schema/schema.h"

static int max_steps(const struct record *record)
{
    int asked = (int)json_int(json_get(record->agent, "max_steps"), 0) + record->excused_steps;
    int room = MAX_STEPS - record->earlier_steps;

    return asked < room ? asked : room;
}

static int steps_taken(const struct record *record)
{
    return record->step_count - record->earlier_steps;
}

bool steps_is_last(const struct record *record, const struct step *step)
{
    if (record_interactive(record))
        return json_get(step->proposal, "finish").text || step->number == MAX_STEPS;
    if (json_present(record->script))
        return (size_t)step->number >= json_count(record->script);
    return step->number - record->earlier_steps >= max_steps(record);
}

bool steps_tell_before_next(struct machine *machine, const char *text, int messages)
{
    struct json earlier = machine->record->preface.message;
    scoped_buf struct buf all = {0};

    json_decode(json_get(earlier, "text"), &all);
    buf_printf(&all, "%s%s", all.len ? "\n\n" : "", text);
    struct buf data = EVENT_OPEN(EVENT_RUN_MESSAGE, .text.buf = &all, .messages = messages,
                                 .task = json_true(json_get(earlier, "task")));
    json_put_members(&data, earlier, FIELDS("text", "task", "messages", "source"));
    return machine_emit(machine, EVENT_RUN_MESSAGE, &data);
}

static void propose_from_reply(struct machine *machine, const struct step *step)
{
    struct buf data = proposal_from_reply(machine->record, step);

    machine_emit(machine, EVENT_STEP_PROPOSED, &data);
}

static void propose_given(struct machine *machine, struct json code)
{
    scoped_buf struct buf source = {0};
    scoped_buf struct buf said = {0};

    if (!json_present(machine->record->script)) {
        json_decode(code, &source);
        reply_render_code(&said, buf_str(&source), source.len);
    }
    EMIT(machine, EVENT_STEP_PROPOSED, .step = machine->record->step_count + 1, .by.str = "caller",
         .code.json = code, .said.buf = said.len ? &said : NULL);
}

/* A retry's is the model's own turn again, and so keeps its tool calls. */
static void propose_forks_code(struct machine *machine)
{
    struct json fork = machine->record->fork, turn = json_get(fork, "turn");

    if (!turn.text)
        propose_given(machine, json_get(fork, "code"));
    else
        EMIT(machine, EVENT_STEP_PROPOSED, .step = machine->record->step_count + 1,
             .tool_calls = json_get(turn, "tool_calls"), .text.json = json_get(turn, "text"),
             .by.str = "model", .code.json = json_get(fork, "code"),
             .said.json = json_get(turn, "said"), .echo = json_get(turn, "echo"));
}

static void start_step(struct machine *machine, const struct step *step)
{
    if (step->code.text)
        review_advance(machine, step);
    else if (step_was_cut_short(step))
        execution_abort(machine, "reply_cut_short",
                        "The reply hit its token limit before its code was whole");
    else if (step_was_unfinished(step) && record_calls_tools(machine->record))
        execution_abort(machine, "reply_unfinished",
                        "The reply stopped before any call arrived, so nothing ran. Call the tool "
                        "now, or give the answer to final_answer");
    else
        execution_abort(machine, "no_code", "The reply had no Python code block");
}

/* In a trial, the model is told of these two what it would be told in a live run. */
static bool took_place(const struct call *call)
{
    return call->write && (call->write_outcome == WRITE_DONE || trial_write_seems_done(call));
}

static bool was_reused(const struct call *call)
{
    struct json trial = json_get(call->outcome, "trial");

    if (trial.text)
        return json_is(trial, "repeated") && took_place(call);
    return call->write && json_present(json_get(call->outcome, "earlier"));
}

static bool is_in_doubt(const struct call *call)
{
    return call->write && call->write_outcome == WRITE_UNKNOWN;
}

static bool was_rejected(const struct call *call)
{
    return call->status == CALL_REJECTED ||
           json_is(json_get(json_get(call->outcome, "error"), "code"), RULE_DENIED);
}

static bool was_waited_out(const struct call *call)
{
    return call->waited.text && call->status == CALL_SUCCEEDED;
}

static bool has_reply(const struct call *call)
{
    return call->status >= CALL_SUCCEEDED && call->status != CALL_CANCELLED;
}

static void put_calls(struct buf *out, const struct record *record, const struct step *step,
                      bool (*wanted)(const struct call *))
{
    json_open(out, NULL, '[');
    for (int i = 0; i < step->call_count; i++) {
        const struct call *call = record->calls[step->first_call + i];
        if (!wanted(call))
            continue;
        json_open(out, NULL, '{');
        json_put(out, "target", call->target);
        json_open(out, "arguments", '{');
        broker_put_unbound(out, record, call->target, call->arguments);
        json_close(out, '}');
        /* A killed step has lost its variables, and with them what its calls returned. */
        if (step->killed || wanted == has_reply || wanted == was_waited_out)
            json_put_optional(out, "result", json_get(call->outcome, "result"));
        json_put_optional(out, "error", json_get(call->outcome, "error"));
        json_close(out, '}');
    }
    json_close(out, ']');
}

/* Writes the results of a tool-calling step that ended before it could list them; else nothing. */
static void put_recorded_results(struct buf *out, const struct record *record,
                                 const struct step *step)
{
    struct json calls = json_get(step->proposal, "tool_calls");
    scoped_buf struct buf made = {0};

    if (!calls.text || step->final || json_present(json_get(step->outcome, "result")))
        return;
    put_calls(&made, record, step, has_reply);
    calling_put_results(out, calls, record->tools, json_of(&made));
}

/* `problem` is why the step's final answer was refused, or NULL. Otherwise the run goes on after
 * an answer of its own only for a message. */
static void observe(struct machine *machine, const struct step *step, const char *problem)
{
    const struct record *record = machine->record;
    scoped_buf struct buf writes = {0}, reused = {0}, in_doubt = {0};
    scoped_buf struct buf comments = {0}, rejected = {0}, recorded = {0};
    scoped_buf struct buf verdict = {0}, waited = {0};
    scoped_buf struct buf text = {0};
    scoped_buf struct buf results = {0};
    bool held = step->final && !step->from_journal && !problem;

    put_calls(&writes, record, step, took_place);
    put_calls(&reused, record, step, was_reused);
    put_calls(&in_doubt, record, step, is_in_doubt);
    put_calls(&rejected, record, step, was_rejected);
    put_calls(&waited, record, step, was_waited_out);
    put_recorded_results(&recorded, record, step);
    json_open(&comments, NULL, '[');
    for (int i = 0; i < step->comment_count; i++)
        json_put(&comments, NULL, step->comments[i]);
    json_close(&comments, ']');
    if (held)
        briefing_answer_held(&verdict);
    else if (step->final)
        briefing_answer(&verdict, problem);
    const struct observation observation = {
        .outcome = step->outcome,
        .writes = json_of(&writes),
        .reused = json_of(&reused),
        .in_doubt = json_of(&in_doubt),
        .waited = json_of(&waited),
        .diff = step->start.text ? json_get(step->preview, "diff") : (struct json){0},
        .comments = json_of(&comments),
        .rejected = json_of(&rejected),
        .recorded_results = json_of(&recorded),
        .steps_left = max_steps(record) - steps_taken(record) + held,
        .has_vision = json_true(json_get(record->agent, "vision")),
        .verdict = verdict.data,
    };
    struct json calls = json_get(step->proposal, "tool_calls");
    if (calls.text || (record_calls_tools(record) && step->reply.text))
        briefing_results(&text, &results, calls, &observation);
    else
        prompt_observation(&text, &observation);
    EMIT(machine, EVENT_STEP_OBSERVED, .step = step->number, .observation.buf = &text,
         .answer_held = held, .results = calls.text ? json_of(&results) : (struct json){0});
}

static void succeed(struct machine *machine, struct json answer)
{
    EMIT(machine, EVENT_RUN_FINISHED, .status.str = "succeeded", .answer = json_or_null(answer),
         .work_cut_off = background_cut_off(machine->record));
}

/* The worker is not trusted to have checked it. */
static void conclude_with(struct machine *machine, const struct step *step)
{
    struct json schema = json_get(machine->record->agent, "answer_schema");
    struct json answer = json_or_null(json_get(step->outcome, "result"));
    scoped_buf struct buf canonical = {0};
    struct error err;

    if (mailbox_has_untold(&machine->record->mailbox) && !json_present(machine->record->script))
        observe(machine, step, NULL);
    else if (!json_present(schema) || (json_canonical(&canonical, answer, &err) == 0 &&
                                       schema_validate(schema, answer, &err) == 0))
        succeed(machine, answer);
    else if (json_present(machine->record->script))
        machine_fail(machine, step->number, "answer_refused",
                     "The answer does not fit its schema: %s", err.message);
    else
        observe(machine, step, err.message);
}

static void fail_as_step_did(struct machine *machine, const struct step *step)
{
    struct json error = json_get(step->outcome, "error");
    scoped_free char *code = json_strdup(json_get(error, "code"));
    scoped_free char *message = json_strdup(json_get(error, "message"));

    machine_fail(machine, step->number, code, "%s", message);
}

void steps_exhaust(struct machine *machine, struct json usage, struct json answer)
{
    const struct record *record = machine->record;
    scoped_free char *message = xprintf("The agent gave no final answer within %d step%s",
                                        max_steps(record), max_steps(record) == 1 ? "" : "s");

    EMIT(machine, EVENT_RUN_FINISHED, .status.str = "failed",
         .error = {"max_steps", message, record->step_count}, .usage = usage, .answer = answer,
         .work_cut_off = background_cut_off(record));
}

/* How a fork's copied steps ended was its parent's fate, not its own. */
static bool is_own(const struct step *step)
{
    return step && !step->from_journal;
}

static struct json forks_code(const struct record *record)
{
    return is_own(record_last_step(record)) ? (struct json){0} : json_get(record->fork, "code");
}

static void continue_script(struct machine *machine, const struct step *last)
{
    struct json code = json_at(machine->record->script, (size_t)machine->record->step_count);

    if (is_own(last) && last->failed)
        fail_as_step_did(machine, last);
    else if (last && (!code.text || (is_own(last) && last->final)))
        conclude_with(machine, last);
    else
        propose_given(machine, code);
}

static void ask_for_step(struct machine *machine)
{
    const struct record *record = machine->record;
    const struct step *last = record_last_step(record);
    scoped_buf struct buf reused = {0}, in_doubt = {0}, message = {0};

    if (last) {
        put_calls(&reused, record, last, was_reused);
        put_calls(&in_doubt, record, last, is_in_doubt);
    }
    buf_puts(&message, "The caller supplies this run's steps.\n");
    prompt_writes(&message, json_of(&reused), json_of(&in_doubt));
    if (last && json_present(json_get(last->outcome, "notice"))) {
        json_decode(json_get(last->outcome, "notice"), &message);
        buf_putc(&message, '\n');
    }
    buf_truncate(&message, message.len - 1);
    decisions_wait(machine, "next_step", NULL, message.data);
}

/* Neither an error nor a final answer ends an interactive run: its caller does. */
static void continue_interactive(struct machine *machine)
{
    const struct record *record = machine->record;
    const struct step *last = record_last_step(record);
    struct json finish = is_own(last) ? json_get(last->proposal, "finish") : (struct json){0};
    struct json order = finish.text ? finish : record->next_step;

    if (json_present(forks_code(record)))
        propose_forks_code(machine);
    else if (decision_is(order, "finish") && !finish.text && background_pending(record) &&
             record->step_count < MAX_STEPS)
        EMIT(machine, EVENT_STEP_PROPOSED, .step = record->step_count + 1, .by.str = "caller",
             .code.str = "# Waits for the work that earlier steps left running.", .finish = order);
    else if (decision_is(order, "finish"))
        succeed(machine, json_get(order, "answer"));
    else if (decision_is(order, "run") && record->step_count < MAX_STEPS)
        propose_given(machine, json_get(order, "code"));
    else if (decision_is(order, "run"))
        machine_fail(machine, record->step_count, "max_steps", "A run can have %d steps",
                     MAX_STEPS);
    else if (order.text) /* Leaving a run between steps is no failure. */
        EMIT(machine, EVENT_RUN_STOPPING, .status.str = "cancelled",
             .error = {"expired", "The caller sent no next step in time", record->step_count + 1});
    else
        ask_for_step(machine);
}

static bool plan_is_due(const struct record *record)
{
    int64_t interval = json_int(json_get(record->agent, "planning_interval"), 0);

    return interval > 0 && steps_taken(record) % interval == 0 && !record->preface.plan.text;
}

static void continue_task(struct machine *machine, const struct step *last)
{
    const struct record *record = machine->record;
    bool exhausted = steps_taken(record) >= max_steps(record);

    if (is_own(last) && last->final && !last->observation.text)
        conclude_with(machine, last);
    else if (exhausted && !json_true(json_get(record->agent, "best_effort_answer")))
        steps_exhaust(machine, (struct json){0}, (struct json){0});
    else if (last && !last->observation.text)
        observe(machine, last, NULL);
    else if (exhausted)
        model_requests_begin(machine, PURPOSE_BEST_EFFORT);
    else if (json_present(forks_code(record)))
        propose_forks_code(machine);
    /* First the state, so that what the model is shown is saved, and it is told what is missing. */
    else if (!machine->model_purpose && !checkpoints_imminent(machine) &&
             (!resume_is_needed(record) || resume_advance(machine)))
        model_requests_begin(machine, plan_is_due(record) ? PURPOSE_PLAN : PURPOSE_STEP);
}

static void begin_step(struct machine *machine, const struct step *last)
{
    const struct record *record = machine->record;
    bool ends_turn =
        last && keeping_outlasts_run(machine) && (last->final || steps_is_last(record, last));

    /* What a caller has been shown should outlive a crash. */
    if ((ends_turn || record_interactive(record)) && checkpoints_awaited(machine))
        return;
    if (record_interactive(machine->record))
        continue_interactive(machine);
    else if (json_present(machine->record->script))
        continue_script(machine, last);
    else
        continue_task(machine, last);
}

void steps_advance(struct machine *machine)
{
    struct step *last = record_last_step(machine->record);

    if (!last || last->outcome.text) {
        if (!machine->open_count)
            begin_step(machine, last);
    } else if (!last->proposal.text) {
        propose_from_reply(machine, last);
    } else if (!last->start.text) {
        start_step(machine, last);
    } else {
        execution_advance(machine, last);
    }
}
