/*
 * What this folder's files share:
 *   timetable.c   a definition's times, and which of them are due
 *   definition.c  checking a request, and the body of each run
 *   changes.c     storing, pausing, resuming and deleting
 *   firing.c      making runs
 *   view.c        schedules as the API shows them
 * Times are Unix milliseconds.
 */
#pragma once

#include "base/calendar/cron.h"
#include "server/egress/credentials.h"
#include "server/jobs/schedules/schedules.h"
#include "server/jobs/schedules/view.h"
#include "storage/jobs/schedules.h"

struct schedules {
    struct schedules_parts parts; /* Its `runner` is NULL once the owner has let go. */
    struct alarm *alarm;
    int holders; /* The owner, the pass and each request. */
};

/* firing.c */
void schedules_release(struct schedules *schedules);

/* timetable.c. Safe on any thread but the loop, since a zone is read from a file. */
struct timetable {
    struct cron cron;
    struct zone *zone;
};

#define scoped_timetable __attribute__((cleanup(timetable_free)))
/* Errors name the field. */
int timetable_load(struct json definition, struct timetable *timetable, struct error *err);
int timetable_of(const struct schedule_row *row, struct timetable *timetable, struct error *err);
void timetable_free(struct timetable *timetable);
/* Or 0. */
int64_t timetable_next(const struct timetable *timetable, int64_t after);

/* What to do with the times up to now. Each member may be 0. */
struct due_times {
    int64_t first_missed, last_missed;
    int64_t to_run; /* It comes after those. */
    int64_t next;   /* The first time after all of these. It may be due too. */
};

/* `missed` is the definition's. */
struct due_times timetable_due(const struct timetable *timetable, struct json missed,
                               int64_t handled_at, int64_t now);

/* definition.c. Likewise. */
/* Writes the definition of the schedule `query->run`, with its defaults, from `query->body`. */
int definition_read(struct db *db, const struct view_query *query, struct buf *definition,
                    struct credentials **credentials, struct error *err);
/* Writes the request for its run of that time. `credentials` may be NULL. */
void definition_write_run(struct buf *body, const char *name, struct json definition,
                          const struct zone *zone, int64_t at,
                          const struct credentials *credentials);

/* view.c */
/* Fails with `key_revoked` if the schedule's author has been. */
int schedule_check_key(const struct schedule_row *row, struct error *err);
void schedule_put_error(struct buf *out, const char *key, const struct error *err);
