/*
 * How runs ended: the failures that are still open, by cause, and each agent's totals by day.
 * A failure is a run with a cause (server/journal/cause.h) that is no replay, import, sub-agent's
 * run, or fork that may not write. It is open until a fork resolves it or someone dismisses it.
 */
#pragma once

#include "base/clock.h"
#include "server/journal/cause.h"

struct db;

/* What the index keeps of an ended run. */
struct run_result {
    char run[ID_SIZE], source[ID_SIZE]; /* The second is what it forks or replays, or "". */
    char cause[CAUSE_SIZE];
    bool replaceable, replaces, counted, failure;
    int64_t ended_at, cost, ms;
};

/* No I/O. */
struct run_result run_result_of(const struct record *record);
/* The run must be in `runs`, and in `imports` if it is imported. Also resolves the runs in whose
 * place it succeeded. */
int failures_add_result(struct db *db, const struct run_result *result, struct error *err);
/* Gives the run's cause if it is the only open failure with that cause, and otherwise "". */
int failures_find_new_cause(struct db *db, const char *run, char cause[CAUSE_SIZE],
                            struct error *err);
/* In all projects. */
int failures_count(struct db *db, int64_t *count, struct error *err);
/* Adds "cause", "resolved_by" and "dismissed" to the run that is being written. */
int failures_put_standing(struct db *db, const char *run, struct buf *out, struct error *err);

/* All but `project` may be NULL, 0 or absent. */
struct failure_filter {
    const char *project;
    const char *cause;
    const char *agent;
    struct time_span created;
    int64_t ended_by;     /* Leaves out runs that ended later. */
    struct json metadata; /* An object of strings, all of which must match. */
};

/* Returns 0 to go on, 1 to stop, or -1 to fail. Its texts are borrowed until it returns. */
typedef int failure_visitor(void *arg, const char *run, const char *cause, struct error *err);

/* The open failures that match: by cause, and within one, those that ended last first. */
int failures_visit(struct db *db, const struct failure_filter *filter, failure_visitor *visit,
                   void *arg, struct error *err);

struct failure_group {
    const char *cause;
    int64_t count;
    int64_t first_at, last_at; /* When the first and the last of them ended. */
};

typedef int group_visitor(void *arg, const struct failure_group *group, struct error *err);

/* Largest first, after the first `skip`. The visitor may call failures_visit(). */
int failures_visit_groups(struct db *db, const struct failure_filter *filter, int skip,
                          group_visitor *visit, void *arg, struct error *err);

struct dismissal {
    const char *author, *note;
    int64_t at;
    int64_t most;                 /* How many runs to dismiss at most. */
    int64_t dismissed, remaining; /* Filled in. */
};

int failures_dismiss(struct db *db, const struct failure_filter *filter,
                     struct dismissal *dismissal, struct error *err);

struct agent_day {
    const char *agent; /* "" for the runs of no stored agent. */
    int64_t day;       /* Since 1970, in UTC. */
    int64_t runs, failures;
    double cost_usd, ms;
};

typedef void agent_day_visitor(void *arg, const struct agent_day *day);

/* From `first_day` on, for the `most` agents with the most runs since: by agent, busiest first. */
int failures_visit_days(struct db *db, const char *project, int64_t first_day, int most,
                        agent_day_visitor *visit, void *arg, struct error *err);
