/*
 * What the machine's files share:
 *   machine.c        the run's life, deadlines, events and commands
 *   steps.c          what each step does next: plan, propose, observe, end the run
 *   model_requests.c requests to the model: budgets, compaction, replies
 *   replay.c         the same for a replay, which follows the original run's journal
 *   review.c         from proposed code to executed code: preview, repairs, approval
 *   execution.c      running a step, and the worker's frames
 *   checkpoints.c    saving the state after a step
 *   resume.c         getting that state into a sandbox
 *   keeping.c        a sandbox between its uses
 *   broker.c         matching the worker's calls with the journal
 *   reply_order.c    the order in which a step that runs again gets its replies
 *   abandonment.c    calls whose replies the code did not wait for
 *   background.c     threads that outlive their step's code
 *   effects.c        carrying out a new call: grants, sending, finishing
 *   guard/judge.c    whether a write is sent, reused, held back or put to a person
 *   guard/questions.c asking the ledger what that rests on
 *   rules.c          whether rules deny a call, or put it to a person
 *   trial/answers.c  what a trial's calls get in place of that
 *   sub_agents.c     calls to sub-agents
 *   waits/waits.c    calls that sleep, or wait for a signal
 *   waits/parking.c  a run that does nothing else
 *   waits/mail.c     signals and messages that are sent to the run
 *   waits/callbacks.c URLs that send one
 *   credentials.c    calls that lack one
 *   decisions.c      waiting for a person or the caller
 * Nothing outside the record survives a crash, so all of it must be safe to lose.
 */
#pragma once

#include "base/json/write.h"
#include "server/machine/capture.h"
#include "server/machine/compare.h"
#include "server/machine/context.h"
#include "server/machine/machine.h"
#include "server/machine/trial/recording.h"
#include "server/policy/rules/rules.h"

/* How many recorded requests one is compared with by its content, and not only by its digest. */
#define MAX_COMPARED_CALLS 16
/* A rebuild gets more time than the step had, since a recovering server is a busy one. */
#define REBUILD_TIME_FACTOR 3

enum sandbox_state {
    SANDBOX_NONE,
    SANDBOX_STARTING,
    SANDBOX_READY,
};

/* What the model is being asked for. */
enum purpose {
    PURPOSE_NONE,
    PURPOSE_STEP,
    PURPOSE_REPAIR,
    PURPOSE_PLAN,
    PURPOSE_BEST_EFFORT,
};

/* A call as the worker made it. */
struct worker_call {
    int64_t id;
    struct json target, arguments;
    char match[DIGEST_SIZE];
    char lane[64];  /* Or "". */
    int thread;     /* The step that its thread comes from, or 0 for the main thread. */
    bool abandoned; /* While it was held. */
    char *frame;    /* A held call's own copy of the text that its slices point into. */
    /* While it is held: another lane's like call, which it takes if that lane does not come. */
    struct call *like;
};

/* A recorded answer that the code is not given until its wait has run out again. */
struct withheld_answer {
    int64_t frame_id;
    const struct call *call;
    int64_t until;
};

struct reply_order {
    struct ordered_reply {
        const struct call *call;
        int64_t frame_id;
        bool asked;
    } * replies;
    int count, next;
    int held; /* Asked for, and not sent. */
    int64_t sent_at, moved_at, patience_ms;
};

struct parking {
    int64_t exchanges;    /* Counts the calls and replies, after which a thread may go on. */
    int64_t probed, idle; /* That count in the last `probe`, and in the last answer to one. */
    bool holds_clock;     /* A wait is open, so the step's time stands still. */
    int64_t held_at, patience_until; /* In active time. */
    bool has_threads;                /* As of the last call. */
    bool is_catching_up; /* The step runs again while a sub-agent works, and has yet to park. */
};

/* The step that the sandbox is running. */
struct execution {
    struct step *step; /* NULL if none. */
    bool rebuilding;
    int64_t deadline; /* In the run's active time, so that waiting pauses it. */
    int64_t began_active_ms;
    int64_t began_after; /* How many events the run had. */
    bool asks_checkpoint;
    bool differed;  /* From its record. */
    int unrecorded; /* The calls that a finished step has made, and that its record lacks. */
    struct reply_order order;
    const struct call **frozen_calls; /* The HTTP requests that were open while it was frozen. */
    int frozen_count;
    struct capture out, err;
    struct buf files; /* From machine_on_captured(). */
    struct map occurrences;
    struct map by_lane;       /* The recorded calls, by digest, lane and occurrence there. */
    struct map made;          /* The recorded calls that the code has made again, by number. */
    int unmade;               /* How many it has yet to make. */
    struct worker_call *held; /* New calls that wait for those. */
    int held_count;
    size_t held_bytes;
    int64_t lanes_awaited_until; /* In active time, while a held call has a `like`. */
    bool lanes_differ;           /* That time has passed: work has fallen to other threads. */
    int recorded_calls;          /* The number of the last call that the step began with. */
    bool deferred;               /* A call was left for a later step. */
    struct buf ended;            /* That frame, if the code has ended and its threads have not. */
    bool caught_up, cut;         /* Whether those frames were sent. */
    int64_t began_at;
    struct map overdue; /* The calls that a wait has run out on, by their frames' ids. */
    struct withheld_answer *withheld;
    int withheld_count;
    int64_t excused_until; /* The deadline has been put off for withheld answers up to then. */
    struct parking parking;
};

/* A call that is not settled. */
struct open_call {
    TAILQ_ENTRY(open_call) link;
    struct call *call;
    bool awaited; /* The running code waits for it, under the id `frame_id`. */
    int64_t frame_id;
    bool granted, needs_approval;
    bool consults;            /* It is a read whose rules need the ledger. */
    struct identity identity; /* Read through effects_identity(). */
    int64_t not_before;       /* When the guard may look at it again, or 0. */
    bool in_flight;
    struct credential_names lacks; /* Those that its last request missed, */
    bool was_rejected;             /* or had and was refused for. */
    enum tool_kind kind;
    enum command_type sub_agent_order; /* The last one given, if it is a sub-agent's. */
    struct {
        int64_t seq; /* The last that a wait or an order has looked at, */
        bool had;    /* and whether its thread had been interrupted by that before. */
    } interrupt;
};

struct checkpoint {
    struct buf data;
    int step; /* 0 if there is none. */
    int64_t cpu_ms, bytes;
};

struct checkpoints {
    struct checkpoint latest, complete;
    struct saving {
        int step; /* 0 unless a checkpoint is on its way. */
        char name[20];
        int64_t since, awaited_until;
        bool large;
        bool held; /* The run has since waited for the disk. */
    } saving;
    int64_t unsaved_ms; /* What the steps since `latest` took. */
    int64_t spent_bytes;
};

struct resume {
    bool under_way;
    int64_t began_ms;  /* In active time. */
    bool only_restore; /* The steps that a checkpoint covers have failed to run again. */
    int failed_step;   /* Likewise a later one. Neither it nor those after it are run. */

    /* The rest is of the present sandbox. */
    int restoring, restored; /* Steps, or 0. */
    bool assessing, code_left_out;
    int64_t deadline; /* In active time, while an answer to either is awaited; else 0. */
    int steps_run;
    struct buf differed; /* Their numbers, as the items of an array. */
};

struct keeping {
    bool frozen;
    bool has_old_grants;
    int64_t memory_kb;
    struct buf inherited; /* The last turn's sandbox.started, until this run has its own. */
};

struct machine {
    struct machine_parts parts;
    struct record *record;
    struct policy policy;
    TAILQ_HEAD(, machine_command) commands;
    int64_t code_waits_for; /* The last event that must be durable before a step's code runs. */
    bool is_watched;
    int64_t retry_at; /* When a call that could not go on wants another look, or 0. */
    bool active;
    int64_t last_active_at; /* Of the last event made with a slot. */
    char *fault;            /* The first broken invariant, as the run's error message. */
    bool cannot_wind_down;  /* One broke while the run was stopping. */

    int interrupted_step;
    bool previewing;
    enum purpose model_purpose; /* Of the request that is under way. */
    int64_t requested_at, request_tokens;
    struct model_spending spent; /* On that request, so far. */
    struct context context;      /* Kept only while the run has a slot. */

    enum sandbox_state sandbox;
    int built;         /* The sandbox has the state of the steps up to this one. */
    int failed_starts; /* In a row. */
    struct execution execution;
    struct checkpoints checkpoints;
    struct resume resume;
    struct keeping keeping;
    struct map calls_by_frame; /* All that this sandbox has made. */

    struct {
        int64_t changed_at;       /* The run's last event that changed it. */
        const struct call *asker; /* Whose question is open, or NULL. */
        int64_t serial, asked_after;
        bool contended;                     /* Another call waits to ask. */
        const struct ledger_answer *answer; /* During machine_on_ledger(), until it is used. */
    } ledger;

    struct {
        bool is_behind; /* The run took its slot with no step running, and has yet to catch up. */
        int64_t active_ms; /* At that moment. */
    } waking;

    struct {
        const struct step *step; /* Whose are being read, or NULL. */
        int64_t retry_at;        /* After a failure, or 0. */
    } large_results;

    struct {
        struct recording writes; /* Its own. */
        int64_t noted;           /* How many events those, and the original's marks, follow from. */
    } trial;

    TAILQ_HEAD(, open_call) open_calls;
    int open_count;
};

/* machine.c */

/* For events and limits. */
int64_t machine_now(const struct machine *machine);
/* For the times at which waits end. */
int64_t machine_calendar(const struct machine *machine);
/* What machine_now() will be at that time of the calendar, unless it jumps. 0 stays 0. */
int64_t machine_time_of(const struct machine *machine, int64_t calendar_ms);
int64_t machine_active_ms(const struct machine *machine);
/* The moment at which the run will have been active for `active_ms`. */
int64_t machine_when_active(const struct machine *machine, int64_t active_ms);
/* The step that the run is at, which may not have begun. */
int machine_current_step(const struct machine *machine);
/* Does all that the record and the machine's state call for. Every input ends with it. */
void machine_advance(struct machine *machine);
/* Closes the data from EVENT_OPEN(), adds the event and frees the buffer. If the record refuses the
 * event, this is machine_fault() and returns false: nothing that it announced may then be done. */
bool machine_emit(struct machine *machine, enum event_type type, struct buf *data);
/* Both at once: EMIT(machine, EVENT_RUN_STARTED, .recovery = true). */
#define EMIT(machine, type, ...) \
    machine_emit(machine, type, (struct buf[]){EVENT_OPEN(type, __VA_ARGS__)})
/* Logs a broken invariant, and begins to end the run for it. Returns false. */
bool machine_fault(struct machine *machine, const char *what);
/* Opens the header of a frame for a worker, with its step unless that is 0. */
struct buf frame_open(const char *type, int step);
/* Closes the frame, and queues the command that sends it. */
struct machine_command *frame_send(struct machine *machine, struct buf *frame);
/* Queues a command, which takes `data` if that is not NULL. */
struct machine_command *machine_queue_command(struct machine *machine, enum command_type type,
                                              struct buf *data);
/* For a command that only gets a step going in its sandbox. It need not wait for the events that
 * prepare the step, since all that leaves a sandbox does. */
void machine_send_early(struct machine *machine, struct machine_command *command);
/* Queues a stop ahead of everything, and drops the commands that it makes pointless. */
void machine_queue_stop(struct machine *machine, enum command_type stop, const struct call *call);
/* Begins to end the run as failed, unless it is already stopping. */
void machine_fail(struct machine *machine, int step, const char *code, const char *format, ...)
    __attribute__((format(printf, 4, 5)));
/* Fails a replay or a script because of a difference. */
void machine_diverge(struct machine *machine, int step, const struct difference *found);

/* steps.c */

void steps_advance(struct machine *machine);
/* Whether no step can follow this one. */
bool steps_is_last(const struct record *record, const struct step *step);
/* Ends a run that has used up its steps. `usage` and `answer` may be absent. */
void steps_exhaust(struct machine *machine, struct json usage, struct json answer);
/* Adds to what the model is told before the next step. `messages` is for run.message. False as for
 * EMIT(). */
bool steps_tell_before_next(struct machine *machine, const char *text, int messages);

/* replay.c */

void replay_advance(struct machine *machine);

/* model_requests.c */

/* Asks about the run's conversation, unless a request is under way. */
void model_requests_begin(struct machine *machine, enum purpose purpose);
/* Takes `request`, of about that many tokens. Fails the run instead if its budget is spent. */
void model_requests_send(struct machine *machine, enum purpose purpose, struct buf *request,
                         int64_t tokens);
/* The request that is under way will give no reply. Records what it has cost. */
void model_requests_abandon(struct machine *machine);
/* Writes the members that every event with a model's reply has. */
void model_requests_put_reply(const struct machine *machine, struct buf *data,
                              const struct model_reply *reply);
bool reply_was_cut_short(const struct model_reply *reply);

/* review.c */

/* Works toward starting a step that has code. */
void review_advance(struct machine *machine, const struct step *step);
/* The answer to a request for a repair. */
void review_on_reply(struct machine *machine, const struct model_reply *reply,
                     const struct error *err);

/* execution.c */

/* Works toward running the step: a sandbox, then earlier steps, then this one. */
void execution_advance(struct machine *machine, struct step *step);
/* Has the sandbox run the step, which may have finished before. */
void execution_begin(struct machine *machine, struct step *step);
/* Ends a step that was interrupted and cannot go on, as if it had been killed. */
void execution_cut(struct machine *machine, const char *why);
/* Ends the last step with an error, and with it the sandbox if the step had started. */
void execution_abort(struct machine *machine, const char *code, const char *message);
/* The running step has hit a limit or lost its worker. */
void execution_lost(struct machine *machine, const char *code, const char *message);
/* Gives up the sandbox. A step that was running is left interrupted. */
void execution_drop(struct machine *machine);
void execution_clear(struct execution *execution);
/* Whether an unfinished step is running, and has made all its recorded calls again. */
bool execution_is_live(const struct execution *execution);

/* checkpoints.c */

/* Copies `data`, which may be absent. */
void checkpoint_set(struct checkpoint *checkpoint, struct json data);
void checkpoints_free(struct checkpoints *checkpoints);
/* Adds to the running step's `exec` frame. */
void checkpoints_ask(struct machine *machine, struct buf *frame);
/* The step is done. Adds to its `outcome`, if a checkpoint follows. */
void checkpoints_expect(struct machine *machine, struct json done, struct buf *outcome);
/* Whether the next step, and whatever tells the caller of the last, should wait for it. */
bool checkpoints_awaited(const struct machine *machine);
/* Whether it is also a small one, so that the model's request should wait too. */
bool checkpoints_imminent(const struct machine *machine);
int64_t checkpoints_deadline(const struct machine *machine);
void checkpoints_on_time(struct machine *machine);
/* The run has a slot again. Time spent waiting for the disk is not held against a checkpoint. */
void checkpoints_on_start(struct machine *machine);
/* Until when an idle sandbox is kept for it, or 0. Past that, the worker is stuck. */
int64_t checkpoints_saving_until(const struct machine *machine);
/* Takes `saving` or `checkpoint`. `sent` lists the parts that were stored before it. */
int checkpoints_on_frame(struct machine *machine, struct json frame, struct json sent);

/* resume.c */

/* Whether a finished step has left any state. */
bool resume_is_needed(const struct record *record);
/* Works toward a sandbox that has that state. Returns whether there is one, with no step to run. */
bool resume_advance(struct machine *machine);
/* Before a step: gives a sandbox that was another turn's the tools and secrets of this one. Not
 * sooner, since that ends the saving of a checkpoint. */
void resume_renew_grants(struct machine *machine);
/* The step that is running again has departed from its record. */
void resume_note_difference(struct machine *machine, const struct difference *found);
/* What the sandbox was doing has failed: gives it up, so that the next way is tried. */
void resume_fail(struct machine *machine, const char *why);
void resume_forget_sandbox(struct resume *resume);
int resume_on_frame(struct machine *machine, struct json frame);

/* keeping.c */

/* Whether the run could be followed up. */
bool keeping_outlasts_run(const struct machine *machine);
/* Freezes or thaws the sandbox. */
void keeping_advance(struct machine *machine);
/* When it is given up, or 0. */
int64_t keeping_deadline(const struct machine *machine);
void keeping_on_frozen(struct machine *machine, struct json frame);
/* Whether the running step's client was frozen while it waited for this call. */
bool keeping_froze(const struct machine *machine, const struct call *call);
/* Whether such a client may have given up unseen, and is now making its write again. */
bool keeping_may_be_retry(const struct machine *machine, const struct worker_call *wanted);

/* large_results.c */

/* Whether the record has all of the step's results, as it must to run it. If not, asks for them. */
bool large_results_ready(struct machine *machine, const struct step *step);
int64_t large_results_deadline(const struct machine *machine);
void large_results_on_time(struct machine *machine);

/* reply_order.c */

void reply_order_begin(struct reply_order *order, const struct record *record,
                       const struct step *step);
/* Whether the reply has a place in the order. It is then sent when that comes. */
bool reply_order_takes(struct machine *machine, int64_t frame_id, const struct call *call);
int64_t reply_order_deadline(const struct reply_order *order);
void reply_order_on_time(struct machine *machine);
/* Sends all that is held, and holds no more. */
void reply_order_abandon(struct machine *machine);

/* broker.c */

/* The journal that holds the running step's recorded calls, and that step in it. */
const struct record *broker_recording(const struct machine *machine);
const struct step *broker_recorded_step(const struct machine *machine);
void broker_begin(struct machine *machine);
/* Takes a `call` frame. Fails if it breaks the protocol. */
int broker_on_call(struct machine *machine, struct json frame);
/* For a step that has ended. Returns whether it left out a recorded call, and so cannot stand. */
bool broker_missed_call(struct machine *machine);
int64_t broker_deadline(const struct machine *machine);
void broker_on_time(struct machine *machine);
/* Whether two HTTP requests differ only in what varies by itself, such as a boundary or a date. */
bool broker_is_same_request(const struct call *call, const struct worker_call *wanted);
/* Gives the code the call's outcome, if it is to have it, and when. */
void broker_answer(struct machine *machine, int64_t frame_id, const struct call *call);
void broker_send_result(struct machine *machine, int64_t frame_id, const struct call *call);
/* The pinned definition of a tool that the run may call, or absent. */
struct json broker_tool(const struct machine *machine, struct json target);
/* Writes the members of `arguments` that the caller has not bound, and returns the bound ones. */
struct json broker_put_unbound(struct buf *out, const struct record *record, struct json target,
                               struct json arguments);

/* abandonment.c */

/* Says which call of the journal the worker has made. */
void abandonment_track(struct machine *machine, const struct worker_call *wanted,
                       struct call *call);
/* Takes an `overdue`, `abandoned` or `reclaimed` frame. Fails for any other. */
int abandonment_on_frame(struct machine *machine, struct json frame);
/* Whether the answer must wait, as it did when the step first ran. It is then sent when due. */
bool abandonment_withholds(struct machine *machine, int64_t frame_id, const struct call *call);
/* When the next such answer is due, or 0. */
int64_t abandonment_deadline(const struct machine *machine);
void abandonment_on_time(struct machine *machine);

/* background.c */

/* When the step is to wait for its threads, as step.started pins it. */
const char *background_waits(const struct machine *machine, const struct step *step);
/* Whether threads may have run across the step's start or end. */
bool background_overlaps(const struct record *record, const struct step *step);
/* Whether a thread's call that the finished step lacks may belong to a later one. */
bool background_may_defer(const struct step *recorded);
/* Whether a run that can write has work under way that its end should wait for. */
bool background_pending(const struct record *record);
/* Whether the run, if it ends now, has not let such work finish. */
bool background_cut_off(const struct record *record);
/* Adds to an `exec` frame the readings that the step's threads went on to make. */
void background_put_later_clock(struct buf *frame, const struct record *record,
                                const struct step *step);
/* When the wait for the running step's threads ends, or 0. */
int64_t background_deadline(const struct machine *machine);
void background_advance(struct machine *machine);

/* effects.c */

struct open_call *effects_open(struct machine *machine, struct call *call);
struct open_call *effects_find(const struct machine *machine, const struct call *call);
void effects_advance(struct machine *machine);
void effects_stop_reads(struct machine *machine);
bool effects_in_flight(const struct machine *machine);
void effects_free(struct machine *machine);
/* These two take a write. */
struct write_settings effects_settings(const struct machine *machine, const struct open_call *open);
const struct identity *effects_identity(const struct machine *machine, struct open_call *open);
/* A call needs both the run's pinned grant and today's configuration. */
int effects_check_grant(struct machine *machine, struct open_call *open, struct error *err);
int effects_check_exchange(const struct machine *machine, const struct call *call,
                           struct json arguments, struct error *err);
/* Sends it, once its events are durable. `arguments`, unless absent, replace its own. */
void effects_start(struct machine *machine, struct open_call *open, const char *effect_id,
                   struct json arguments);
/* Fills in the call, its identity and, unless they are given, its write and a live source. */
void effects_finish(struct machine *machine, struct open_call *open,
                    struct EVENT_CALL_FINISHED_fields fields);
/* These two end a call with an error, the second with that of another call. */
void effects_conclude(struct machine *machine, struct open_call *open, enum call_status status,
                      const char *code, const char *message);
void effects_conclude_like(struct machine *machine, struct open_call *open,
                           const struct call *other);

/* guard/ */

/* For a write whose turn it is, in an active run: one that is new, or whose outcome is unknown. */
void guard_advance(struct machine *machine, struct open_call *open);
/* The ledger's answer for the call, or NULL until it has come. Whoever gets it ends the question.
 */
const struct ledger_answer *guard_consult(struct machine *machine, struct open_call *open);
/* The caller frees it. */
char *guard_new_effect_id(struct machine *machine, struct open_call *open);
/* What was sent, when, under which key, and what came back. */
void guard_describe(struct buf *out, const char *key, const struct recorded_write *write);

/* rules.c */

/* As rules_select(), with today's rules and the run's own. */
void rules_put_checks(struct buf *out, const struct machine *machine, const struct call *call);
/* For a verdict that does not deny. */
bool rules_need_approval(const struct call *call, const struct verdict *verdict);
void rules_deny(struct machine *machine, struct open_call *open, const struct verdict *verdict);
/* Adds a call that is about to be sent for the first time to its totals. False as for EMIT(). */
bool rules_count(struct machine *machine, struct open_call *open, const struct verdict *verdict);
/* The same for a write that a person says was made while no record was kept. */
void rules_count_unchecked(struct machine *machine, struct open_call *open);
/* Whether a read may be sent now. If not, it has been denied, or waits for the ledger or a person,
 * as it also does if its tool asks for approval. */
bool rules_admit_read(struct machine *machine, struct open_call *open);

/* trial/answers.c */

/* Ends the call. */
void trial_answer_write(struct machine *machine, struct open_call *open);
/* Whether a trial answered the write as a service does that accepts it. */
bool trial_write_seems_done(const struct call *call);
/* Ends the call, unless it may be made live. Returns whether it did. */
bool trial_answer_read(struct machine *machine, struct open_call *open);
/* Ends a sleep or a wait for a signal, at once. */
void trial_answer_wait(struct machine *machine, struct open_call *open);
/* Ends a read that a person would have to let through. */
void trial_withhold(struct machine *machine, struct open_call *open);
/* Gives the call to that sub-agent, which is answered from its like in the original. */
void trial_delegate(struct machine *machine, struct open_call *open, const char *run);

/* sub_agents.c */

bool sub_agents_may_begin(const struct machine *machine, const struct call *call);
void sub_agents_begin(struct machine *machine, struct open_call *open);
/* For a call that has a sub-agent: keeps that started, or cancelled once the step has ended. */
void sub_agents_advance(struct machine *machine, struct open_call *open);
/* Gives up the run's slot while it only waits for sub-agents, and asks for one again after. */
void sub_agents_park(struct machine *machine);
bool sub_agents_pending(const struct machine *machine);

/* waits/waits.c. A call's wait has begun once it has a `wait_seq`. */

/* How long the code asked to wait, or -1 if it set no end. */
int64_t waits_length_ms(const struct open_call *open);
void waits_begin(struct machine *machine, struct open_call *open);
/* When, by the calendar, a wait that has begun ends, unless something ends it sooner. */
int64_t waits_end(const struct machine *machine, const struct open_call *open);
/* Whether the call is a wait that has begun, and that nothing ends yet. */
bool waits_blocks(const struct machine *machine, struct open_call *open);
/* Ends the first wait that is over, once the running code is there to be told. */
void waits_advance(struct machine *machine);

/* waits/parking.c */

void parking_advance(struct machine *machine);
/* Ends the run's wait, if it is a sleep or for a signal. */
void parking_wake(struct machine *machine);
/* Whether no thread will go on, or the run has waited long enough for that. If not, it finds out.
 */
bool parking_may_park(struct machine *machine);
/* Takes off the step's clock what an event has just taken off the run's. */
void parking_refund(struct machine *machine, int64_t rerun_ms);
void parking_hold_clock(struct machine *machine, bool held);
/* The earliest waits_end(), or 0. */
int64_t parking_first_end(const struct machine *machine);
/* When an open wait of an active run needs another look, or 0. */
int64_t parking_deadline(const struct machine *machine);
void parking_on_idle(struct machine *machine, struct json frame);

/* waits/mail.c */

/* Before a request to the model: passes on the messages that have come. False as for EMIT(). */
bool mail_tell_model(struct machine *machine);

/* waits/callbacks.c */

/* Ends the call. */
void callbacks_answer(struct machine *machine, struct open_call *open);

/* decisions.c */

/* Parks the run, to decide on `call`, or if that is NULL on a step's code. */
void decisions_wait(struct machine *machine, const char *reason, const struct call *call,
                    const char *message);
/* The same, with more fields than `reason` and `message`. */
void decisions_wait_with(struct machine *machine, const struct call *call,
                         struct EVENT_RUN_WAITING_fields fields);
/* When the awaited approval expires, or 0. */
int64_t decisions_expiry(const struct record *record);
/* Ends the wait with nobody's decision. */
void decisions_resolve(struct machine *machine);
bool decisions_expired(const struct machine *machine);
void decisions_expire(struct machine *machine);
bool decision_is(struct json decision, const char *word);
/* Says that `what` was rejected, and why. The caller frees it. */
char *decision_rejection(struct json decision, const char *what);

/* credentials.c */

/* Returns whether the reply only says that the call needs a credential. It then starts over. */
bool credentials_hold_back(struct machine *machine, struct open_call *open,
                           const struct tool_outcome *reply);
/* Waits for those that it lacks. */
void credentials_wait(struct machine *machine, struct open_call *open);
/* After a decision, which may have brought new ones, every call tries again. */
void credentials_forget_lacks(struct machine *machine);
