#include "server/views/render.h"

#include "base/json/write.h"
#include "base/mem.h"
#include "server/journal/outline.h"
#include "server/machine/machine.h"
#include "server/views/grants.h"

#include <string.h>
#include <sys/param.h>

#define MAX_SIGNALS_LISTED 100

static void put_member(struct buf *out, struct json object, const char *key)
{
    json_put(out, key, json_get(object, key));
}

static void put_list(struct buf *out, struct json object, const char *key)
{
    struct json list = json_get(object, key);

    json_put(out, key, list.text ? list : JSON_LITERAL("[]"));
}

void render_head(struct buf *out, const struct record *record)
{
    int64_t start_at = json_int(json_get(record->created, "start_at"), 0);

    json_open(out, NULL, '{');
    json_put_str(out, "id", record->id);
    json_put(out, "kind", record->kind);
    json_put_str(out, "family", record->family);
    json_put_time(out, "created_at", record->events[0].at);
    put_member(out, record->created, "author");
    json_put_optional(out, "subject", record->subject);
    json_put_int(out, "priority", record->priority);
    json_put_time(out, "start_at", MAX(0, MIN(start_at, MAX_START_AT)));
    json_put(out, "concurrency_key", record->concurrency_key);
    put_member(out, record->created, "task");
    put_member(out, record->created, "metadata");
    json_put(out, "agent", record->agent);
    grants_write(out, "grants", record);
    put_list(out, record->created, "inputs");
    put_list(out, record->created, "corpora");
    json_put_bool(out, "interactive", record_interactive(record));
    json_put(out, "follows", json_get(json_get(record->created, "follows"), "of"));
    json_put_int(out, "earlier_steps", record->earlier_steps);
    json_put(out, "parent", json_get(record->parent, "run"));
    json_put_optional(out, "trial", record->trial);
    if (json_present(record->fork)) {
        json_open(out, "fork", '{');
        put_member(out, record->fork, "of");
        put_member(out, record->fork, "from_step");
        put_member(out, record->fork, "writes");
        json_put_optional(out, "retry", json_get(record->fork, "retry"));
        json_close(out, '}');
    } else {
        json_put_null(out, "fork");
    }
    json_close(out, '}');
}

static void put_review(struct buf *out, const struct step *step)
{
    put_member(out, step->preview, "preview");
    json_put(out, "preview_unavailable", json_get(step->preview, "unavailable"));
    put_member(out, step->preview, "diff");
    put_member(out, step->preview, "added");
}

void render_intent(struct buf *out, const char *key, const struct step *step)
{
    static const char *const openers[] = {"```", "~~~", "<code>"};
    scoped_buf struct buf text = {0}, quoted = {0};

    outline_decode(json_get(step->proposal, "said"), &text);
    json_put_buf(&quoted, NULL, &text);
    scoped_free char *said = json_strdup(json_of(&quoted));
    for (size_t i = 0; i < countof(openers); i++) {
        char *opener = strstr(said, openers[i]);
        if (opener)
            *opener = '\0';
    }
    json_put_str(out, key, said[strspn(said, " \n")] ? said : NULL);
}

static void put_repairs(struct buf *out, const struct step *step)
{
    json_open(out, "repairs", '[');
    for (int i = 0; i < step->repair_count; i++) {
        json_open(out, NULL, '{');
        put_member(out, step->repairs[i], "by");
        put_member(out, step->repairs[i], "author");
        put_member(out, step->repairs[i], "note");
        json_close(out, '}');
    }
    json_close(out, ']');
}

static void put_subject(struct buf *out, const struct record *record, const struct step *step)
{
    const struct call *call = record_awaited_call(record);

    if (json_is(json_get(record->waiting, "reason"), "question"))
        json_put(out, "question", json_get(call ? call->arguments : (struct json){0}, "question"));
    if (call) {
        json_put_int(out, "call", call->number);
        json_put(out, "target", call->target);
        json_put(out, "arguments", call->arguments);
        json_put_str(out, "effect_id", *call->effect_id ? call->effect_id : NULL);
    } else {
        json_put(out, "code", step->code);
    }
    render_intent(out, "intent", step);
    put_review(out, step);
}

static void put_waiting(struct buf *out, const struct record *record)
{
    const struct step *step = record_last_step(record);

    if (!record->waiting.text) {
        json_put_null(out, "waiting");
        return;
    }
    json_open(out, "waiting", '{');
    put_member(out, record->waiting, "id");
    put_member(out, record->waiting, "reason");
    put_member(out, record->waiting, "step");
    put_member(out, record->waiting, "message");
    json_put_time(out, "expires_at", json_int(json_get(record->waiting, "expires_at"), 0));
    if (step && record_need(record) == NEEDS_DECISION &&
        !json_is(json_get(record->waiting, "reason"), "next_step"))
        put_subject(out, record, step);
    decisions_describe(out, record); /* Last, where the migration adds it. */
    json_close(out, '}');
}

static void put_replay(struct buf *out, const struct record *record)
{
    struct json finished = record->finished;
    struct json difference = json_get(finished, "first_difference");

    if (!json_present(record->replay)) {
        json_put_null(out, "replay");
        return;
    }
    json_open(out, "replay", '{');
    put_member(out, record->replay, "of");
    json_put(out, "first_difference", difference);
    if (!finished.text || json_get(finished, "verdict").text) {
        put_member(out, finished, "verdict");
        put_member(out, finished, "reason");
    } else {
        /* It was stopped before the end of its tape. */
        json_put_str(out, "verdict", difference.text ? "diverged" : "inconclusive");
        json_put(out, "reason", json_get(json_get(finished, "error"), "message"));
    }
    json_close(out, '}');
}

static void put_run_error(struct buf *out, const struct record *record)
{
    struct json error = json_get(record->finished, "error");

    if (!json_present(error)) {
        json_put_null(out, "error");
        return;
    }
    json_open(out, "error", '{');
    json_put_members(out, error, NULL);
    json_put_optional(out, "difference", json_get(record->finished, "first_difference"));
    json_close(out, '}');
}

static void put_resumed(struct buf *out, struct json resumed)
{
    if (!resumed.text)
        return;
    json_open(out, "resumed", '{');
    put_member(out, resumed, "way");
    put_member(out, resumed, "step");
    put_member(out, resumed, "checkpoint_step");
    json_put_int(out, "steps_run", json_int(json_get(resumed, "steps_run"), 0));
    json_put_int(out, "ms", json_int(json_get(resumed, "ms"), 0));
    put_list(out, resumed, "lost");
    put_list(out, resumed, "changed");
    json_close(out, '}');
}

/* A message that was passed on is read once a step has been written after it. */
static void put_unread_messages(struct buf *out, const struct record *record)
{
    const struct mailbox *mailbox = &record->mailbox;
    int first = mailbox->told;

    while (first > 0 && mailbox->messages[first - 1]->step > record->step_count)
        first--;
    if (first == mailbox->message_count)
        return;
    json_open(out, "unread_messages", '[');
    for (int i = first; i < mailbox->message_count; i++) {
        json_open(out, NULL, '{');
        put_member(out, mailbox->messages[i]->data, "text");
        put_member(out, mailbox->messages[i]->data, "author");
        json_put_time(out, "sent_at", mailbox->messages[i]->at);
        json_close(out, '}');
    }
    json_close(out, ']');
}

static void put_unread_signals(struct buf *out, const struct mailbox *mailbox)
{
    int listed = 0;

    for (int i = 0; i < mailbox->signal_count && listed < MAX_SIGNALS_LISTED; i++) {
        if (mailbox->signals[i]->step)
            continue;
        if (!listed++)
            json_open(out, "unread_signals", '[');
        json_put(out, NULL, json_get(mailbox->signals[i]->data, "name"));
    }
    if (listed)
        json_close(out, ']');
}

void render_state(struct buf *out, const struct record *record)
{
    json_open(out, NULL, '{');
    json_put_str(out, "status", run_status_names[record->status]);
    put_member(out, record->finished, "answer");
    json_put_optional(out, "work_cut_off", json_get(record->finished, "work_cut_off"));
    put_run_error(out, record);
    json_put_int(out, "step_count", record->step_count);
    usage_write(out, "usage", &record->usage);
    record_put_write_counts(out, record);
    put_waiting(out, record);
    if (!json_present(record->replay)) {
        put_unread_messages(out, record);
        put_unread_signals(out, &record->mailbox);
    }
    put_replay(out, record);
    json_put(out, "sandbox", record->sandbox);
    put_resumed(out, record->resumed);
    json_put_optional(out, "sandbox_delay", record->delay);
    json_put_time(out, "finished_at",
                  record_ended(record) ? record->events[record->event_count - 1].at : 0);
    json_close(out, '}');
}

void render_call(struct buf *out, const struct call *call)
{
    bool concluded = call->status >= CALL_UNKNOWN;

    json_open(out, NULL, '{');
    json_put_int(out, "number", call->number);
    json_put_int(out, "step", call->step->number);
    json_put(out, "target", call->target);
    json_put(out, "arguments", call->arguments);
    json_put_str(out, "effect", call->write ? "write" : "read");
    json_put_str(out, "effect_id", *call->effect_id ? call->effect_id : NULL);
    json_put_str(out, "status", call_status_names[call->status]);
    json_put_str(out, "outcome",
                 call->write && concluded ? write_outcome_names[call->write_outcome] : NULL);
    put_member(out, call->outcome, "earlier");
    put_member(out, call->outcome, "differences");
    json_put_optional(out, "rules", json_get(call->outcome, "rules"));
    json_put_optional(out, "trial", json_get(call->outcome, "trial"));
    json_put_str(out, "source", call->from_journal ? "journal" : "live");
    json_put_str(out, "child", *call->sub_agent ? call->sub_agent : NULL);
    put_member(out, call->outcome, "result");
    put_member(out, concluded ? call->outcome : (struct json){0}, "error");
    json_put_time(out, "started_at", call->started_at);
    json_put_time(out, "finished_at", concluded ? call->finished_at : 0);
    json_close(out, '}');
}

static void put_output(struct buf *out, const struct step *step, const char *key)
{
    json_put(out, key, step->outcome.text ? json_get(step->outcome, key) : JSON_LITERAL("\"\""));
}

void render_step_start(struct buf *out, const struct step *step, const struct call *used,
                       int used_count)
{
    struct json reasoning = json_get(step->reply, "reasoning");

    json_open(out, NULL, '{');
    json_put_int(out, "number", step->number);
    json_put_str(out, "source", step->from_journal ? "journal" : "live");
    json_put(out, "message", json_get(step->preface.message, "text"));
    json_put(out, "plan", json_get(step->preface.plan, "text"));
    json_put(out, "model_output", json_get(step->reply, "text"));
    json_put(out, "reasoning", reasoning.text ? reasoning : json_get(step->proposal, "reasoning"));
    put_member(out, step->proposal, "tool_calls");
    put_member(out, step->reply, "model");
    put_member(out, step->reply, "usage");
    json_put(out, "model_ms", json_get(step->reply, "ms"));
    json_put(out, "proposed_code", json_get(step->proposal, "code"));
    json_put(out, "executed_code", json_get(step->start, "code"));
    put_review(out, step);
    put_repairs(out, step);
    grants_write_used(out, "used", used, used_count);
    put_output(out, step, "stdout");
    put_output(out, step, "stderr");
    put_member(out, step->outcome, "result");
    put_member(out, step->outcome, "result_text");
    put_member(out, step->outcome, "images");
    json_put_bool(out, "final", step->final);
    put_member(out, step->outcome, "error");
    json_put_bool(out, "killed", step->killed);
    json_put(out, "observation", step->observation);
    json_open(out, "calls", '[');
}

void render_step_end(struct buf *out, const struct step *step, struct json artifacts)
{
    json_close(out, ']');
    json_put(out, "artifacts", artifacts);
    put_list(out, step->outcome, "skipped_outputs");
    json_put_time(out, "started_at", step->started_at);
    json_put_time(out, "finished_at", step->finished_at);
    json_close(out, '}');
}

void render_artifact(struct buf *out, const struct artifact *artifact)
{
    const struct promotion *promotion = &artifact->promotion;

    json_open(out, NULL, '{');
    json_put_str(out, "id", artifact->id);
    json_put_str(out, "run", artifact->run);
    json_put_int(out, "step", artifact->step);
    json_put_str(out, "path", artifact->path);
    json_put_str(out, "digest", artifact->blob.digest);
    json_put_int(out, "size", artifact->blob.size);
    json_put_str(out, "status", promotion->at ? "promoted" : "pending");
    json_put_str(out, "promoted_by", promotion->at ? promotion->author : NULL);
    json_put_time(out, "promoted_at", promotion->at);
    json_close(out, '}');
}
