/*
 * What a machine asks of the ledger, the table of every write that was sent or may have been, and
 * what it is told. storage/tables/ledger.h finds the rows; this says what each means to the asker.
 */
#pragma once

#include "server/journal/record.h"
#include "server/policy/identity.h"

/* Whether a record may answer another call, and why. Stored. The later reason wins. */
enum freedom {
    HELD,
    FREE_UNRECEIVED, /* The code did not get the reply; or, to a fork, another run made it. */
    FREE_RAISED,     /* Its step raised, or its sub-agent failed. */
    FREE_KILLED,
};

/* Of the record that the call sent or took, as its run now stands. */
enum freedom call_freedom(const struct record *record, const struct call *call);
enum freedom step_freedom(const struct record *record, const struct step *step);

/* Its slices are borrowed from the asker's record. */
struct ledger_question {
    int64_t serial;
    char run[ID_SIZE], family[ID_SIZE];
    int call;
    char line[ID_SIZE];    /* The run itself, or the one at the top of a sub-agent's parents. */
    struct json ancestors; /* Those parents: an array of ids, or absent. */
    bool in_fork;
    bool in_retry;
    struct json also_held; /* For a forecast, ids of writes that the line would hold by then. */
    bool asks_for_others;  /* It needs the answer's `others_wrote`. */
    struct json target;
    struct identity identity;
    bool project_scope;
    char named[ID_SIZE], named_family[ID_SIZE]; /* A write that the call is concerned with. */
    bool spares_copied_kills;                   /* Killed steps that were copied cause no asking. */
    int warned_step;       /* The last that ended with `may_repeat` for this place, or 0. */
    char awaited[ID_SIZE]; /* Unless "", answer once this write is no longer in flight. */
    struct json checks;    /* Of rules, or absent. Borrowed from its command. */
    bool of_read;          /* It asks for nothing but those. */
};

struct recorded_write {
    char id[ID_SIZE]; /* "" if there is none. */
    char family[ID_SIZE];
    char run[ID_SIZE]; /* Which first sent it, with that call. */
    int call;
    struct identity identity;
    enum write_outcome outcome;
    bool in_flight;
    int sends;
    int64_t first_sent_at;
    int64_t
        deposed_sender; /* A server that was sending it, and is not known to have stopped; or 0. */

    enum freedom freedom; /* To the asker. */
    bool copied;          /* The step that freed it was copied from another run. */
    int own_step;         /* That step, if it is the asker's; otherwise 0. */
    bool held_as_same;    /* The call that last took it had the asker's very words. */
    bool held_as_near;    /* Or its words under any headers. */

    char reply_run[ID_SIZE];
    int64_t request_seq, reply_seq;
    struct buf request, reply; /* The data of those events. Only in an answer. */
};

/* What a recorded write can be to a new one. */
enum relation {
    WRITE_NAMED,
    WRITE_IN_FLIGHT,     /* The same or a near match; or another whose doubt a resend may end. */
    WRITE_SAME_FREE,     /* Done. */
    WRITE_SAME_DECLARED, /* Done, and the new one has a declared identity. */
    WRITE_SAME_UNKNOWN,
    WRITE_NEAR_FREE,
    WRITE_OTHER_UNKNOWN,
    WRITE_OTHER_KILLED,
    WRITE_OTHER_RAISED,
    WRITE_SAME_KEY,
    /* Only a retry is told of these two, which are other lines' writes. */
    WRITE_SUPERSEDING, /* Done or unknown, and made after a write to this target failed. */
    WRITE_UNACCOUNTED, /* Done, to this target, and neither kept nor taken by the asker's line. */
    RELATION_COUNT,
};

/* `{0}` is an empty ledger's. */
struct ledger_answer {
    int64_t serial;
    struct recorded_write writes[RELATION_COUNT];
    bool named_is_taken; /* Another call of the asker's line holds that write's record. */
    bool others_wrote;   /* Another line of the family has a write that was not refused. */
    bool was_refused;    /* To a retry: the service refused the same write before. */
    bool was_stopped;    /* Likewise: a person or a rule kept a write from this target. */
    bool restored;       /* The run may have written after the backup that it was restored from. */
    bool imported;       /* WRITE_SAME_UNKNOWN is of a family that was imported. */
    bool incomplete;     /* A damaged journal's writes are missing, or were left out. */
    struct buf checks;   /* The question's, complete. */
};

/* Keeps the write under each relation that it has, and for which the answer has none yet. */
void ledger_consider(struct ledger_answer *answer, const struct ledger_question *question,
                     const struct recorded_write *write);
/* Why a retry may not send, unasked, a write that no record answers. */
enum retry_objection {
    OBJECTION_NONE,
    OBJECTION_STOPPED,
    OBJECTION_SUPERSEDED,
    OBJECTION_UNACCOUNTED,
};
/* The guard and the forecast both go by this. */
enum retry_objection ledger_retry_objection(const struct ledger_answer *answer);
void ledger_answer_free(struct ledger_answer *answer);

/* As call.sent and call.finished hold an identity. */
void identity_write(struct buf *out, const struct identity *identity);
struct identity identity_read(struct json stored);
