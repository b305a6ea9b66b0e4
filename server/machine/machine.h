/*
 * A run as a state machine with no I/O. Inputs go in; events are added to its record, and commands
 * come out. What to do next is worked out from the record alone, so a live run, a recovery, a
 * woken run, a fork and a replay are the same code.
 *
 * After any input the driver stores the record's new events, and takes commands until there is
 * none. A command is held back until the events before it are durable, unless nothing outside a
 * sandbox can tell that it was carried out.
 */
#pragma once

#include "server/journal/ledger.h"
#include "server/journal/record.h"
#include "server/policy/catalog.h"
#include "server/policy/model_reply.h"
#include "server/policy/tool_outcome.h"

#include <sys/queue.h>

struct machine;
struct recording;

/* All borrowed, and must outlive the machine. */
struct machine_parts {
    struct record *record;
    const struct record *tape; /* The run that a replay repeats; otherwise NULL. */
    const struct catalog *catalog;
    int64_t durable;           /* How many of the record's events are stored. */
    int64_t (*now)(void *arg); /* Unix milliseconds; never goes back. */
    void *arg;
    int64_t keep_ms; /* How long a sandbox is kept without a slot. */
    /* The latest checkpoint of the record's steps, and the latest that lacks nothing, as they were
     * stored. Either may be absent, and both are copied. */
    struct json checkpoint, complete_checkpoint;
    struct recording *original; /* What a trial is answered from. The machine marks its calls. */
    /* Unix milliseconds that may jump either way, by which waits end. NULL if `now` will do. */
    int64_t (*calendar)(void *arg);
    /* The id, in the record, of a wait for the caller that may have come from a backup; or absent.
     */
    struct json restored_wait;
};

/* A stop comes even if its start was held back and then dropped. A reply, preview, ready sandbox
 * or call outcome that comes while none is awaited is ignored; no other input follows a stop. */
enum command_type {
    COMMAND_MODEL_START, /* `data` is the request. */
    COMMAND_MODEL_STOP,
    COMMAND_PREVIEW_START, /* `data` is the frame for the previewer. */
    COMMAND_PREVIEW_STOP,
    COMMAND_SANDBOX_START,
    COMMAND_SANDBOX_SEND, /* `data` is the frame's header. */
    COMMAND_SANDBOX_STOP,
    COMMAND_CALL_START,      /* `effect_id` is a write's. `data`, if any, replaces the arguments. */
    COMMAND_CALL_STOP,       /* Reads only. */
    COMMAND_SUB_AGENT_START, /* For the sub-agent of `call`. Either may be repeated. */
    COMMAND_SUB_AGENT_CANCEL,
    COMMAND_LEDGER_ASK, /* Ends the last question, and locks the ledger for `question`. */
    COMMAND_LEDGER_RELEASE,
    COMMAND_CHECKPOINT_STORE, /* `data` is for checkpoints_store(). */
    COMMAND_RESULTS_READ,     /* `data` has outlines by their calls' numbers. It has no stop. */
};

struct machine_command {
    enum command_type type;
    struct buf data;
    const struct call *call;
    char effect_id[ID_SIZE];
    struct ledger_question *question;
    double cpu_seconds; /* With a frame that starts a step or a restore: its allowance. */
    int64_t after;      /* The event that must be durable first. */
    TAILQ_ENTRY(machine_command) link;
};

struct machine *machine_new(const struct machine_parts *parts);
void machine_free(struct machine *machine);

/* The next command that may be carried out, for the caller to free; or NULL. */
struct machine_command *machine_next_command(struct machine *machine);
/* Whether that would be COMMAND_MODEL_START, which must also wait for every checkpoint's commit. */
bool machine_asks_model_next(const struct machine *machine);
void machine_command_free(struct machine_command *command);
void machine_on_durable(struct machine *machine, int64_t events);

const struct catalog *machine_catalog(const struct machine *machine);
/* For a reload. The run keeps its limits. Makes no event or command. */
void machine_set_catalog(struct machine *machine, const struct catalog *catalog);
/* Before COMMAND_CALL_START is carried out: fails if a catalog that has come since forbids it. */
int machine_check_send(struct machine *machine, const struct call *call, struct json arguments,
                       struct error *err);

const struct policy *machine_policy(const struct machine *machine);
/* Started, and not since parked, suspended or ended: it occupies a slot. */
bool machine_active(const struct machine *machine);
/* It has no sandbox and awaits no answer, so the journal is all there is to it. */
bool machine_idle(const struct machine *machine);
/* When machine_on_time() is next due, or 0. */
int64_t machine_deadline(const struct machine *machine);
/* The step whose code the model is writing, or 0. */
int machine_step_being_written(const struct machine *machine);
/* The step that the sandbox is running, or 0; also 0 during a rebuild, and until the step's start
 * is durable. */
int machine_step_being_run(const struct machine *machine);
/* While someone listens to the run's output, a step's code waits until its start is durable, so
 * that all it prints may be shown. Makes no event or command. */
void machine_set_watched(struct machine *machine, bool is_watched);

/* The run has a slot. Does nothing to a run that is deferred, active, waiting or ended. */
void machine_start(struct machine *machine);
/* Gives up the slot and the sandbox, to go on from the journal later. A write in flight settles. */
void machine_suspend(struct machine *machine);
/* The same, for want of a resource. A run that is queued, or is now, shows `cause`. */
void machine_delay(struct machine *machine, const char *cause);
/* The same, for want of a disk: a sandbox that has its state is kept. The driver should hold its
 * frames back until the run has a slot again. `cause` may be NULL. */
void machine_hold(struct machine *machine, const char *cause);
/* Whether it has a sandbox, but no slot and no call in flight. */
bool machine_evictable(const struct machine *machine);
/* Gives up the sandbox if so. */
void machine_evict(struct machine *machine);

/* All 0 unless the machine is evictable. */
struct kept {
    bool exists;
    int64_t memory_kb; /* On the worker's word; 0 until it is frozen. */
    int64_t cost_ms;   /* An estimate, of resuming without it. */
};

struct kept machine_kept(const struct machine *machine);
/* Gives a follow-up that has not started the sandbox of the run that it follows, if that has one
 * that suits. Frames from it are then the follow-up's. Makes no event or command. */
bool machine_take_over(struct machine *machine, struct machine *source);
/* When the step ended whose checkpoint is on its way, or 0. */
int64_t machine_saving_since(const struct machine *machine);
/* If the events that are not durable only prepare a step, and no command waits for them: the time
 * of the first. Otherwise 0. */
int64_t machine_preparing_since(const struct machine *machine);
void machine_cancel(struct machine *machine, const char *author);
/* Kills that step as its time limit would: now, or when its code starts. Cancels its sub-agents.
 * Does nothing to one that has ended, or to a run that is waiting. It is not stored, so a restart
 * forgets it. */
void machine_interrupt(struct machine *machine, int step);
/* Fails the run with `internal_error` for a broken invariant, and logs `what`. As after a cancel,
 * the run ends once machine_on_call_done() has settled a write in flight. */
void machine_break(struct machine *machine, const char *what);
/* `body` is the request of docs/reference/api/http.md. A refused decision changes nothing. Without
 * `may_review`, only a wait for the run's caller can be decided. */
int machine_decide(struct machine *machine, struct json body, const char *author, bool may_review,
                   struct error *err);
/* Adds the members of a waiting run's `waiting` that say what may be decided, and on what evidence:
 * `needs`, `decisions`, and for a write `cause`, `earlier` and `differences`. */
void decisions_describe(struct buf *out, const struct record *record);

struct sender {
    const char *author; /* NULL for a callback. */
    const char *key;    /* A digest, or NULL. A second request with the same one changes nothing. */
    bool is_callback;
};

/* `body` is the request of docs/reference/runs/waiting.md. One that is refused changes nothing. */
int machine_take_signal(struct machine *machine, struct json body, const struct sender *sender,
                        struct error *err);
int machine_take_message(struct machine *machine, struct json body, const struct sender *sender,
                         struct error *err);
/* A message that interrupts also goes to each sub-agent that works before the model has read it.
 * The first lists them for the second, which takes each only once. */
void machine_list_interrupts(const struct machine *machine, struct buf *out);
void machine_take_interrupts(struct machine *machine, struct json interrupts);

void machine_on_time(struct machine *machine);
/* Whether `now` may jump ahead by this much, as no limit would be charged for it. If so, it must.
 */
bool machine_skip_time(struct machine *machine, int64_t ms);
/* With `err`, only the answer's serial counts. One to an earlier question is ignored. */
void machine_on_ledger(struct machine *machine, const struct ledger_answer *answer,
                       const struct error *err);
/* The doubt that the wait of this id is about has ended elsewhere. Ignored if the wait has. */
void machine_on_resolved(struct machine *machine, const char *wait);
/* What the request that is under way has cost so far, which counts if it gives no reply. Makes no
 * event or command. */
void machine_on_spending(struct machine *machine, struct model_spending spent);
/* `outcomes` is the data of COMMAND_RESULTS_READ, completed; or absent with `err`. */
void machine_on_results(struct machine *machine, struct json outcomes, const struct error *err);
void machine_on_reply(struct machine *machine, const struct model_reply *reply,
                      const struct error *err);
/* In place of that, for `model_unavailable`. The run waits if the model is known to work:
 * `has_answered` says that it has served another run. */
void machine_on_outage(struct machine *machine, const struct error *err, bool has_answered);
/* Ends a wait for the model, so that it is asked again. Ignored if there is none. */
void machine_retry_model(struct machine *machine);
/* As preview_done. */
void machine_on_preview(struct machine *machine, struct json report, const char *failure);
/* The run's sandbox, or the one that reads its code, cannot start yet. */
void machine_on_sandbox_delayed(struct machine *machine, const char *cause);
void machine_on_sandbox_ready(struct machine *machine, struct json info);
/* What the running step left in /outputs, as run_sandbox.h gives it. Its `done` frame follows. */
void machine_on_captured(struct machine *machine, struct json files);
/* The frame is not trusted, but for the body of a `checkpoint`, which is run_sandbox.h's. */
void machine_on_frame(struct machine *machine, struct json header, const char *body, size_t len);
void machine_on_sandbox_closed(struct machine *machine, const struct error *why);
/* `report` has the members of call.finished that sub_agent_writes.h writes. One that is stale is
 * ignored.
 */
void machine_on_sub_agent_ended(struct machine *machine, struct json report);
void machine_on_call_done(struct machine *machine, const struct call *call,
                          const struct tool_outcome *outcome);
