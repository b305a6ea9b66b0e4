#include "server/journal/copy.h"

#include "base/json/fields.h"
#include "base/json/write.h"

/* `call` renumbers the event, unless it is 0. */
static void copy_event(struct copier *copier, enum event_type type, struct json data, int call)
{
    scoped_buf struct buf copy = {0};

    if (copier->err.code)
        return;
    json_open(&copy, NULL, '{');
    if (call)
        json_put_int(&copy, "call", call);
    json_put_str(&copy, "source", "journal");
    json_put_members(&copy, data, FIELDS("call", "source"));
    json_close(&copy, '}');
    record_append_copy(copier->to, type, copier->at, json_of(&copy), &copier->err);
}

void copy_step_opening(struct copier *copier, const struct step *step)
{
    const struct record *to = copier->to;

    if (to->step_count < step->number) {
        if (step->preface.message.text && !to->preface.message.text)
            copy_event(copier, EVENT_RUN_MESSAGE, step->preface.message, 0);
        if (step->preface.plan.text && !to->preface.plan.text)
            copy_event(copier, EVENT_RUN_PLANNED, step->preface.plan, 0);
        if (step->reply.text)
            copy_event(copier, EVENT_MODEL_REPLIED, step->reply, 0);
    }
    if (to->step_count < step->number || !record_last_step(to)->proposal.text)
        copy_event(copier, EVENT_STEP_PROPOSED, step->proposal, 0);
    if (copier->err.code)
        return;
    const struct step *copy = record_last_step(to);
    for (int i = copy->repair_count; i < step->repair_count; i++)
        copy_event(copier, EVENT_STEP_REPAIRED, step->repairs[i], 0);
    if (step->preview.text && !copy->preview.text)
        copy_event(copier, EVENT_STEP_PREVIEWED, step->preview, 0);
    if (step->start.text && !copy->start.text)
        copy_event(copier, EVENT_STEP_STARTED, step->start, 0);
    for (int i = copy->clock_count; i < step->clock_count; i++) {
        scoped_buf struct buf data =
            EVENT_OPEN(EVENT_STEP_CLOCK, .step = step->number, .readings = step->clock[i]);
        json_close(&data, '}');
        copy_event(copier, EVENT_STEP_CLOCK, json_of(&data), 0);
    }
}

static const struct call *find_copy(const struct copier *copier, const struct call *call)
{
    char match[DIGEST_SIZE];

    return record_find_call(copier->to, call->step->number,
                            json_copy(json_get(call->request, "match"), match, sizeof(match)),
                            (int)json_int(json_get(call->request, "occurrence"), 0));
}

void copy_call(struct copier *copier, const struct call *call)
{
    const struct call *copy = find_copy(copier, call);
    int number = copy ? copy->number : copier->to->call_count + 1;

    if (!copy)
        copy_event(copier, EVENT_CALL_REQUESTED, call->request, number);
    if (call->outcome.text && !(copy && copy->outcome.text))
        copy_event(copier, EVENT_CALL_FINISHED, call->outcome, number);
}

void copy_notices(struct copier *copier, const struct record *from, const struct step *step)
{
    int copied = copier->err.code ? 0 : record_last_step(copier->to)->notice_count;

    for (int i = 0; i < step->notice_count; i++) {
        const struct call_notice *notice = &step->notices[i];
        const struct call *copy = find_copy(copier, record_call(from, notice->call));
        if (copy && copied-- <= 0)
            copy_event(copier, notice->type, notice->data, copy->number);
    }
}

void copy_observation(struct copier *copier, const struct step *step)
{
    if (copier->err.code || !step->observation.text ||
        record_last_step(copier->to)->observation.text)
        return;
    scoped_buf struct buf data =
        EVENT_OPEN(EVENT_STEP_OBSERVED, .step = step->number, .observation.json = step->observation,
                   .results = step->results);
    json_close(&data, '}');
    copy_event(copier, EVENT_STEP_OBSERVED, json_of(&data), 0);
}

void copy_step(struct copier *copier, const struct record *from, const struct step *step)
{
    copy_step_opening(copier, step);
    for (int i = 0; i < step->call_count; i++)
        copy_call(copier, from->calls[step->first_call + i]);
    copy_notices(copier, from, step);
    copy_event(copier, EVENT_STEP_FINISHED, step->outcome, 0);
    copy_observation(copier, step);
}

static void copy_mail(struct copier *copier, enum event_type type, const struct mail *mail,
                      bool is_taken)
{
    scoped_buf struct buf data = {0};

    json_open(&data, NULL, '{');
    if (is_taken)
        json_put_int(&data, "taken_by", mail->step);
    json_put_members(&data, mail->data, FIELDS("taken_by", "recovering"));
    json_close(&data, '}');
    copy_event(copier, type, json_of(&data), 0);
}

void copy_messages(struct copier *copier, const struct record *from, int from_step)
{
    for (int i = 0; i < from->mailbox.message_count; i++) {
        const struct mail *message = from->mailbox.messages[i];
        copy_mail(copier, EVENT_MESSAGE_RECEIVED, message,
                  message->step && message->step < from_step);
    }
}

static void put_past_wait(struct buf *out, const struct call *call)
{
    struct json woken_by = json_get(call->waited, "woken_by");

    json_open(out, NULL, '{');
    json_put(out, "match", json_get(call->request, "match"));
    json_put_optional(out, "woken_by", woken_by);
    /* If its signal goes to another call this time, it waits afresh. */
    if (!json_is(woken_by, "signal"))
        json_put_optional(out, "until", json_get(call->waited, "until"));
    json_close(out, '}');
}

static void copy_past_waits(struct copier *copier, const struct record *from, int from_step)
{
    scoped_buf struct buf waits = {0};

    json_open(&waits, NULL, '[');
    for (int i = 0; i < from->call_count; i++)
        if (from->calls[i]->waited.text && from->calls[i]->step->number >= from_step)
            put_past_wait(&waits, from->calls[i]);
    for (int i = 0; i < from->inherited_count; i++)
        if (!from->inherited[i].used)
            json_put(&waits, NULL, from->inherited[i].data);
    json_close(&waits, ']');
    if (!json_at(json_of(&waits), 0).text)
        return;
    scoped_buf struct buf data = EVENT_OPEN(EVENT_WAITS_INHERITED, .waits = json_of(&waits));
    json_close(&data, '}');
    copy_event(copier, EVENT_WAITS_INHERITED, json_of(&data), 0);
}

void copy_signals(struct copier *copier, const struct record *from, int from_step)
{
    for (int i = 0; i < from->mailbox.signal_count; i++) {
        const struct mail *signal = from->mailbox.signals[i];
        const struct step *step = record_step(from, signal->step);
        copy_mail(copier, EVENT_SIGNAL_RECEIVED, signal,
                  step && step->number < from_step && !step->killed);
    }
    for (int64_t i = 0; i < from->event_count; i++)
        if (from->events[i].type == EVENT_CALLBACK_OPENED)
            copy_event(copier, EVENT_CALLBACK_OPENED, from->events[i].data, 0);
    copy_past_waits(copier, from, from_step);
}
