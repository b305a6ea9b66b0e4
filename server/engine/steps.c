#include "server/engine/machine_internal.h"

#include "base/fields.h"
#include "base/mem.h"
#include "server/agent/prompt.h"
#include "server/agent/reply.h"
#include "server/engine/context.h"
#include "server/engine/copy.h"

#include <string.h>

static int max_steps(const struct record *record)
{
    return (int)json_int(json_get(record->agent, "max_steps"), 0);
}

static void put_tokens(struct buf *out, const char *key, int64_t tokens)
{
    if (tokens < 0)
        json_put_null(out, key);
    else
        json_put_int(out, key, tokens);
}

bool reply_was_cut_short(const struct model_reply *reply)
{
    return strcmp(reply->finish_reason, "length") == 0;
}

void steps_put_reply(const struct machine *machine, struct buf *data,
                     const struct model_reply *reply)
{
    json_put_str(data, "finish_reason", reply->finish_reason);
    json_open(data, "usage", '{');
    put_tokens(data, "input_tokens", reply->input_tokens);
    put_tokens(data, "output_tokens", reply->output_tokens);
    json_close(data, '}');
    json_put_int(data, "ms", machine_now(machine) - machine->asked_model_at);
    json_put_int(data, "attempts", reply->attempts);
    json_put_buf(data, "text", &reply->text);
    if (reply->reasoning.len)
        json_put_buf(data, "reasoning", &reply->reasoning);
}

void machine_on_reply(struct machine *machine, const struct model_reply *reply,
                      const struct error *err)
{
    const struct step *last = record_last_step(machine->record);
    int number = machine->record->step_count + 1;

    machine->asking_model = false;
    if (last && !last->outcome.text) {
        review_on_reply(machine, reply, err);
    } else if (reply) {
        struct buf data = event_begin(number);
        steps_put_reply(machine, &data, reply);
        machine_emit(machine, EVENT_MODEL_REPLIED, &data);
    } else {
        machine_fail(machine, number, err->code, "%s", err->message);
    }
    machine_advance(machine);
}

void steps_ask_model(struct machine *machine, struct buf *messages)
{
    machine->asking_model = true;
    machine->asked_model_at = machine_now(machine);
    machine_command(machine, COMMAND_MODEL_START, messages);
}

static void ask_model(struct machine *machine)
{
    struct buf messages = {0};

    if (machine->asking_model)
        return;
    context_write(&messages, machine->record);
    steps_ask_model(machine, &messages);
}

static bool was_cut_short(const struct step *step)
{
    return json_is(json_get(step->reply, "finish_reason"), "length");
}

static void propose_from_reply(struct machine *machine, const struct step *step)
{
    scoped_buf struct buf text = {0};
    scoped_reply struct reply reply = {0};
    struct buf data = event_begin(step->number);

    json_decode(json_get(step->reply, "text"), &text);
    reply_parse(buf_str(&text), text.len, was_cut_short(step), &reply);
    json_put_str(&data, "by", "model");
    if (reply.code.len)
        json_put_buf(&data, "code", &reply.code);
    json_put_buf(&data, "said", &reply.said);
    if (reply.reasoning.len)
        json_put_buf(&data, "reasoning", &reply.reasoning);
    machine_emit(machine, EVENT_STEP_PROPOSED, &data);
}

static void propose_given(struct machine *machine, struct json code)
{
    struct buf data = event_begin(machine->record->step_count + 1);

    json_put_str(&data, "by", "caller");
    json_put(&data, "code", code);
    if (!json_present(machine->record->script)) {
        scoped_buf struct buf source = {0};
        scoped_buf struct buf said = {0};
        json_decode(code, &source);
        reply_render_code(&said, buf_str(&source), source.len);
        json_put_buf(&data, "said", &said);
    }
    machine_emit(machine, EVENT_STEP_PROPOSED, &data);
}

static void start_step(struct machine *machine, const struct step *step)
{
    if (step->code.text)
        review_advance(machine, step);
    else if (was_cut_short(step))
        execution_abort(machine, "reply_cut_short",
                        "The reply hit its token limit before its code was whole");
    else
        execution_abort(machine, "no_code", "The reply had no Python code block");
}

static void put_writes(struct buf *out, const struct record *record, const struct step *step)
{
    json_open(out, NULL, '[');
    for (int i = 0; i < step->call_count; i++) {
        const struct call *call = record->calls[step->first_call + i];
        if (!call->write || call->status != CALL_SUCCEEDED)
            continue;
        json_open(out, NULL, '{');
        json_put(out, "target", call->target);
        json_put(out, "arguments", call->arguments);
        json_close(out, '}');
    }
    json_close(out, ']');
}

static void observe(struct machine *machine, const struct step *step)
{
    const struct record *record = machine->record;
    scoped_buf struct buf writes = {0};
    scoped_buf struct buf comments = {0};
    scoped_buf struct buf text = {0};
    struct buf data = event_begin(step->number);

    put_writes(&writes, record, step);
    json_open(&comments, NULL, '[');
    for (int i = 0; i < step->comment_count; i++)
        json_put(&comments, NULL, step->comments[i]);
    json_close(&comments, ']');
    prompt_observation(
        &text, &(struct observation){
                   .outcome = step->outcome,
                   .writes = json_of(&writes),
                   .diff = step->start.text ? json_get(step->preview, "diff") : (struct json){0},
                   .comments = json_of(&comments),
                   .differing_step = record->differing_step,
                   .steps_left = max_steps(record) - step->number,
               });
    json_put_buf(&data, "observation", &text);
    machine_emit(machine, EVENT_STEP_OBSERVED, &data);
}

static void succeed(struct machine *machine, const struct step *last)
{
    struct buf data = event_begin(0);

    json_put_str(&data, "status", "succeeded");
    json_put(&data, "answer", json_get(last->outcome, "result"));
    machine_emit(machine, EVENT_RUN_FINISHED, &data);
}

static void fail_as_step_did(struct machine *machine, const struct step *step)
{
    struct json error = json_get(step->outcome, "error");
    scoped_free char *code = json_strdup(json_get(error, "code"));
    scoped_free char *message = json_strdup(json_get(error, "message"));

    machine_fail(machine, step->number, code, "%s", message);
}

/* Ends the run or begins its next step. `last` is NULL or has finished. */
static void after_step(struct machine *machine, const struct step *last)
{
    const struct record *record = machine->record;
    bool scripted = json_present(record->script);
    /* How a fork's copied steps ended was its parent's fate, not its own. */
    bool own = last && !last->from_journal;
    struct json given = scripted ? json_at(record->script, (size_t)record->step_count)
                        : own    ? (struct json){0}
                                 : json_get(record->fork, "code");

    if (own && scripted && last->failed)
        fail_as_step_did(machine, last);
    else if (own && (last->final || (scripted && !given.text)))
        succeed(machine, last);
    else if (!scripted && record->step_count >= max_steps(record))
        machine_fail(machine, record->step_count, "max_steps",
                     "The agent gave no final answer within %d steps", max_steps(record));
    else if (!scripted && last && !last->observation.text)
        observe(machine, last);
    else if (json_present(given))
        propose_given(machine, given);
    else
        ask_model(machine);
}

static void finish_replay(struct machine *machine)
{
    const struct record *tape = machine->parts.tape;
    struct buf data = event_begin(0);

    json_put_members(&data, tape->finished,
                     FIELDS("author", "verdict", "reason", "first_difference"));
    json_put_str(&data, "verdict", tape->killed_steps ? "inconclusive" : "identical");
    for (int i = 0; i < tape->step_count; i++) {
        if (tape->steps[i]->killed) {
            scoped_free char *reason =
                xprintf("Step %d was stopped before its end, so it cannot be run again; every step "
                        "that could was identical",
                        i + 1);
            json_put_str(&data, "reason", reason);
            break;
        }
    }
    machine_emit(machine, EVENT_RUN_FINISHED, &data);
}

/* A replay takes from its tape all that a live run gets from a model or a person. */
static void advance_replay(struct machine *machine, struct step *last)
{
    struct record *record = machine->record;
    const struct record *tape = machine->parts.tape;
    bool between = !last || last->outcome.text;
    const struct step *recorded = record_step(tape, record->step_count + between);
    int64_t now = machine_now(machine);

    if (last && between) {
        const struct step *twin = record_step(tape, last->number);
        struct difference found = compare_outcome(twin->outcome, last->outcome);
        if (!found.field)
            found = compare_output(twin->outcome, last->outcome);
        if (!found.field)
            found = compare_artifacts(twin->outcome, last->outcome);
        if (found.field) {
            machine_diverge(machine, last->number, &found);
            return;
        }
        copy_observation(record, twin, now);
    }
    if (!recorded || !recorded->outcome.text) {
        finish_replay(machine);
    } else if (!step_in_state(recorded)) {
        copy_step(record, tape, recorded, now);
    } else {
        copy_step_opening(record, recorded, now);
        execution_advance(machine, record_last_step(record));
    }
}

void steps_advance(struct machine *machine)
{
    struct step *last = record_last_step(machine->record);

    if (machine->parts.tape) {
        advance_replay(machine, last);
    } else if (!last || last->outcome.text) {
        if (!machine->open_count)
            after_step(machine, last);
    } else if (!last->proposal.text) {
        propose_from_reply(machine, last);
    } else if (!last->start.text) {
        start_step(machine, last);
    } else {
        execution_advance(machine, last);
    }
}
