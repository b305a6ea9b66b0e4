/*
 * The server's one timer for what the database says is due. Each kind of such work has an alarm,
 * which is set for the first of its times, so nothing is read while nothing is due.
 *
 * Those times are the calendar's, and delays are not. So every alarm also rings when it is new, and
 * within CALENDAR_CHECK_MS of a jump of the calendar. All on the event loop.
 */
#pragma once

#include <stdint.h>

#define CALENDAR_CHECK_MS 500

struct alarm;
struct alarms;
struct environment;

/* Borrows the environment. */
struct alarms *alarms_new(const struct environment *env);
/* With every alarm that is left. */
void alarms_free(struct alarms *alarms);
/* For when a project has been taken, of whose times no alarm knows. */
void alarms_ring_all(struct alarms *alarms);

/* Once `ring` has been called, it is not called again before alarm_done(). */
struct alarm *alarm_new(struct alarms *alarms, void (*ring)(void *arg), void *arg);
/* Not from any alarm's `ring`. */
void alarm_free(struct alarm *alarm);
/* It rings after this delay, unless it is set to ring sooner. Never before this returns. */
void alarm_set(struct alarm *alarm, int64_t delay_ms);
/* The same, for a time of the calendar. */
void alarm_set_at(struct alarm *alarm, int64_t unix_ms);
void alarm_done(struct alarm *alarm);
