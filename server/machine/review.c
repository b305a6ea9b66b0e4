#include "server/machine/internal.h"

#include "base/mem.h"
#include "server/agent/prompt.h"
#include "server/agent/reply.h"

/* Larger code would hold up every other run's preview. */
#define MAX_PREVIEWED_CODE (256 * KIB)
/* Pinned in each step, so that code which failed for want of something fails again in a replay. */
#define EDITION 2

static int repairs_by(const struct step *step, const char *who)
{
    int count = 0;

    for (int i = 0; i < step->repair_count; i++)
        count += json_is(json_get(step->repairs[i], "by"), who);
    return count;
}

static void request_preview(struct machine *machine, const struct step *step)
{
    struct json proposed = json_get(step->proposal, "code");

    if (step->code.len > MAX_PREVIEWED_CODE || proposed.len > MAX_PREVIEWED_CODE) {
        EMIT(machine, EVENT_STEP_PREVIEWED, .step = step->number,
             .unavailable.str = "the code is larger than 256 KiB");
        return;
    }
    struct buf frame = frame_open("scan", 0);
    /* A person's code runs as they wrote it. */
    json_put_bool(&frame, "repair", step->reply.text && !repairs_by(step, "reviewer"));
    if (json_get(machine->record->variables, "_e2b").text)
        json_put_bool(&frame, "cell", true);
    json_open(&frame, "tools", '[');
    json_each (tool, machine->record->tools)
        json_put(&frame, NULL, json_get(tool, "name"));
    json_close(&frame, ']');
    json_put(&frame, "code", step->code);
    if (step->repair_count)
        json_put(&frame, "proposed", proposed);
    json_close(&frame, '}');
    machine->previewing = true;
    /* Reading code changes nothing, so it need not wait for a commit. */
    machine_queue_command(machine, COMMAND_PREVIEW_START, &frame)->after = 0;
}

void machine_on_preview(struct machine *machine, struct json report, const char *failure)
{
    const struct step *step = record_last_step(machine->record);
    struct json code = json_get(report, "code");
    scoped_free char *note = json_strdup(json_get(report, "note"));

    if (!machine->previewing)
        return;
    machine->previewing = false;
    if (json_type(code) == JSON_STRING)
        EMIT(machine, EVENT_STEP_REPAIRED, .step = step->number, .by.str = "reprise",
             .note.str = note, .code.json = code);
    if (failure)
        EMIT(machine, EVENT_STEP_PREVIEWED, .step = step->number, .unavailable.str = failure);
    else if (!machine->fault)
        EMIT(machine, EVENT_STEP_PREVIEWED, .step = step->number,
             .preview = json_get(report, "preview"), .diff.json = json_get(report, "diff"),
             .added = json_get(report, "added"));
    machine_advance(machine);
}

static void request_repair(struct machine *machine, const struct step *step, struct json problem)
{
    scoped_buf struct buf text = {0};
    struct buf request = {0};

    prompt_repair(&text, step->code, problem);
    json_open(&request, NULL, '{');
    json_put_str(&request, "run", machine->record->id);
    json_open(&request, "messages", '[');
    json_open(&request, NULL, '{');
    json_put_str(&request, "role", "user");
    json_put_buf(&request, "content", &text);
    json_close(&request, '}');
    json_close(&request, ']');
    json_close(&request, '}');
    model_requests_send(machine, PURPOSE_REPAIR, &request, (int64_t)request.len / 3);
}

void review_on_reply(struct machine *machine, const struct model_reply *reply,
                     const struct error *err)
{
    const struct step *step = record_last_step(machine->record);
    scoped_reply struct reply parsed = {0};

    if (reply)
        reply_parse(buf_str(&reply->text), reply->text.len, reply_was_cut_short(reply), &parsed);
    /* A failed repair leaves the step to fail as it would have. */
    const char *note = !reply            ? err->message
                       : parsed.code.len ? "Asked to fix a syntax error."
                                         : "Asked to fix a syntax error, and gave no code.";
    struct buf data =
        EVENT_OPEN(EVENT_STEP_REPAIRED, .step = step->number, .by.str = "model", .note.str = note,
                   .author.json = json_get(machine->record->agent, "model"),
                   .code.buf = parsed.code.len ? &parsed.code : NULL);
    if (reply)
        model_requests_put_reply(machine, &data, reply);
    machine_emit(machine, EVENT_STEP_REPAIRED, &data);
}

static void record_edit(struct machine *machine, const struct step *step, struct json code)
{
    scoped_free char *comment = json_strdup(json_get(step->decision, "comment"));

    EMIT(machine, EVENT_STEP_REPAIRED, .step = step->number, .by.str = "reviewer",
         .note.str = comment ? comment : "Edited when approved.",
         .author.json = json_get(step->decision, "author"), .code.json = code);
}

static bool is_new_edit(const struct step *step, struct json edited)
{
    scoped_buf struct buf before = {0};
    scoped_buf struct buf after = {0};
    struct error unused; /* Only objects can fail. */

    if (!json_present(edited))
        return false;
    json_canonical(&before, step->code, &unused);
    json_canonical(&after, edited, &unused);
    return !json_same(json_of(&before), json_of(&after));
}

/* Why the step's code must be approved, or NULL. */
static const char *approval_reason(const struct machine *machine, const struct step *step)
{
    if (repairs_by(step, "model") && json_present(json_get(step->preview, "added")))
        return "A model's repair gave this code a capability that it did not have.";
    if (repairs_by(step, "model") && json_present(json_get(step->preview, "unavailable")))
        return "A model repaired this code, and the repair could not be checked.";
    /* A trial runs the code, and lets it make no live call. */
    if (machine->policy.approval == APPROVAL_EVERY_STEP && !machine->record->trial.text &&
        !json_get(step->proposal, "finish").text)
        return "The policy asks for approval of every step.";
    return NULL;
}

void review_advance(struct machine *machine, const struct step *step)
{
    struct json edited = json_get(step->decision, "code");
    struct json problem = json_get(json_get(step->preview, "preview"), "syntax_error");
    int64_t max_repairs = json_int(json_get(machine->record->agent, "max_repairs"), 0);
    const char *reason = step->decision.text ? NULL : approval_reason(machine, step);

    if (machine->previewing || machine->model_purpose)
        return;
    if (decision_is(step->decision, "reject")) {
        scoped_free char *message = decision_rejection(step->decision, "The step's code");
        execution_abort(machine, "rejected", message);
    } else if (is_new_edit(step, edited)) {
        record_edit(machine, step, edited);
    } else if (!step->preview.text) {
        request_preview(machine, step);
    } else if (json_present(problem) && step->reply.text && !step->decision.text &&
               repairs_by(step, "model") < max_repairs) {
        request_repair(machine, step, problem);
    } else if (reason && machine->record->trial.text) {
        execution_abort(machine, "rejected", reason);
    } else if (reason) {
        decisions_wait(machine, "approval", NULL, reason);
    } else if (!resume_is_needed(machine->record) || resume_advance(machine)) {
        /* The checks are pinned, so that the step ends the same way in a fork that has others. */
        EMIT(machine, EVENT_STEP_STARTED, .step = step->number, .code.json = step->code,
             .answer_checks = json_get(machine->record->agent, "answer_checks"),
             .waits.str = background_waits(machine, step),
             .salt.json = json_get(machine->record->created, "salt"), .edition = EDITION);
    }
}
