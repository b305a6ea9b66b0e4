/* What each event says of its step. */
#include "base/mem.h"
#include "server/journal/record.h"

static void set_code(struct step *step, struct json data)
{
    if (json_type(json_get(data, "code")) == JSON_STRING) {
        step->code = json_get(data, "code");
        step->preview = (struct json){0};
    }
}

void step_apply(struct step *step, const struct journal_event *event)
{
    struct json data = event->data;

    if ((event->type == EVENT_MODEL_REPLIED || event->type == EVENT_STEP_PROPOSED) &&
        !step->reply.text && !step->proposal.text)
        step->from_journal = json_is(json_get(data, "source"), "journal");
    switch (event->type) {
    case EVENT_RUN_MESSAGE:
        step->preface.message = data;
        break;
    case EVENT_RUN_PLANNED:
        step->preface.plan = data;
        break;
    case EVENT_RUN_DECIDED:
        if (!event->call)
            step->decision = data;
        if (json_type(json_get(data, "comment")) == JSON_STRING &&
            !json_is(json_get(data, "decision"), "reject"))
            *array_push(step->comments, step->comment_count) = json_get(data, "comment");
        break;
    case EVENT_MODEL_REPLIED:
        step->reply = data;
        step->replied_at = event->at;
        break;
    case EVENT_STEP_PROPOSED:
        step->proposal = data;
        set_code(step, data);
        break;
    case EVENT_STEP_REPAIRED:
        *array_push(step->repairs, step->repair_count) = data;
        set_code(step, data);
        break;
    case EVENT_STEP_PREVIEWED:
        step->preview = data;
        break;
    case EVENT_STEP_STARTED:
        step->start = data;
        step->started_at = event->at;
        break;
    case EVENT_STEP_FINISHED:
        step->outcome = data;
        step->artifacts = json_get(data, "artifacts");
        step->finished_at = event->at;
        step->killed = json_true(json_get(data, "killed"));
        step->final = json_true(json_get(data, "final"));
        step->failed = json_present(json_get(data, "error"));
        break;
    case EVENT_STEP_OBSERVED:
        step->observation = json_get(data, "observation");
        step->results = json_get(data, "results");
        break;
    default:
        break;
    }
}

struct json step_echo(const struct step *step)
{
    return json_get(step->reply.text ? step->reply : step->proposal, "echo");
}
