#include "server/journal/turns.h"

#include "base/mem.h"

#include <string.h>

struct turn_texts {
    atomic_int holders;
    struct turn_texts *earlier;
    char id[ID_SIZE];
    char **items;
    size_t count;
};

struct turn_texts *turn_texts_new(const char *id)
{
    struct turn_texts *texts = xalloc(sizeof(*texts));

    texts->holders = 1;
    memcpy(texts->id, id, strnlen(id, ID_SIZE - 1));
    return texts;
}

void turn_texts_take(struct turn_texts *texts, char *data)
{
    *array_push(texts->items, texts->count) = data;
}

void turn_texts_release(struct turn_texts *texts)
{
    while (texts && --texts->holders == 0) {
        struct turn_texts *earlier = texts->earlier;
        for (size_t i = 0; i < texts->count; i++)
            free(texts->items[i]);
        free(texts->items);
        free(texts);
        texts = earlier;
    }
}

const char *turn_before(const struct record *record, int back)
{
    const struct turn_texts *texts = record->texts;

    while (back-- > 0)
        texts = texts->earlier;
    return texts->id;
}

int turn_damaged(const char *run, struct error *err)
{
    return error_is_ours(err) || error_is_too_new(err)
               ? -1
               : error_set(err, ERR_CONFLICT, "journal_damaged",
                           "an earlier turn of %s is missing or damaged: %s", run, err->message);
}

int turn_check_head(const char *run, const char *turn, const char *head, const char *named,
                    struct error *err)
{
    if (strcmp(head, named) == 0)
        return 0;
    error_set(err, ERR_CONFLICT, "journal_damaged", "%s %s", turn,
              *head ? "does not end with the hash that the next turn names" : "has no events");
    return turn_damaged(run, err);
}

bool turn_can_be_followed(const struct record *record)
{
    return record_ended(record) && record_finished_steps(record) > record->earlier.steps;
}

/* Those of the kinds that a fork copies: what a step was and did, and not how its run fared. */
static bool is_passed_on(const struct record *from, int64_t seq, int steps)
{
    const struct journal_event *event = &from->events[seq - 1];

    switch (event->type) {
    case EVENT_CALL_FINISHED:
        return event->step <= steps && record_call(from, event->call)->outcome_seq == seq;
    case EVENT_RUN_MESSAGE:
    case EVENT_RUN_PLANNED:
    case EVENT_MODEL_REPLIED:
    case EVENT_STEP_PROPOSED:
    case EVENT_STEP_REPAIRED:
    case EVENT_STEP_PREVIEWED:
    case EVENT_STEP_STARTED:
    case EVENT_STEP_CLOCK:
    case EVENT_STEP_FINISHED:
    case EVENT_STEP_OBSERVED:
    case EVENT_CALL_REQUESTED:
    case EVENT_CALL_OVERDUE:
    case EVENT_CALL_ABANDONED:
    case EVENT_CALL_RECLAIMED:
        return event->step <= steps;
    default:
        return false;
    }
}

static struct earlier_turns turns_through(const struct record *from)
{
    const struct step *last = record_step(from, record_finished_steps(from));
    struct earlier_turns turns = {.count = from->earlier.count + 1,
                                  .steps = last->number,
                                  .calls = last->first_call + last->call_count,
                                  .events = from->earlier.events,
                                  .stored_events = from->earlier.stored_events + from->event_count,
                                  .bytes = from->bytes};
    struct event_range *range = NULL;

    memcpy(turns.run, from->id, ID_SIZE);
    memcpy(turns.head, record_head(from), DIGEST_SIZE);
    for (int64_t seq = 1; seq <= from->event_count; seq++) {
        if (!is_passed_on(from, seq, turns.steps))
            continue;
        if (!range || range->seq + range->count != seq) {
            range = array_push(turns.ranges, turns.range_count);
            range->seq = seq;
        }
        range->count++;
        turns.events++;
    }
    return turns;
}

static struct step *step_clone(const struct step *from)
{
    struct step *step = xalloc(sizeof(*step));

    *step = *from;
    step->repairs = step->comments = step->clock = NULL;
    step->notices = NULL;
    step->repair_count = step->comment_count = step->clock_count = step->notice_count = 0;
    for (int i = 0; i < from->repair_count; i++)
        *array_push(step->repairs, step->repair_count) = from->repairs[i];
    for (int i = 0; i < from->comment_count; i++)
        *array_push(step->comments, step->comment_count) = from->comments[i];
    for (int i = 0; i < from->clock_count; i++)
        *array_push(step->clock, step->clock_count) = from->clock[i];
    for (int i = 0; i < from->notice_count; i++)
        *array_push(step->notices, step->notice_count) = from->notices[i];
    return step;
}

/* A map that is being filled with what `record` has in place of another record's steps or calls. */
struct map_clone {
    struct record *record;
    struct map *map;
};

static void put_call(void *arg, const char *name, void *value)
{
    const struct map_clone *clone = arg;
    struct call *call = record_call(clone->record, ((const struct call *)value)->number);

    if (call)
        map_put(clone->map, name, call);
}

static void put_step(void *arg, const char *name, void *value)
{
    const struct map_clone *clone = arg;
    struct step *step = record_step(clone->record, ((const struct step *)value)->number);

    if (step)
        map_put(clone->map, name, step);
}

static void put_same(void *map, const char *name, void *value)
{
    map_put(map, name, value);
}

static void clone_steps(struct record *record, const struct record *from)
{
    for (int i = 0; i < record->earlier.steps; i++)
        *array_push(record->steps, record->step_count) = step_clone(from->steps[i]);
    for (int i = 0; i < record->earlier.calls; i++) {
        struct call *call = *array_push(record->calls, record->call_count) = xalloc(sizeof(*call));
        *call = *from->calls[i];
        call->step = record_step(record, call->step->number);
    }
    map_each(&from->calls_by_match, put_call, &(struct map_clone){record, &record->calls_by_match});
    map_each(&from->calls_by_effect, put_call,
             &(struct map_clone){record, &record->calls_by_effect});
    map_each(&from->warned_steps, put_step, &(struct map_clone){record, &record->warned_steps});
    map_each(&from->outcomes, put_same, &record->outcomes);
}

static struct map map_take(struct map *map)
{
    struct map taken = *map;

    *map = (struct map){0};
    return taken;
}

/* So that reading a conversation, turn after turn, handles each step once. */
static void take_steps(struct record *record, struct record *from)
{
    record->steps = from->steps;
    record->step_count = record->earlier.steps;
    record->calls = from->calls;
    record->call_count = from->call_count;
    if (from->step_count > record->step_count)
        step_free(from->steps[record->step_count]);
    from->steps = NULL;
    from->calls = NULL;
    from->step_count = from->call_count = 0;
    record->calls_by_match = map_take(&from->calls_by_match);
    record->calls_by_effect = map_take(&from->calls_by_effect);
    record->warned_steps = map_take(&from->warned_steps);
    record->outcomes = map_take(&from->outcomes);
}

static void mark_as_earlier(struct record *record, const struct record *from)
{
    for (int i = from->earlier.steps; i < record->step_count; i++)
        record->steps[i]->from_journal = true;
    for (int i = 0; i < record->call_count; i++) {
        struct call *call = record->calls[i];
        call->from_journal = true;
        call->request_seq -= from->event_count + 1;
        call->outcome_seq -= call->outcome_seq ? from->event_count + 1 : 0;
    }
}

struct record *turn_after(struct record *earlier, const char *id, struct error *err)
{
    scoped_record struct record *from = earlier;

    if (from && !turn_can_be_followed(from)) {
        error_set(err, ERR_CONFLICT, "journal_damaged",
                  "%s has not ended or has no step of its own, so %s cannot go on from it",
                  from->id, id);
        return NULL;
    }
    struct record *record = record_new(id);
    if (!from)
        return record;
    record->earlier = turns_through(from);
    record->texts->earlier = from->texts;
    from->texts->holders++;
    if (from->holders == 1 && from->call_count == record->earlier.calls)
        take_steps(record, from);
    else
        clone_steps(record, from);
    mark_as_earlier(record, from);
    memcpy(record->family, from->family, ID_SIZE);
    memcpy(record->write_counts, from->write_counts, sizeof(record->write_counts));
    record->warning = from->warning ? record_call(record, from->warning->number) : NULL;
    record->killed_steps = from->killed_steps;
    record->variables = from->variables;
    record->images = from->images;
    record->bytes = from->bytes;
    return record;
}
