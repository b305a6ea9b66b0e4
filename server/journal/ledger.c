#include "server/journal/ledger.h"

#include "base/json/write.h"
#include "base/mem.h"

#include <stddef.h>
#include <string.h>
#include <sys/param.h>

enum freedom step_freedom(const struct record *record, const struct step *step)
{
    if (step->number <= record->settled_steps)
        return HELD;
    if (step->killed)
        return FREE_KILLED;
    /* A model whose answer was refused writes the step again, as after an error. */
    return step->failed || (step->final && step->observation.text && !step->from_journal)
               ? FREE_RAISED
               : HELD;
}

enum freedom call_freedom(const struct record *record, const struct call *call)
{
    enum freedom own = HELD;

    if (*call->sub_agent && (call->abandoned || call->status != CALL_SUCCEEDED))
        own = FREE_RAISED;
    else if (call->abandoned ||
             (call->write && call_settled(call) && call->write_outcome == WRITE_UNKNOWN))
        own = FREE_UNRECEIVED;
    return call->step->number <= record->settled_steps ? HELD
                                                       : MAX(own, step_freedom(record, call->step));
}

static bool equal(const char *ours, const char *theirs)
{
    return *ours && strcmp(ours, theirs) == 0;
}

static bool is_related(enum relation relation, const struct ledger_question *question,
                       const struct recorded_write *write)
{
    const struct identity *ours = &question->identity, *theirs = &write->identity;
    bool same = equal(ours->exact, theirs->exact) || equal(ours->declared, theirs->declared) ||
                write->held_as_same;
    bool near = !same && (equal(ours->content, theirs->content) || write->held_as_near);
    bool other = !same && !(*ours->declared && *theirs->declared);
    bool other_here = other && equal(ours->place, theirs->place);
    bool done = write->outcome == WRITE_DONE;
    bool unknown = write->outcome == WRITE_UNKNOWN && !write->in_flight;

    switch (relation) {
    case WRITE_NAMED:
        return equal(question->named, write->id) && equal(question->named_family, write->family);
    case WRITE_IN_FLIGHT:
        return write->in_flight && (same || near || (other_here && write->sends > 1));
    case WRITE_SAME_FREE:
        return same && done && write->freedom != HELD;
    case WRITE_SAME_DECLARED:
        return same && done && *ours->declared;
    case WRITE_SAME_UNKNOWN:
        return same && unknown;
    case WRITE_NEAR_FREE:
        return near && done && write->freedom != HELD;
    case WRITE_OTHER_UNKNOWN:
        return other_here && unknown;
    case WRITE_OTHER_KILLED:
        /* Anywhere on the same host: the ledger offers no others. */
        return other && done && write->freedom == FREE_KILLED &&
               !(write->copied && question->spares_copied_kills);
    case WRITE_OTHER_RAISED:
        return other_here && done && write->freedom == FREE_RAISED &&
               equal(ours->shape, theirs->shape) &&
               (!question->warned_step || write->own_step > question->warned_step);
    case WRITE_SAME_KEY:
        /* A refused request may be mended in its headers. */
        return equal(ours->key, theirs->key) && !equal(ours->exact, theirs->exact) &&
               !(write->outcome == WRITE_REFUSED && equal(ours->content, theirs->content));
    case WRITE_SUPERSEDING: /* These depend on other rows, so the ledger finds them itself. */
    case WRITE_UNACCOUNTED:
    case RELATION_COUNT:
        break;
    }
    return false;
}

void ledger_consider(struct ledger_answer *answer, const struct ledger_question *question,
                     const struct recorded_write *write)
{
    for (enum relation relation = 0; relation < RELATION_COUNT; relation++)
        if (!*answer->writes[relation].id && is_related(relation, question, write))
            answer->writes[relation] = *write;
}

enum retry_objection ledger_retry_objection(const struct ledger_answer *answer)
{
    if (answer->was_stopped)
        return OBJECTION_STOPPED;
    if (*answer->writes[WRITE_SUPERSEDING].id)
        return OBJECTION_SUPERSEDED;
    return *answer->writes[WRITE_UNACCOUNTED].id && !answer->was_refused ? OBJECTION_UNACCOUNTED
                                                                         : OBJECTION_NONE;
}

void ledger_answer_free(struct ledger_answer *answer)
{
    for (size_t i = 0; i < countof(answer->writes); i++) {
        buf_free(&answer->writes[i].request);
        buf_free(&answer->writes[i].reply);
    }
    buf_free(&answer->checks);
}

static const struct {
    const char *name;
    size_t at;
} digests[] = {
    {"place", offsetof(struct identity, place)},       {"exact", offsetof(struct identity, exact)},
    {"content", offsetof(struct identity, content)},   {"shape", offsetof(struct identity, shape)},
    {"declared", offsetof(struct identity, declared)}, {"key", offsetof(struct identity, key)},
};

void identity_write(struct buf *out, const struct identity *identity)
{
    json_open(out, NULL, '{');
    for (size_t i = 0; i < countof(digests); i++) {
        const char *digest = (const char *)identity + digests[i].at;
        if (*digest)
            json_put_str(out, digests[i].name, digest);
    }
    json_close(out, '}');
}

struct identity identity_read(struct json stored)
{
    struct identity identity = {0};

    for (size_t i = 0; i < countof(digests); i++)
        json_copy(json_get(stored, digests[i].name), (char *)&identity + digests[i].at,
                  IDENTITY_SIZE);
    return identity;
}
