/*
 * A run's journal in memory, and what follows from it. The runner, the views, replay and fork all
 * read a run through this one fold. Only adding an event changes a record, and one that is refused
 * changes nothing. Every JSON slice here points into an event, and lives as long as the record. No
 * I/O. event_table.h lists the events.
 */
#pragma once

#include "base/crypto.h"
#include "base/error.h"
#include "base/id.h"
#include "base/json/json.h"
#include "base/map.h"
#include "server/journal/events.h"
#include "server/journal/mailbox.h"
#include "server/journal/usage.h"
#include "server/policy/tool_outcome.h"

#include <stdatomic.h>

#define MAX_PRIORITY 1000
#define MAX_START_AT 253402300799999 /* The end of the year 9999. */

enum run_status {
    RUN_QUEUED,
    RUN_RUNNING,
    RUN_WAITING,
    RUN_SUCCEEDED,
    RUN_FAILED,
    RUN_CANCELLED,
};

/* From CALL_SUCCEEDED on, a call is settled. */
enum call_status {
    CALL_REQUESTED,
    CALL_SENT,
    CALL_UNKNOWN,
    CALL_SUCCEEDED,
    CALL_FAILED,
    CALL_REJECTED,
    CALL_DENIED,
    CALL_CANCELLED,
};

/* NULL-terminated, and in the order of their enums. */
extern const char *const run_status_names[];
extern const char *const run_kind_names[];
extern const char *const call_status_names[];
extern const char *const write_outcome_names[];

/* When read, it is borrowed until the visitor returns, and `data` has not been validated. */
struct stored_event {
    const char *run;
    int64_t seq;
    const char *type;
    int64_t at;
    const char *hash;
    const char *data;
    size_t data_len;
};

/* Returns 0 to go on, 1 to stop, or -1 to fail. */
typedef int event_visitor(void *arg, const struct stored_event *event, struct error *err);

/* The hash that an event should have after the hash `previous`. Returns `out`. */
char *event_hash(const char *previous, const struct stored_event *event, char out[DIGEST_SIZE]);
/* Fails with `journal_damaged`. `problem` ends the sentence, as this does. */
int event_damaged(const char *run, int64_t seq, const char *problem, struct error *err);
#define EVENT_CHANGED "does not match its hash, so it was changed"

struct journal_event {
    enum event_type type;
    int64_t at;
    int step, call;   /* Those that it tells of, or 0. The step may be one that has yet to begin. */
    struct json data; /* A record's is owned by its `texts`. */
    char hash[DIGEST_SIZE];
};

struct call {
    int number;
    struct step *step;
    bool write;
    bool from_journal;
    bool abandoned; /* The code has not got its reply, and is not waiting for it. */
    int changes;    /* Of `abandoned`. */
    int overdue_ms; /* From call.overdue, or 0. */
    enum call_status status;
    enum write_outcome write_outcome; /* Of a write that has finished. */
    int sends;
    bool resent;         /* Its last send repeated a first one. */
    int refusals;        /* How often it has started over, which gives it a new key. */
    bool cleared;        /* A person has said whether it was made while no record was kept. */
    bool counted;        /* Toward the total of a rule. */
    struct json rules;   /* The names of those that last asked about it, or absent. */
    bool resending;      /* It is sending `doubted` again. */
    struct json doubted; /* The `earlier` of its last wait on another write's unknown outcome. */
    char effect_id[ID_SIZE];   /* "" for a read, and for a write that was never sent. */
    struct json effect_family; /* That write's, if it is another than the run's. */
    char sub_agent[ID_SIZE];   /* The sub-agent's run, or "". */
    struct json target, arguments;
    struct json request;  /* The data of call.requested. */
    struct json outcome;  /* The data of the latest call.finished. */
    bool outlined;        /* That is only its outline; see outline.h. */
    struct json decision; /* The data of a run.decided that has not been acted on. */
    struct json approval; /* The decision on which it was last sent. */
    struct json claim;    /* Under which the caller is carrying out its last send, or absent. */
    struct json wait;     /* The data of the run.waiting that it answers. */
    /* The numbers of those two events, or 0. Those of an earlier turn are below 0, in order. */
    int64_t request_seq, outcome_seq;
    int64_t started_at, finished_at;
    /* Of a sleep or a wait for a signal. */
    int64_t wait_seq, wait_since, wait_until; /* Its call.waiting's number and times; or 0. */
    struct json inherited_wait;               /* The one that it stands for; or absent. */
    struct json waited;                       /* Its outcome's. */
};

/* An item of waits.inherited. */
struct inherited_wait {
    struct json data, match;
    bool used;
};

/* What was said between a step and the one before it. Either may be absent. */
struct preface {
    struct json message; /* The data of run.message: a fork's message, or a follow-up's task. */
    struct json plan;    /* The data of run.planned. */
};

/* A call.overdue, call.abandoned or call.reclaimed. The last two may tell of an earlier step's
 * call. */
struct call_notice {
    enum event_type type;
    int call;
    struct json data;
};

/* Each slice is absent until the step gets that far. */
struct step {
    int number;
    bool from_journal;
    struct preface preface;
    struct json reply;       /* The data of model.replied. */
    struct json proposal;    /* The data of step.proposed. */
    struct json code;        /* The proposal as repaired so far. */
    struct json preview;     /* The data of step.previewed, for that code. */
    struct json decision;    /* The data of run.decided, if the code needed approval. */
    struct json start;       /* The data of step.started. */
    struct json outcome;     /* The data of step.finished. */
    struct json artifacts;   /* The outcome's list of files; see files/manifest.h. */
    struct json observation; /* A string. */
    struct json results;     /* A string for each of the proposal's tool calls. */
    bool killed, final, failed;
    struct json *repairs; /* The data of each step.repaired. */
    int repair_count;
    struct json *comments; /* Strings, from decisions that let its code or a call go on. */
    int comment_count;
    struct json *clock;
    int clock_count;
    size_t clock_bytes;
    struct call_notice *notices;
    int notice_count;
    int first_call, call_count; /* A range of the record's `calls`. */
    int64_t replied_at, started_at, finished_at;
};

/* Events of a turn that follow one another, and that later turns show among their own. */
struct event_range {
    int64_t seq, count;
};

/* What a record has from the turns that it refers to; see turns.h. All 0 if there are none. */
struct earlier_turns {
    int count;
    char run[ID_SIZE], head[DIGEST_SIZE]; /* The last of them, and its last hash. */
    int steps, calls;                     /* The record's first so many are theirs. */
    int64_t events;             /* Of those steps. They are not in the record's `events`. */
    int64_t stored_events;      /* All of their journals, */
    size_t bytes;               /* and the size of those. */
    struct event_range *ranges; /* Those of the `events` that are the last turn's. */
    int range_count;
};

struct record {
    atomic_int holders;
    char id[ID_SIZE];
    char family[ID_SIZE];
    struct journal_event *events; /* The event numbered N is at N - 1; steps and calls likewise. */
    int64_t event_count;
    struct turn_texts *texts;
    struct earlier_turns earlier;
    size_t bytes; /* As stored, with those of the earlier turns. */
    /* Set on a new record, so that record_restore() leaves out results, output and clock readings,
     * which are most of a large journal and which the fold does not need. */
    bool lean;
    struct step **steps;
    int step_count;
    struct call **calls;
    int call_count;

    struct json created; /* The data of run.created, and its most used members. */
    struct json kind, agent, tools, script, prompt, replay, fork;
    struct json subject;           /* A string that the whole family shares, or absent. */
    struct json variables, images; /* Those that came with the conversation's first task. */
    struct json inputs;            /* A list of files; see files/manifest.h. */
    struct json parent;            /* Of a sub-agent's run. */
    struct json trial;             /* Absent unless it is one, or works for one. */
    struct json
        guard; /* Whichever object has the "writes" that applies; absent if writes are free. */
    int earlier_steps;     /* Those of the tasks that this one follows up. */
    int settled_steps;     /* Those whose records are no longer free, as a later turn succeeded. */
    struct json ancestors; /* Of a sub-agent's run: ids, from the top down. */
    struct json seed;

    int priority;
    int64_t due_at;              /* Its `start_at`, or when it was created if that is later. */
    bool deferred;               /* Until then. */
    bool begun;                  /* It has started, or is a sub-agent's. */
    struct json concurrency_key; /* A string that it must hold, or absent. */

    enum run_status status;
    struct json waiting, stopping, finished, sandbox; /* The data of the events of those names. */
    struct preface preface;                           /* Of the next step. */
    struct json resumed;                              /* The data of the last run.resumed. */
    struct json notice;                               /* The last that one of them had, */
    int notice_step;                                  /* its step, */
    bool notice_in_step;      /* and whether that had been written by then. */
    int excused_steps;        /* Of this task: written for another state, or before a message. */
    struct json delay;        /* Why it is queued, or why its sandbox has not started: a string. */
    bool delay_ends_at_start; /* It is the former. */
    int recoveries, losses;   /* Of the server and of a sandbox, since the run last got anywhere. */
    bool has_reply;           /* Its model has answered this run. */
    int outage_waits;         /* Since the last reply. */
    int64_t outage_expiry;    /* That of the first of them. */
    int killed_steps;
    int64_t started_at; /* When it first had a slot, or 0. */
    int64_t active_ms;  /* Time spent running, up to the last event. */
    struct usage usage;
    bool parked;            /* Running, but only by way of its sub-agents. */
    bool threads_busy;      /* It was parked as `busy`, or a call has finished since. */
    int64_t parked_until;   /* The `wake_at` of the last run.parked, or 0. */
    int shortened, dropped; /* The last steps that the model is sent in part, and not at all. */
    struct json next_step; /* The data of a run.decided that says how an interactive run goes on. */

    struct mailbox mailbox;
    struct map callbacks; /* By digest, those that are open. */
    struct inherited_wait *inherited;
    int inherited_count;

    struct map calls_by_match;
    struct map calls_by_effect; /* The latest call that made each write, or whose sub-agent did. */
    struct map rejections;      /* The writes that a person rejected, by step and identity. */
    struct map warned_steps;    /* By place, the last step that ended with `may_repeat`. */
    const struct call *warning; /* The last call that was denied so. */
    struct map outcomes;        /* By effect id, its `enum write_outcome`. */
    int write_counts[WRITE_REFUSED + 1]; /* Its distinct writes, by outcome. */
    bool in_fork; /* It is one, works for one, or follows up one that did not succeed. */
};

struct record *record_new(const char *id);
/* One more holder, which calls record_free() too. A record that has ended no longer changes, so
 * its holders may be on different threads. */
struct record *record_hold(const struct record *record);
void record_free(struct record *record);
#define scoped_record __attribute__((cleanup(record_free_indirect)))
void record_free_indirect(struct record **record);

/* Adds an event that this server made, and copies `data`. Fails with `internal_error` if the event
 * is not as event_table.h says, needs more than format_in_use(), or cannot follow those before it.
 */
int record_append(struct record *record, enum event_type type, int64_t at, struct json data,
                  struct error *err);
/* The same for data from another journal, whose fields were checked when it was first stored. */
int record_append_copy(struct record *record, enum event_type type, int64_t at, struct json data,
                       struct error *err);
/* Adds an event from a database or a file; an event_visitor whose `arg` is the record. Fails with
 * `journal_damaged` unless its number, hash and content follow from the events before it; and with
 * `journal_too_new` if its hash is right, and its type or format is unknown. */
int record_restore(void *arg, const struct stored_event *event, struct error *err);
/* Adds the next event, a call.finished of `size` bytes, by its checked outline, if only running its
 * step again would need the rest. Otherwise does nothing. Nothing may copy such a call. */
void record_restore_outline(struct record *record, const struct stored_event *outline, size_t size);
/* The members of `outcomes` are the whole data of the step's `outlined` calls, in order. */
void record_fill_outlines(struct record *record, const struct step *step, struct json outcomes);
/* The event numbered `seq`, as it is stored. Stays valid until the record is freed, but for `hash`,
 * which moves when an event is added. */
struct stored_event record_event(const struct record *record, int64_t seq);

bool record_ended(const struct record *record);
/* The hash of its last event. */
const char *record_head(const struct record *record);
/* All of its steps, or all but the last. */
int record_finished_steps(const struct record *record);
/* NULL if there is no such step or call. */
struct call *record_call(const struct record *record, int64_t number);
struct step *record_step(const struct record *record, int number);
struct step *record_last_step(const struct record *record);
/* The call that was a step's `occurrence`th with this digest of target and arguments, or NULL. */
struct call *record_find_call(const struct record *record, int step, const char *match,
                              int occurrence);
/* The call that the run is waiting on, or NULL. */
struct call *record_awaited_call(const struct record *record);

/* What must happen for a waiting run to go on. */
enum wait_need {
    NEEDS_DECISION,
    NEEDS_SIGNAL,
    NEEDS_NOTHING,
};

extern const char *const wait_need_names[];
/* `reason` is that of run.waiting. */
enum wait_need wait_need_of(struct json reason);
/* NEEDS_DECISION if it is not waiting. */
enum wait_need record_need(const struct record *record);
/* When a run without a slot must be looked at again, in Unix milliseconds; or 0. */
int64_t record_wake_at(const struct record *record);
/* Whether it waits for its model to come back. */
bool record_in_outage(const struct record *record);
bool record_calls_tools(const struct record *record);
bool record_interactive(const struct record *record);
/* Whether it is a retry, or works for one. */
bool record_in_retry(const struct record *record);
/* The run itself, or the one at the top of a sub-agent's parents. */
void record_line(const struct record *record, char line[ID_SIZE]);
/* Whether the event changes what the ledger would answer to any run. */
bool record_changes_ledger(const struct record *record, int64_t seq);
/* A write with that `exact` digest that a person rejected in the step, or NULL. */
const struct call *record_find_rejection(const struct record *record, const struct step *step,
                                         const char *exact);
void record_put_write_counts(struct buf *out, const struct record *record);
/* What an event of the call says of its write. */
enum write_outcome write_outcome_read(const struct call *call, struct json data);

/* The part of the fold that needs no other step, by which one step is read without its run. It
 * checks nothing, and leaves out the step's calls and clock. The step borrows the event's data. */
void step_apply(struct step *step, const struct journal_event *event);

/* What the provider needs back with the step's turn; or absent. */
struct json step_echo(const struct step *step);
void step_free(struct step *step);

bool call_may_have_written(const struct call *call);
bool call_settled(const struct call *call);
/* Whether the step ran, and its effect on the Python state is part of the run. */
bool step_in_state(const struct step *step);
