/* A local time here is what the clock on the wall shows, counted as if it were UTC's. */
#include "base/calendar/cron.h"

#include <sys/param.h>
#include <time.h>

#define DAY_MINUTES (24 * 60)
#define FRIDAY 5

static bool has(const struct cron *cron, enum cron_field field, int value)
{
    return cron->values[field] >> value & 1;
}

static int days_left_in_month(const struct tm *day)
{
    struct tm last = {.tm_year = day->tm_year, .tm_mon = day->tm_mon + 1, .tm_mday = 0};

    timegm(&last);
    return last.tm_mday - day->tm_mday;
}

static bool has_day(const struct cron *cron, const struct tm *day)
{
    int left = days_left_in_month(day), weekday = day->tm_wday;
    bool is_last_workday = weekday >= 1 && weekday <= FRIDAY && left <= (weekday == FRIDAY ? 2 : 0);
    bool by_date = has(cron, CRON_DAY, day->tm_mday) || (cron->last_day && !left) ||
                   (cron->last_workday && is_last_workday);
    bool by_weekday = has(cron, CRON_WEEKDAY, weekday) || (cron->weeks[weekday] & 1 && left < 7) ||
                      cron->weeks[weekday] >> (day->tm_mday + 6) / 7 & 1;

    return cron->is_starred[CRON_DAY] || cron->is_starred[CRON_WEEKDAY] ? by_date && by_weekday
                                                                        : by_date || by_weekday;
}

/* The first local time that matches, from `from` on and before `end`; or 0. */
static int64_t find_local(const struct cron *cron, int64_t from, int64_t end)
{
    for (int64_t midnight = from - from % DAY_SECONDS; midnight < end; midnight += DAY_SECONDS) {
        struct tm day = {0};
        gmtime_r(&(time_t){midnight}, &day);
        if (!has(cron, CRON_MONTH, day.tm_mon + 1)) {
            midnight += days_left_in_month(&day) * DAY_SECONDS;
            continue;
        }
        if (!has_day(cron, &day))
            continue;
        for (int minute = (int)(MAX(from - midnight, 0) + 59) / 60; minute < DAY_MINUTES;
             minute++) {
            int64_t local = midnight + (int64_t)minute * 60;
            if (has(cron, CRON_HOUR, minute / 60) && has(cron, CRON_MINUTE, minute % 60))
                return local < end ? local : 0;
        }
    }
    return 0;
}

/* Goes through the spans in which the zone's offset stays the same. It starts early enough to know
 * which local times have been shown already. */
int64_t cron_next(const struct cron *cron, const struct zone *zone, int64_t after)
{
    bool follows_clock = cron->is_starred[CRON_MINUTE] || cron->is_starred[CRON_HOUR];
    int64_t horizon = after + DAY_SECONDS * 366 * CRON_HORIZON_YEARS;
    int64_t start = after - 4 * DAY_SECONDS, shown = start + zone_offset(zone, start);

    for (int64_t end; start < horizon; start = end) {
        int64_t offset = zone_offset(zone, start), from = MAX(start, after + 1) + offset;
        end = MIN(zone_next_change(zone, start), horizon);
        if (!follows_clock && start > after && find_local(cron, MAX(shown, 1), start + offset))
            return start;
        int64_t local =
            find_local(cron, MAX(from, follows_clock ? 1 : MAX(shown, 1)), end + offset);
        if (local)
            return local - offset;
        shown = MAX(shown, end + offset);
    }
    return 0;
}
