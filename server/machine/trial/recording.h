/*
 * The calls of a run and its sub-agents, found by what they asked. A trial is answered from those
 * of its original, and its writes are compared with them. No I/O.
 */
#pragma once

#include "server/journal/record.h"
#include "server/policy/identity.h"

/* What two calls have in common; see identity.h. */
enum likeness {
    LIKE_EXACT,
    LIKE_PLACE,
    LIKE_DECLARED,
    LIKENESS_COUNT,
};

struct past_call {
    const char *run;
    const struct call *call;
    struct identity identity;
    bool is_reuse; /* Its write is that of an earlier call here. */
    bool taken;    /* By a call with the same words. */
    bool lent;     /* To one with other words. */
    struct past_call *next[LIKENESS_COUNT];
    struct past_call *last[LIKENESS_COUNT]; /* Only in the first of its like. */
};

/* `{0}` is empty. */
struct recording {
    struct record **records;
    int record_count;
    size_t bytes;
    struct past_call **calls;
    int call_count;
    struct map firsts[LIKENESS_COUNT], by_number, effects;
};

#define scoped_recording __attribute__((cleanup(recording_free)))
/* Leaves it empty. */
void recording_free(struct recording *recording);

/* Takes the record, and adds those of its calls from that step on that came to something. */
void recording_add_run(struct recording *recording, struct record *record, int64_t from_step);
/* Borrows the record. */
void recording_add_call(struct recording *recording, const struct record *record,
                        const struct call *call);

/* The digests by which a recording knows the call. */
struct identity recording_identity(const struct call *call);
/* The first call that is alike, from which `next` leads to the others in order; or NULL. */
struct past_call *recording_first(const struct recording *recording, enum likeness likeness,
                                  const struct identity *identity);
/* The first such call that is not taken, and for LIKE_PLACE not lent either; or NULL. */
struct past_call *recording_unused(const struct recording *recording, enum likeness likeness,
                                   const struct identity *identity);
/* `name` is {"run", "call"}. NULL if it is not here. */
struct past_call *recording_named(const struct recording *recording, struct json name);
