#include "base/calendar/zone_rule.h"

#include "base/calendar/zone.h"

#include <ctype.h>
#include <string.h>
#include <time.h>

#define HOUR 3600

static bool take(const char **at, char wanted)
{
    if (**at != wanted)
        return false;
    ++*at;
    return true;
}

static bool take_number(const char **at, int min, int max, int *number)
{
    if (!isdigit((unsigned char)**at))
        return false;
    for (*number = 0; isdigit((unsigned char)**at) && *number <= max; ++*at)
        *number = *number * 10 + (**at - '0');
    return *number >= min && *number <= max;
}

static bool take_name(const char **at)
{
    const char *start = *at;

    if (take(at, '<')) {
        *at += strcspn(*at, ">");
        return take(at, '>');
    }
    while (isalpha((unsigned char)**at))
        ++*at;
    return *at > start;
}

static bool take_time(const char **at, int max_hours, int *total)
{
    bool is_negative = !take(at, '+') && take(at, '-');
    int hours = 0, minutes = 0, seconds = 0;

    if (!take_number(at, 0, max_hours, &hours) ||
        (take(at, ':') && !take_number(at, 0, 59, &minutes)) ||
        (take(at, ':') && !take_number(at, 0, 59, &seconds)))
        return false;
    *total = (hours * HOUR + minutes * 60 + seconds) * (is_negative ? -1 : 1);
    return true;
}

/* POSIX counts westward. */
static bool take_offset(const char **at, int *offset)
{
    bool taken = take_time(at, 24, offset);

    *offset = -*offset;
    return taken;
}

static bool take_day(const char **at, struct zone_rule_date *date)
{
    if (take(at, 'M')) {
        date->form = 'M';
        return take_number(at, 1, 12, &date->month) && take(at, '.') &&
               take_number(at, 1, 5, &date->week) && take(at, '.') &&
               take_number(at, 0, 6, &date->day);
    }
    date->form = take(at, 'J') ? 'J' : 0;
    return take_number(at, date->form == 'J', 365, &date->day);
}

static bool take_date(const char **at, struct zone_rule_date *date)
{
    date->seconds = 2 * HOUR;
    return take(at, ',') && take_day(at, date) &&
           (!take(at, '/') || take_time(at, 167, &date->seconds));
}

bool zone_rule_parse(const char *text, struct zone_rule *rule)
{
    *rule = (struct zone_rule){0};
    if (!take_name(&text) || !take_offset(&text, &rule->standard))
        return false;
    if (!*text)
        return true;
    rule->has_daylight = true;
    rule->daylight = rule->standard + HOUR;
    return take_name(&text) && (*text == ',' || take_offset(&text, &rule->daylight)) &&
           take_date(&text, &rule->start) && take_date(&text, &rule->end) && !*text;
}

/* As if the zone were UTC. `year` counts from 1900. */
static int64_t local_time(const struct zone_rule_date *date, int year)
{
    struct tm day = {.tm_year = year, .tm_mday = date->day + 1};

    if (date->form == 'J') {
        bool is_from_march = date->day > 59;
        day.tm_mon = is_from_march ? 2 : 0;
        day.tm_mday = date->day - (is_from_march ? 59 : 0);
    } else if (date->form == 'M') {
        /* The week's first day. The last week is the seven days before the next month. */
        day.tm_mon = date->month - (date->week < 5);
        day.tm_mday = date->week < 5 ? 7 * date->week - 6 : -6;
    }
    int64_t midnight = timegm(&day);
    int days_on = date->form == 'M' ? (date->day - day.tm_wday + 7) % 7 : 0;
    return midnight + days_on * DAY_SECONDS + date->seconds;
}

int zone_rule_offset(const struct zone_rule *rule, int64_t time, int64_t *until)
{
    int64_t since = INT64_MIN;
    int offset = rule->standard;
    struct tm utc = {0};

    *until = INT64_MAX;
    gmtime_r(&(time_t){time}, &utc);
    for (int year = utc.tm_year - 1; rule->has_daylight && year <= utc.tm_year + 1; year++) {
        const int64_t changes[] = {local_time(&rule->start, year) - rule->standard,
                                   local_time(&rule->end, year) - rule->daylight};
        for (int i = 0; i < 2; i++) {
            if (changes[i] > time && changes[i] < *until)
                *until = changes[i];
            if (changes[i] <= time && changes[i] >= since) {
                since = changes[i];
                offset = i == 0 ? rule->daylight : rule->standard;
            }
        }
    }
    return offset;
}
