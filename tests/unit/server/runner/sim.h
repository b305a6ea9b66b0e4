/*
 * The real runner's whole surroundings, in memory and driven by a seed. sim_store.c is the database
 * and the clock; sim_services.c the model, the tools and the sandboxes. Each action does one thing
 * that could happen next, chosen at random, and says whether there was one.
 */
#pragma once

#include "server/runner/environment.h"
#include "server/runner/runner.h"
#include "tests/unit/server/runner/sim_mail.h"
#include "tests/unit/server/runner/sim_worker.h"

#include <sys/queue.h>

#define SIM_TASKS 8
#define SIM_SANDBOX "{\"backend\":\"simulated\",\"python\":\"3\",\"limits\":{}}"

/* A task, whose text is its number, and the tool's own books for it. */
struct sim_task {
    struct sim_program program;
    bool poisoned;          /* Its sandbox describes itself in a way that no event can hold. */
    char run[ID_SIZE];      /* Once it has asked for a sandbox. */
    int writes[SIM_WRITES]; /* How often each took place. */
    char keys[SIM_WRITES][ID_SIZE]; /* Under which effect id. */
    struct sim_mail mail;
};

/* A job, a timer, or a request to a service. */
struct sim_item {
    TAILQ_ENTRY(sim_item) link;
    struct sim *sim;
    struct sim_list *list;
};

struct sim_list {
    TAILQ_HEAD(, sim_item) items;
    uint32_t count;
};

struct sim {
    uint64_t seed;
    int64_t now;
    struct db *db;
    struct environment environment;
    struct sim_task tasks[SIM_TASKS];
    struct sim_list jobs, timers, replies, calls, sandboxes, previews;
    bool in_callback; /* One that is not a timer's, in which the runner may only queue. */

    /* Faults. The first two are spells, and the rest happen now and then while `unlucky`. */
    bool disk_full, scarce, unlucky;
    bool dead; /* The process has crashed, and is only being freed. */
    struct sim_counts {
        int failed_commits, failed_reads, off_loop, refused_starts, lost_sandboxes, outages;
    } * counts;
};

#define CALL_BACK(sim, call)        \
    do {                            \
        (sim)->in_callback = true;  \
        (call);                     \
        (sim)->in_callback = false; \
    } while (0)

uint32_t sim_chance(struct sim *sim, uint32_t bound);
/* A zeroed item of `size` bytes, which starts with a struct sim_item. */
void *sim_add(struct sim *sim, struct sim_list *list, size_t size);
void sim_remove(void *item);
/* NULL if the list is empty. */
void *sim_pick(struct sim *sim, struct sim_list *list);

/* Makes an empty database, and fills in the environment. */
void sim_open(struct sim *sim);
void sim_open_services(struct sim *sim);
void sim_close(struct sim *sim);

typedef bool sim_action(struct sim *sim);
sim_action sim_advance_job, sim_fire_timer;
sim_action sim_reply, sim_answer_call, sim_run_worker, sim_answer_preview;
/* Moves the clock to the next timer. */
void sim_wait(struct sim *sim);

/* What the tool answers to the call with that name. */
int sim_result(int name);
