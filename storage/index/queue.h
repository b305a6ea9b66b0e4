/*
 * The queue as the database has it: which runs may take a slot, and who holds each concurrency key.
 *
 * A key is held by the runs that name it, have begun and have not ended: one run, and its
 * sub-agents. So whatever ends the last of them releases it in the same transaction, and neither a
 * holder nor a waiter costs memory. Every lookup of a key is a few probes of one index.
 */
#pragma once

#include "base/id.h"
#include "base/json/json.h"

struct db;

/* It only goes up. The numbers are stored. */
enum queue_stage {
    STAGE_DEFERRED, /* Until its start_at. */
    STAGE_DUE,
    STAGE_BEGUN, /* It has started, has taken its key, or is a sub-agent. */
};

/* What orders the runs of a project, with their ids. */
struct queue_place {
    int priority;
    enum queue_stage stage;
    int64_t due_at;
};

/* Whether run `a` goes before run `b`: by priority, then work that has begun, so that little is
 * ever half done, then by when each came due. */
bool queue_place_precedes(struct queue_place a, const char *a_id, struct queue_place b,
                          const char *b_id);

/* The holder of a key is given the priority of its most urgent waiter, if that is higher. */
typedef void ready_run_visitor(void *arg, const char *run, const char *project,
                               struct queue_place place);

/* Every run that needs a slot when the server starts. Reads no run that is deferred. */
int queue_index_find_all(struct db *db, int64_t now, ready_run_visitor *visit, void *arg,
                         struct error *err);
/* Of the runs that have the same key as this one, those that need a slot: its holders that are
 * queued, or if it is free the run that is next. None if the run has no key. */
int queue_index_find_for_key(struct db *db, const char *run, int64_t now, ready_run_visitor *visit,
                             void *arg, struct error *err);
/* Gives the run its key, if that is free and the run is next. Returns whether it holds it; or -1.
 */
int queue_index_take_key(struct db *db, const char *run, int64_t now, struct error *err);
/* For a run that waits for its key, the run that holds it, or that is next. Otherwise "". */
int queue_index_find_blocker(struct db *db, const char *run, int64_t now, char blocker[ID_SIZE],
                             struct error *err);
