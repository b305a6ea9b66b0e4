#include "server/machine/trial/recording.h"

#include "base/mem.h"
#include "server/journal/ledger.h"

#include <inttypes.h>
#include <string.h>

void recording_free(struct recording *recording)
{
    for (int i = 0; i < recording->record_count; i++)
        record_free(recording->records[i]);
    for (int i = 0; i < recording->call_count; i++)
        free(recording->calls[i]);
    for (int i = 0; i < LIKENESS_COUNT; i++)
        map_free(&recording->firsts[i]);
    free(recording->records);
    free(recording->calls);
    map_free(&recording->by_number);
    map_free(&recording->effects);
    *recording = (struct recording){0};
}

static const char *digest_of(const struct identity *identity, enum likeness likeness)
{
    return likeness == LIKE_EXACT   ? identity->exact
           : likeness == LIKE_PLACE ? identity->place
                                    : identity->declared;
}

static char *name_of(const char *run, int64_t call)
{
    return xprintf("%s %" PRId64, run, call);
}

/* Bound arguments are among the others, so it does not matter which agent bound them. */
struct identity recording_identity(const struct call *call)
{
    struct identity identity =
        identity_of(call->target, call->arguments, (struct json){0}, (struct json){0});

    /* No digest has this letter, so a read is never like a write, even at the same URL. */
    if (!call->write)
        identity.exact[0] = identity.place[0] = 'r';
    return identity;
}

void recording_add_call(struct recording *recording, const struct record *record,
                        const struct call *call)
{
    const struct identity stored = identity_read(json_get(call->outcome, "identity"));
    struct past_call *past = xnew(struct past_call, record->id, call, recording_identity(call));
    scoped_free char *name = name_of(record->id, call->number);

    memcpy(past->identity.declared, stored.declared, IDENTITY_SIZE);
    past->is_reuse =
        call_may_have_written(call) && map_count_up(&recording->effects, call->effect_id) > 1;
    *array_push(recording->calls, recording->call_count) = past;
    map_put(&recording->by_number, name, past);
    for (enum likeness likeness = 0; likeness < LIKENESS_COUNT; likeness++) {
        struct past_call *first = recording_first(recording, likeness, &past->identity);
        if (first)
            first->last[likeness]->next[likeness] = past;
        else if (*digest_of(&past->identity, likeness))
            map_put(&recording->firsts[likeness], digest_of(&past->identity, likeness), past);
        (first ? first : past)->last[likeness] = past;
    }
}

/* What the policy denied says nothing of the world, and another agent may be granted it. */
static bool came_to_something(const struct call *call)
{
    return call->status == CALL_SUCCEEDED || call->status == CALL_FAILED ||
           call->status == CALL_REJECTED || call_may_have_written(call) || *call->sub_agent ||
           json_present(json_get(call->outcome, "trial"));
}

void recording_add_run(struct recording *recording, struct record *record, int64_t from_step)
{
    *array_push(recording->records, recording->record_count) = record;
    recording->bytes += record->bytes;
    for (int i = 0; i < record->call_count; i++)
        if (record->calls[i]->step->number >= from_step && came_to_something(record->calls[i]))
            recording_add_call(recording, record, record->calls[i]);
}

struct past_call *recording_first(const struct recording *recording, enum likeness likeness,
                                  const struct identity *identity)
{
    return map_get(&recording->firsts[likeness], digest_of(identity, likeness));
}

struct past_call *recording_unused(const struct recording *recording, enum likeness likeness,
                                   const struct identity *identity)
{
    struct past_call *past = recording_first(recording, likeness, identity);

    while (past && (past->taken || (likeness == LIKE_PLACE && past->lent)))
        past = past->next[likeness];
    return past;
}

struct past_call *recording_named(const struct recording *recording, struct json name)
{
    char run[ID_SIZE];
    scoped_free char *key = name_of(json_copy(json_get(name, "run"), run, sizeof(run)),
                                    json_int(json_get(name, "call"), 0));

    return map_get(&recording->by_number, key);
}
