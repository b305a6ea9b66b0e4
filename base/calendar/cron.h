/* Cron expressions of five fields, as docs/reference/runs/schedules.md describes. Times are Unix
 * seconds. */
#pragma once

#include "base/calendar/zone.h"

#define CRON_MAX_TEXT 1024
#define CRON_HORIZON_YEARS 50

enum cron_field {
    CRON_MINUTE,
    CRON_HOUR,
    CRON_DAY,
    CRON_MONTH,
    CRON_WEEKDAY,
    CRON_FIELD_COUNT,
};

struct cron {
    uint64_t values[CRON_FIELD_COUNT]; /* A bit for each. Sunday is 0. */
    bool is_starred[CRON_FIELD_COUNT]; /* The field begins with a star. */
    bool last_day, last_workday;       /* L and LW. */
    uint8_t weeks[7]; /* For each weekday, bit N for its Nth in a month, and bit 0 for its last. */
};

/* Fails with `invalid_field`, and a message that names the expression's field at fault. */
int cron_parse(const char *text, struct cron *cron, struct error *err);
/*
 * Its first time after `after`, which is not negative; or 0 if it has none within the horizon.
 *
 * Where clocks change, it does as Debian's cron. If the minute or the hour is starred, it follows
 * the clock. Otherwise a time that is repeated counts the first time, and those that are skipped
 * become the one moment of the change.
 */
int64_t cron_next(const struct cron *cron, const struct zone *zone, int64_t after);
