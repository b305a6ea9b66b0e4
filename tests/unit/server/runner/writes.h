/*
 * The simulation of writes: programs that state the effects they intend, a model and code that
 * retry in every way, a service that fails, and people who decide from its record. The real runner,
 * guard and ledger are between them, and nothing here uses their idea of when two writes are the
 * same.
 */
#pragma once

#include "tests/unit/server/runner/sim.h"

#define ORDERS 10
#define THREADS 2
#define ACTIONS 3
#define PARTS 3
#define TURNS 2
#define MAX_SENDS 256

enum fault {
    FAULT_REFUSAL,
    FAULT_5XX_BEFORE, /* The service's work. */
    FAULT_5XX_AFTER,
    FAULT_HANG_UP_BEFORE,
    FAULT_HANG_UP_AFTER,
    FAULT_SLOW_REPLY,
    FAULT_CRASH,
    FAULT_DATABASE,
    FAULT_LOST_SANDBOX,
    FAULT_KILLED_STEP,
    FAULT_TYPO,
    FAULT_MODEL_ERROR,
    FAULT_CANCEL,
    FAULT_REWORDING, /* Only ever with others, which cause the retries. */
    FAULT_COUNT,
};

/* A tool or a host. */
struct place {
    const char *target;
    bool is_host;
    int64_t keeps_keys_ms;
    bool declared;   /* Its `identity` is the order. */
    bool shared;     /* By the project. */
    bool own_errors; /* It reports a 500 in its reply, as an MCP tool does. */
};

#define PLACES 9
#define HOUR_MS 3600000
extern const struct place places[PLACES];

/* Every write names an order. Its other words are a note and, to a host, a header. */
struct order {
    const struct place *place;
    int amount;
    int intended; /* How many effects the turn means it to have. */

    /* The service's record. */
    int effects; /* In this turn. */
    bool ever;
    int note, header; /* Of the last. */
    bool approved;    /* A person has let a write of it go. */
};

/* What code does when a call fails. */
enum habit {
    RAISES,
    RETRIES,
    TIMES_OUT, /* Also retries when the reply is late. */
    INSISTS,   /* Retries without limit. */
};

struct action {
    enum {
        NO_ACTION,
        WRITE,
        DELEGATE
    } kind;
    int number; /* Of the order, or of the sub-agent's task. */
    enum habit habit;
    bool sets_key, changes_header;
    bool shares_key; /* By mistake, with the other writes of its step. */
};

/* What the model means to do in one step. It writes the step again until that succeeds. */
struct part {
    struct action threads[THREADS][ACTIONS + 1];
};

struct task {
    int part_count;
    struct part parts[PARTS + 1];
};

enum {
    TASK_MAIN,
    TASK_HELPER,
    TASK_INNER_HELPER,
    TASK_STRANGER, /* Another family's, which orders the same from the shared place. */
    TASKS,
};

/* A step's code is these numbers. */
struct code {
    int turn, task, part;
    int typo;     /* The first thread raises after that many actions; or -1. */
    int reworded; /* A bit for each order. */
    int dropped;  /* Likewise: the model knows that it is done. */
    int fickle;   /* The code changes its note after each error. */
};

/* What a write says. */
struct words {
    int order, note, header;
};

struct send {
    struct words words;
    char *key, *effect_id, *bytes;
    int64_t worked_at; /* Or 0. */
};

/* Takes a task to success, by forks and follow-ups if it must. */
struct client {
    int task;
    bool satisfied, has_forked;
    int spare_forks; /* Of a run that has succeeded. */
    runner_action *command;
    char source[ID_SIZE];
    struct buf body;
    int run_count;
    struct attempt {
        struct world *world;
        int serial;
        bool asking;
        char run[ID_SIZE];
    } runs[2];
};

struct world {
    struct sim sim;
    struct runner *runner;
    unsigned faults; /* A bit for each that may strike. */
    int faults_left;
    /* Nothing guards against other words in a fork that may write freely, so they are not used. */
    bool may_reword;

    int turn, turns;
    struct order orders[ORDERS];
    struct task tasks[TURNS][TASKS];
    bool repeated[TURNS][ORDERS]; /* On purpose, and so always in the same words. */
    struct send sends[MAX_SENDS];
    int send_count;

    struct client clients[2];
    int serial;
    bool has_waits, has_endings; /* There is news for the operator, or for the clients. */
    bool operator_is_slow; /* Decides one wait at a time, and only when the database is idle. */
    int doubts, approvals;
};

/* What the schedules have covered, by name. */
void writes_count(const char *what);
/* Whether the fault happens now, at one in `odds`. */
bool writes_strikes(struct world *world, enum fault fault, uint32_t odds);

/* writes_program.c */
void writes_choose_orders(struct world *world);
/* Makes the turn's tasks, and says what they intend. */
void writes_plan_turn(struct world *world);
struct code writes_read_code(const char *text);
extern const struct runner_model writes_model;
sim_action writes_reply;

/* writes_worker.c */
void writes_use_worker(struct runner_sandbox *sandbox);
sim_action writes_run_worker;
/* When code next gives up waiting; or INT64_MAX. */
int64_t writes_next_timeout(const struct sim *sim);

/* writes_service.c */
void writes_put_request(struct buf *out, const struct world *world, struct words words,
                        const char *key);
struct words writes_read_request(struct json arguments);
/* Whether the service did the work of a request under that key. */
bool writes_took_place(const struct world *world, const char *key, struct words words);
extern const struct runner_tools writes_tools;
sim_action writes_serve;
/* When a slow reply is next due; or INT64_MAX. */
int64_t writes_next_reply(const struct sim *sim);

/* writes_people.c */
void writes_begin_turn(struct world *world);
sim_action writes_act_as_client, writes_act_as_operator;
/* Counts a wait, which must not be for nothing. */
void writes_check_wait(struct world *world, const struct record *record, struct json wait);
