/* The index of conversations, by which a run's earlier steps, calls and events are found in the
 * turns that store them. See server/journal/turns.h. */
#pragma once

#include "server/journal/record.h"

struct db;
struct turn_rows;

/* NULL for a record that refers to no turn, which the next three take too. No I/O. */
struct turn_rows *turn_rows_new(const struct record *record);
int turn_rows_store(struct db *db, const char *run, const struct turn_rows *rows,
                    struct error *err);
/* Whether the index has just those rows; or -1. */
int turn_rows_agree(struct db *db, const char *run, const struct turn_rows *rows,
                    struct error *err);
void turn_rows_free(struct turn_rows *rows);

/* What the run has from earlier turns, without `count` and `ranges`. */
int turns_get(struct db *db, const char *run, struct earlier_turns *earlier, struct error *err);

enum turn_item {
    TURN_STEP,
    TURN_CALL,
    TURN_EVENT, /* Counted among the earlier turns' events alone. */
};

struct turn {
    char run[ID_SIZE];  /* The run that stores the item. */
    char next[ID_SIZE]; /* The turn after it, or "" if the item is not an earlier turn's. */
    int last_step;      /* Of that earlier turn. */
};

/* Finds where a run's item is stored, in a few reads however many turns there are. Fails with
 * `journal_damaged` if that is an earlier turn, and not as the next one names it. */
int turns_find(struct db *db, const char *run, enum turn_item item, int64_t number,
               struct turn *turn, struct error *err);
/* The same for an event, with those that follow it both in its turn and in the run. */
int turns_find_events(struct db *db, const char *run, int64_t number, struct turn *turn,
                      struct event_range *range, struct error *err);

/* Begins a query with a table `turns (run)`: the run ?1, and then the turns before it. */
#define WITH_TURNS "WITH RECURSIVE turns (run) AS (" LAST_TURN " UNION " TURN_BEFORE ") "
#define LAST_TURN DIALECT("SELECT ?1", "SELECT ?1 COLLATE \"C\"")
#define TURN_BEFORE "SELECT earlier FROM turns" LOOK_UP("run_turns", "link", "link.run = turns.run")
