#include "server/journal/copy.h"

#include "base/json/fields.h"
#include "base/json/write.h"

/* `call` renumbers the event, unless it is 0. */
static void copy_event(struct record *to, enum event_type type, struct json data, int call,
                       int64_t at)
{
    scoped_buf struct buf copy = {0};

    json_open(&copy, NULL, '{');
    if (call)
        json_put_int(&copy, "call", call);
    json_put_str(&copy, "source", "journal");
    json_put_members(&copy, data, FIELDS("call", "source"));
    json_close(&copy, '}');
    record_append(to, type, at, json_of(&copy));
}

static void copy_value(struct record *to, enum event_type type, const struct step *step,
                       const char *key, struct json value, int64_t at)
{
    scoped_buf struct buf data = {0};

    json_open(&data, NULL, '{');
    json_put_int(&data, "step", step->number);
    json_put(&data, key, value);
    json_close(&data, '}');
    copy_event(to, type, json_of(&data), 0, at);
}

void copy_step_opening(struct record *to, const struct step *step, int64_t at)
{
    if (to->step_count < step->number) {
        if (step->preface.message.text && !to->preface.message.text)
            copy_event(to, EVENT_RUN_MESSAGE, step->preface.message, 0, at);
        if (step->preface.plan.text && !to->preface.plan.text)
            copy_event(to, EVENT_RUN_PLANNED, step->preface.plan, 0, at);
        if (step->reply.text)
            copy_event(to, EVENT_MODEL_REPLIED, step->reply, 0, at);
    }
    if (to->step_count < step->number || !record_last_step(to)->proposal.text)
        copy_event(to, EVENT_STEP_PROPOSED, step->proposal, 0, at);
    const struct step *copy = record_last_step(to);
    while (copy->repair_count < step->repair_count)
        copy_event(to, EVENT_STEP_REPAIRED, step->repairs[copy->repair_count], 0, at);
    if (step->preview.text && !copy->preview.text)
        copy_event(to, EVENT_STEP_PREVIEWED, step->preview, 0, at);
    if (step->start.text && !copy->start.text)
        copy_event(to, EVENT_STEP_STARTED, step->start, 0, at);
    while (copy->clock_count < step->clock_count)
        copy_value(to, EVENT_STEP_CLOCK, step, "readings", step->clock[copy->clock_count], at);
}

struct call *copy_call(struct record *to, const struct call *call, int64_t at)
{
    char match[DIGEST_SIZE];
    struct call *copy = record_find_call(
        to, call->step->number, json_copy(json_get(call->request, "match"), match, sizeof(match)),
        (int)json_int(json_get(call->request, "occurrence"), 0));

    if (!copy) {
        copy_event(to, EVENT_CALL_REQUESTED, call->request, to->call_count + 1, at);
        copy = to->calls[to->call_count - 1];
    }
    if (call->outcome.text && !copy->outcome.text)
        copy_event(to, EVENT_CALL_FINISHED, call->outcome, copy->number, at);
    return copy;
}

void copy_observation(struct record *to, const struct step *step, int64_t at)
{
    scoped_buf struct buf data = {0};

    if (!step->observation.text || record_last_step(to)->observation.text)
        return;
    json_open(&data, NULL, '{');
    json_put_int(&data, "step", step->number);
    json_put(&data, "observation", step->observation);
    json_put_optional(&data, "results", step->results);
    json_close(&data, '}');
    copy_event(to, EVENT_STEP_OBSERVED, json_of(&data), 0, at);
}

void copy_step(struct record *to, const struct record *from, const struct step *step, int64_t at)
{
    copy_step_opening(to, step, at);
    for (int i = 0; i < step->call_count; i++)
        copy_call(to, from->calls[step->first_call + i], at);
    copy_event(to, EVENT_STEP_FINISHED, step->outcome, 0, at);
    copy_observation(to, step, at);
}
