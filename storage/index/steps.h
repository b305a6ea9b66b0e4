/* The index of steps and calls, by which one is read without the rest of its run. */
#pragma once

#include "server/journal/record.h"

struct db;
struct step_rows;

/* What the events numbered above `after` add to the index. Borrows their data. No I/O. */
struct step_rows *step_rows_new(const struct record *record, int64_t after);
int step_rows_store(struct db *db, const char *run, const struct step_rows *rows,
                    struct error *err);
/* Whether the index has the rows of a whole run, and no others; or -1. */
int step_rows_agree(struct db *db, const char *run, const struct step_rows *rows,
                    struct error *err);
void step_rows_free(struct step_rows *rows);
/* Indexes the runs in the table `unindexed`, outlines included, in transactions of its own. One
 * whose journal is damaged stays there. */
int steps_build_index(struct db *db, struct error *err);
/* The same for one project, within a job. */
int steps_index_project(struct db *db, const char *project, struct error *err);

struct run_size {
    int64_t events;   /* In its own journal. */
    int steps, calls; /* With those of its earlier turns, which all that follows reads too. */
    bool is_short;    /* Reading all of those journals costs little. */
};

/* Call before what follows. Fails with `journal_damaged` if the run could not be indexed. */
int steps_measure(struct db *db, const char *run, struct run_size *size, struct error *err);
/* The same, and checks the whole journal if it is short. Fails with `not_found` too. */
int steps_open(struct db *db, const char *run, struct run_size *size, struct error *err);

/* A step or a call as the fold would give it, but from outlines (see outlines.h), and without the
 * step's clock. Of a call's step there is only the number. `{0}` before use. */
struct run_part {
    struct step step;
    struct call call;
    bool sent;         /* Whether the step sent a write. */
    struct call *used; /* Each pair of a `target` and a `status` that the step's calls have. */
    int used_count;
    char **texts; /* What the slices point into. */
    int text_count;
};

#define scoped_part __attribute__((cleanup(run_part_free)))
void run_part_free(struct run_part *part);

/* These two fail with `not_found`. */
int steps_read(struct db *db, const char *run, int number, struct run_part *part,
               struct error *err);
int steps_read_call(struct db *db, const char *run, int number, struct run_part *part,
                    struct error *err);
/* Adds `used` to a step that has been read. */
int steps_read_used(struct db *db, const char *run, struct run_part *part, struct error *err);

/* The first step above `*number` that holds an artifact beyond the first `*skip` from there on.
 * Takes those of the steps that it passes from `*skip`. Returns whether there is one; or -1. */
int steps_next_with_artifacts(struct db *db, const char *run, int *number, int *skip,
                              struct error *err);

struct reuse {
    int calls;         /* That the record of a done write answered. */
    int others_writes; /* Of those writes, the ones that another run made. */
};

int steps_count_reuse(struct db *db, const char *run, struct reuse *reuse, struct error *err);
