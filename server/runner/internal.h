/*
 * What the runner's files share:
 *   runner.c      the commands of runner.h, which become inputs
 *   scheduler.c   the loop that gives runs their turns, and the slots
 *   loading.c     bringing a run into memory, or making a new one
 *   driver.c      one run's turn: feeding its machine, committing, acknowledging
 *   commands.c    carrying out the machine's commands, whose answers become inputs
 *   concurrency.c taking a concurrency key, and passing it on
 *   keeping.c     the sandboxes of runs that have no slot
 *   disk_wait.c   runs that wait for the disk
 *   damaged.c     runs whose journals cannot be read
 *   handover.c    taking a project up, and letting go of it
 *   ledger.c      asking the ledger, under a lock
 *   credentials/  which a run has, and a call that carries them
 *   bulk_decisions.c  many decisions in one request
 *   sub_agents.c  orders to a sub-agent's run, and its report
 *   timers/       what is due: waking runs, the runner's other duties, and the calendar
 *
 * A callback from outside only queues an input or notes a result, and calls scheduler_wake().
 * Everything else happens in the scheduler's loop, which nothing can enter twice.
 */
#pragma once

#include "server/cluster/outage.h"
#include "server/machine/machine.h"
#include "server/machine/trial/recording.h"
#include "server/request/origin.h"
#include "server/runner/environment.h"
#include "server/runner/outages.h"
#include "server/runner/queue.h"
#include "server/runner/runner.h"
#include "server/runner/timers/alarms.h"

/* How often what failed for want of a resource is looked at again. */
#define TICK_MS 500

enum input_type {
    INPUT_NONE, /* Only brings the run into memory, and is acknowledged. */
    INPUT_START,
    INPUT_TIME,
    INPUT_EVICT,
    INPUT_COMMITTED,
    INPUT_DECIDE,
    INPUT_CANCEL,
    INPUT_INTERRUPT,
    INPUT_YIELD,
    INPUT_SIGNAL,
    INPUT_MESSAGE,
    INPUT_TOKEN,
    INPUT_REPLY,
    INPUT_OUTAGE,
    INPUT_RETRY_MODEL,
    INPUT_PREVIEW,
    INPUT_DELAYED,
    INPUT_READY,
    INPUT_CAPTURED,
    INPUT_FRAME,
    INPUT_CLOSED,
    INPUT_BLOCKED, /* A file cannot be stored or read for now. */
    INPUT_CALL_DONE,
    INPUT_LEDGER,
    INPUT_RESOLVED,
    INPUT_RESULTS,
    INPUT_MAKE_ORDER,  /* For a parent: make the order for the sub-agent of `call`. */
    INPUT_ORDER,       /* For a sub-agent: exist, perhaps be cancelled, and report. */
    INPUT_MAKE_REPORT, /* For a sub-agent whose end is durable. */
    INPUT_REPORT,      /* For its parent. */
};

/* Something that has happened to a run. It owns all that it holds, but for `call` and `queue`. */
struct input {
    TAILQ_ENTRY(input) link;
    enum input_type type;
    const void *source; /* When this is stopped, the input is withdrawn. May be NULL. */
    struct buf data;    /* JSON. */
    struct buf text;    /* A frame's body, a token, a cause, or an author. */
    struct buf masks;   /* A decision's. */
    struct error error; /* Its `code` is NULL if there is none. */
    const struct call *call;
    struct model_reply reply;
    struct tool_outcome outcome; /* Its result is in `data`. */
    struct ledger_answer *answer;
    bool may_review, cancel, has_answered;
    bool sandbox_lost;
    bool is_callback;
    char key[DIGEST_SIZE]; /* As a sender's, or "". */
    int64_t bytes_wanted;
    char parent[ID_SIZE];
    struct project_queue *queue; /* Of the parent that gave an order. */
    struct record *record;       /* What an order makes its run from, if it does not exist. */
    /* An order's are its parent's, and an outcome's those that its call had. A decision's are the
     * run's until it is fed, and then its own. */
    struct credentials *credentials;
    runner_done *done; /* Or NULL. */
    void *arg;
    int64_t after; /* Once it has been fed: the event that must be durable before `done`. */
};
TAILQ_HEAD(inputs, input);

static inline size_t input_size(const struct input *input)
{
    const struct model_reply *reply = &input->reply;
    size_t recorded = 0;

    for (int i = 0; input->answer && i < RELATION_COUNT; i++)
        recorded += input->answer->writes[i].request.len + input->answer->writes[i].reply.len;
    return sizeof(*input) + recorded + input->data.len + input->text.len + reply->text.len +
           reply->reasoning.len + reply->tool_calls.len + reply->echo.len;
}

/* A request for a new run. */
struct creation {
    origin_function *make;
    const char *route;
    char *author;
    char *source, *traceparent, *key; /* Each may be NULL. */
    struct buf body, masks;
    runner_claim *claim; /* Or NULL. */
    void *claim_arg;
    char digest[DIGEST_SIZE];     /* Of the request, if it has an idempotency `key`. */
    char holder[ID_SIZE];         /* The run that has that key. */
    struct record *loaded_source; /* A hold on the source's record, if that need not be read. */
};

/* One that has a member in memory, and so cannot be locked. */
struct family {
    char id[ID_SIZE];
    int members;
    struct map credentials; /* By line. */
};

enum load_state {
    LOAD_NEW,
    LOAD_WORKING, /* A job is under way, and owns `job` and `creation`. */
    LOAD_FOUND,
    LOAD_LOCKED, /* Its family is; it starts over when that ends. */
    LOAD_READ,
    LOAD_MARKED, /* As damaged, unless its job's error is now another. */
    LOAD_FAILED, /* It starts over at the next retry. */
    LOAD_DONE,
};

TAILQ_HEAD(run_list, loaded_run);

/* A run that is in memory, or on its way there. */
struct loaded_run {
    TAILQ_ENTRY(loaded_run) link, turn_link;
    struct runner *runner;
    char *id;
    struct project_queue *queue; /* Its project's; NULL until that is known. */
    struct family *family;       /* Likewise. */
    struct inputs inputs;
    size_t input_bytes;
    bool awake; /* It is in line for a turn. */
    bool has_slot, arriving;
    bool starting; /* It has a slot, and its INPUT_START is still queued. */
    bool requeue;  /* It lost its slot because it could not be read. */
    bool unborn;   /* It is new, and its first commit has not ended. */

    enum load_state state;
    struct creation *creation; /* Or NULL. */
    struct {
        char family[ID_SIZE];
        char project[NAME_SIZE]; /* Until the run is found, the caller's, or "". */
        const struct catalog *catalog;
        struct buf checkpoint, complete_checkpoint;
        bool restored; /* Read only of a run that waits for its caller's tool. */
        struct credentials *credentials;
        struct buf trial;     /* That of the order's record. */
        char parent[ID_SIZE]; /* Of a damaged run, or "". */
        bool ordered;         /* Its record is its parent's order's. */
        struct error error;
    } job;

    /* From LOAD_DONE on. While `feeding` is off the loop, the record and the machine are its own.
     */
    struct record *record, *tape;
    struct recording original; /* Of a trial. */
    struct machine *machine;
    int64_t clock_offset; /* From monotonic time to the run's own. See timers/calendar.c. */
    void *timer;
    bool costly; /* Even a small input may be much work. */
    struct input *feeding;
    bool off_loop;

    int64_t durable;
    bool has_ended; /* Its run.finished is durable, so any thread may read its record. */
    struct {
        bool under_way, urgent;
        struct commit *rows; /* NULL if it has no events. */
        void *observed;
        int64_t through, began;
        enum run_status status;
        struct buf checkpoints;
    } commit;
    struct buf checkpoints; /* For the next commit, as the items of an array. */
    bool stalled;           /* The last commit failed. */
    bool awaits_database;   /* And only because that is away. */
    int64_t retry_at;
    bool cancelled; /* So its commits are urgent. */
    struct {
        bool blocked; /* By a file, until there is room for `bytes`, and `retry_at` has come. */
        int64_t bytes, retry_at, backoff_ms;
        bool holds_frames;
    } disk;
    struct inputs unacknowledged;

    struct {
        TAILQ_ENTRY(loaded_run) link; /* In its lock's runs, or with a job but none, a sleeper. */
        struct ledger_lock *lock;
        TAILQ_ENTRY(loaded_run) totals_link;
        struct ledger_lock *totals_lock;
        struct ledger_job *job; /* Until it is answered. */
        int64_t flights_ended;  /* Its project's, when the ledger was last read for it. */
        int64_t due;
    } ledger;

    struct {
        char line[ID_SIZE];
        bool unstored;               /* The next commit stores the line's credentials. */
        struct credentials *storing; /* Those of the commit that is under way. */
    } custody;

    struct {
        bool exists, held;
        bool wanted, taking; /* By the next commit, and by the one that is under way. */
        /* What that commit has found, which is the writer's until it ends. */
        bool taken;
        struct ready_run *ready;
        int ready_count;
    } key;

    struct results_job *results; /* Until it is answered. */
    void *sandbox, *model, *preview;
    bool sandbox_ready, paused, storing;
    int step_to_yield;     /* See runner_ask_to_yield(). */
    struct kept kept;      /* As its last turn left it. */
    int64_t storing_since; /* As runner_storing_since(), or 0. */
    int64_t model_began;
    char model_endpoint[DIGEST_SIZE]; /* Of the request, from models_describe(). */
    struct model_spending spent; /* On the model's request, until the machine has had its end. */
    LIST_HEAD(, sending) sendings;
};

struct runner {
    struct runner_parts parts;
    struct environment env;
    struct map runs_by_id, families, locked_families, watches;
    struct map too_new; /* The ids of runs that only a newer version can read. */
    struct run_list runs, awake;
    int jobs;
    int64_t started_at;
    struct map ledger_locks;
    struct run_list ledger_sleepers; /* Each waits for a write in flight. */
    void *loop_timer;
    struct alarms *alarms;
    struct alarm *jump_alarm;
    struct duty *duties;
    struct map wakers; /* By project. */
    unsigned ticks;
    struct outages outages;
    bool erasing_credentials;

    struct queue *queue; /* A run that needs no slot by its turn is passed over. */
    int slots_taken;
    int kept_count;
    int64_t kept_kb;
    int slots_affordable; /* As the machine's resources last stood, */
    int64_t measure_at;   /* which are looked at again from this time on. */
    char *shortage;       /* What limits them. */
    int64_t backoff_ms;
    int slots_that_fit; /* Falls when runs outgrow the memory, and creeps back. */

    bool stopping, draining;
    bool database_is_away; /* So no run is active. */
    void (*stopped)(void *arg);
    void *stopped_arg;
};

/* runner.c */
struct input *input_new(enum input_type type, const void *source, struct json data);
/* Frees what it holds. */
void input_clear(struct input *input);
/* Calls its `done`, and frees it. */
void input_answer(struct input *input, const char *run, const struct error *err);
/* The same, with `shutting_down` if the runner is stopping, and otherwise with `not_held`. */
void input_abandon(const struct runner *runner, struct input *input);
/* Takes the input, for a run that need not be in memory. `project` is the caller's, or NULL. */
void runner_submit(struct runner *runner, const char *id, const char *project, struct input *input);
void runner_tell_watches(struct runner *runner, const char *run, bool settled);

/* scheduler.c */
/* Takes the input. */
void scheduler_post(struct loaded_run *run, struct input *input);
/* Removes an input that is still queued. */
struct input *scheduler_take(struct loaded_run *run, struct input *input);
/* The run gets a turn, after this returns. */
void scheduler_wake(struct loaded_run *run);
void scheduler_set_slot(struct loaded_run *run, bool held);
/* The run need not be loaded, and starts when it has its turn. */
void scheduler_give_slot(struct loaded_run *run);
void scheduler_set_arriving(struct loaded_run *run, bool arriving);
/* Gives or takes back the run's slot, as its machine now needs. */
void scheduler_review_slot(struct loaded_run *run);
/* Keeps the queue in step with a run whose commit has ended in that status. */
void scheduler_on_committed(struct loaded_run *run, enum run_status status);
/* A sandbox has failed for want of a resource: starts no run for a while. */
void scheduler_back_off(struct runner *runner, const char *cause);
/* Every TICK_MS. */
void scheduler_on_tick(struct runner *runner);

/* loading.c */
/* Finds the run among those in memory, or adds it. */
struct loaded_run *loading_begin(struct runner *runner, const char *id, const char *project);
/* Takes the next step toward LOAD_DONE. Returns false if the run is to be freed. */
bool loading_advance(struct loaded_run *run);
/* Every run in that state starts over. */
void loading_retry(struct runner *runner, enum load_state state);
/* For a run that has ended, and so can change nothing in its family. */
void loading_leave_family(struct loaded_run *run);
/* No job may be under way for it. Inputs that are owed an answer are abandoned. */
void loaded_run_free(struct loaded_run *run);

/* driver.c */
/* Makes the machine, for a run that has its record. */
void driver_open(struct loaded_run *run);
/* Feeds the run's inputs and acts on the results. Returns false if the run is to be freed. */
bool driver_turn(struct loaded_run *run);

/* commands.c */
/* Carries out every command that the machine has ready. */
/* Tells the machine what the model's request has cost so far. Any input may end that request. */
void commands_report_spending(struct loaded_run *run);
void commands_carry_out(struct loaded_run *run);
/* Stops the model, the preview, the sandbox and every call. */
void commands_stop_all(struct loaded_run *run);
void commands_ask_to_yield(struct loaded_run *run, int step);
void commands_pause_sandbox(struct loaded_run *run, bool paused);
/* With the inputs that have come from it. */
void commands_move_sandbox(struct loaded_run *to, struct loaded_run *from);

/* concurrency.c */
/* Whether the run cannot start until a commit has taken its key. */
bool concurrency_lacks_key(const struct loaded_run *run);
/* Whether it is to keep its slot while it tries. */
bool concurrency_keeps_slot(const struct loaded_run *run);
/* Around every commit, and within it once its events are stored. */
void concurrency_begin_commit(struct loaded_run *run);
int concurrency_store(struct db *db, struct loaded_run *run, struct error *err);
void concurrency_end_commit(struct loaded_run *run, bool stored);
/* In any other job that ends the run, and after it: passes its key on. */
int concurrency_find_ready(struct db *db, struct loaded_run *run, struct error *err);
void concurrency_queue_ready(struct loaded_run *run, bool stored);

/* keeping.c */
void keeping_note(struct loaded_run *run, struct kept kept);
/* Evicts those of the family, or with NULL all. */
void keeping_evict(struct runner *runner, const char *family);
/* Evicts the cheapest to do without, until the rest fit. */
void keeping_make_room(struct runner *runner);
/* Gives a new follow-up the sandbox of the turn before, if that is still there. */
void keeping_inherit(struct loaded_run *run);

/* disk_wait.c */
/* For an INPUT_BLOCKED. */
void disk_wait_begin(struct loaded_run *run, int64_t bytes);
/* Whether the run is not to have a slot, because of a commit or a file. */
bool disk_wait_holds_run(const struct loaded_run *run);
/* Pauses its sandbox from the start of such a wait until the run can take frames again. */
void disk_wait_pace_sandbox(struct loaded_run *run);
/* Ends the waits of the files that fit in `room`. */
void disk_wait_on_room(struct runner *runner, int64_t room);

/* handover.c */
void handover_start(struct runner *runner);
/* Whether the run is to give up its sandbox and leave memory, to go on later or elsewhere. */
bool handover_is_leaving(const struct loaded_run *run);
/* Whether its project is leaving and it cannot be read or stored, so is left as by a crash. */
bool handover_abandons(const struct loaded_run *run);

/* damaged.c */
/* In a write job: marks the run as failed and damaged. The journal is left as evidence. */
int damaged_run_store(struct db *db, void *run, struct error *err);
/* Once that is durable. */
void damaged_run_announce(struct loaded_run *run);

/* ledger.c */
/* Ends the run's last question. The answer to this one comes as an input. */
void ledger_begin(struct loaded_run *run, const struct ledger_question *question);
void ledger_release(struct loaded_run *run);
/* Wakes all who wait for a write in flight, to ask again. */
void ledger_wake_all(struct loaded_run *run);
/* Wakes those who wait for the writes that these events end. */
void ledger_on_committed(struct loaded_run *run, int64_t after, int64_t through);

/* large_results.c */
/* The answer comes as an input, unless it is abandoned. */
void large_results_read(struct loaded_run *run, struct json outlines);
void large_results_abandon(struct loaded_run *run);

/* sub_agents.c. The two that fill an input are safe off the loop. */
void sub_agents_fill_order(const struct loaded_run *parent, struct input *input);
void sub_agents_send_order(struct loaded_run *parent, struct input *input);
/* Has the run's report made and sent, if it has ended and that is durable. */
void sub_agents_report(struct loaded_run *run, const char *parent);
void sub_agents_fill_report(const struct loaded_run *run, struct input *input);
void sub_agents_send_report(struct loaded_run *run, struct input *input);
/* Tells the parent, in the project of `queue`, that the run cannot be made or read. */
void sub_agents_refuse(struct loaded_run *run, const char *parent,
                       const struct project_queue *queue, const struct error *why);

/* credentials/custody.c. These two are for the job that reads or makes a run. */
int custody_read(struct db *db, struct loaded_run *run, struct error *err);
/* Those of the request, over those that its key gave the `source`, which may be NULL. Every run
 * that a request derives from another gets its credentials here. */
int custody_derive(struct db *db, struct loaded_run *run, const struct record *source,
                   struct error *err);
/* Once the run has its record: takes those of its job. */
void custody_open(struct loaded_run *run);
const struct credentials *custody_of(const struct loaded_run *run);
/* Before a decision is fed. Safe off the loop. */
int custody_check_decision(struct input *input, struct error *err);
void custody_renew(struct loaded_run *run, const struct credentials *given);
/* Around a commit of events, and within it once they are stored. */
void custody_begin_commit(struct loaded_run *run);
int custody_store(struct db *db, const struct loaded_run *run, struct error *err);
void custody_end_commit(struct loaded_run *run, bool stored);
void custody_close_family(struct family *family);
/* Erases a batch of those whose retention has ended. */
void custody_erase_expired(struct runner *runner);

/* timers/calendar.c. These two are safe off the loop. */
int64_t driver_now(void *run);
int64_t calendar_now(void *run);
/* Before an input is fed. */
void calendar_catch_up(struct loaded_run *run);
/* From now on, the runs in memory hear of each jump. */
void calendar_watch(struct runner *runner);

/* timers/duties.c */
void duties_start(struct runner *runner);

/* timers/waking.c */
/* For one that may have runs to wake. */
void waking_add_project(struct runner *runner, const char *project);
/* The run's row now has this status, and this time to wake or 0. */
void waking_on_committed(struct loaded_run *run, enum run_status status, int64_t wake_at);
/* When its alarms next ring, the project's times are looked at from the first. */
void waking_rewind(struct runner *runner, const char *project);
/* For a project that is leaving. False while one of its runs is still being woken. */
bool waking_forget(struct runner *runner, const char *project);
/* Once no run is in memory. */
void waking_free(struct runner *runner);
