/* Schedules, and what became of their times. One that is not there fails with `not_found`. */
#pragma once

#include "base/id.h"
#include "base/json/json.h"

#define MAX_SCHEDULES 1000 /* Of a project. */
#define SCHEDULE_HISTORY 100

struct db;

/* When read, it is borrowed until the visitor returns. Times are Unix milliseconds. */
struct schedule_row {
    const char *project, *name, *author;
    struct json definition; /* Absent if it is damaged. */
    int64_t handled_at;     /* No time up to this one is to have another run. */
    int64_t created_at, updated_at, revision;
    const char *paused_by;      /* Or "". */
    const char *unfinished_run; /* Its latest, if that has not ended; or "". */
    bool is_revoked;            /* Its author's key is. */
    struct json error;
};

/* Returns 0 to go on, 1 to stop, or -1 to fail. */
typedef int schedule_visitor(void *arg, const struct schedule_row *row, struct error *err);

int schedules_get(struct db *db, const char *project, const char *name, schedule_visitor *visit,
                  void *arg, struct error *err);
int schedules_check_project(struct db *db, const char *project, const char *name,
                            struct error *err);
/* By name, after `after`, which may be NULL. */
int schedules_list(struct db *db, const char *project, const char *after, schedule_visitor *visit,
                   void *arg, struct error *err);
/* A batch of those that are due, in which projects take turns. */
int schedules_due(struct db *db, int64_t now, schedule_visitor *visit, void *arg,
                  struct error *err);
/* When the first is due, or INT64_MAX. */
int schedules_first_due(struct db *db, int64_t *due_at, struct error *err);
/* How many are not paused, and have an error or a revoked key; or -1. With NULL, of all projects.
 */
int64_t schedules_count_failing(struct db *db, const char *project, struct error *err);

/* Adds or replaces one, which is due at once. Takes the row's first five members, and keeps the
 * uploads that its run names. Fails with `too_many_schedules`. */
int schedules_put(struct db *db, const struct schedule_row *row, int64_t now, struct error *err);
/* Pauses it in that name; or with NULL resumes it, from `now` on. Doing so again changes nothing.
 */
int schedules_set_paused(struct db *db, const char *project, const char *name, const char *by,
                         int64_t now, struct error *err);
int schedules_delete(struct db *db, const char *project, const char *name, struct error *err);
/* The name of its row in storage/credentials/rows.h, which goes with it or with its author's key.
 * The caller frees it. */
char *schedule_credentials_row(const char *project, const char *name);

/* For the rest, the caller has found the schedule in the same transaction. */

struct schedule_entry {
    int64_t at, through;
    const char *outcome;
    const char *run, *asker; /* Each may be NULL. */
    struct json error;
};

/* Adds to its history. The entry's run becomes its latest, and its error the schedule's. */
int schedules_note(struct db *db, const char *project, const char *name,
                   const struct schedule_entry *entry, struct error *err);
/* With a `due_at` of 0 it is never due again. Keeps its error, unless there is another. */
int schedules_advance(struct db *db, const char *project, const char *name, int64_t handled_at,
                      int64_t due_at, struct json error, struct error *err);
/* Up to `most` entries, newest first. */
int schedules_history(struct db *db, const char *project, const char *name, int most,
                      void (*visit)(void *arg, const struct schedule_entry *entry), void *arg,
                      struct error *err);
