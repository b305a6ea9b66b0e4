#include "base/clock.h"

#include <ctype.h>
#include <stdio.h>
#include <time.h>

static int64_t read_ms(clockid_t clock)
{
    struct timespec now;

    clock_gettime(clock, &now);
    return (int64_t)now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

int64_t clock_unix_ms(void)
{
    return read_ms(CLOCK_REALTIME);
}

int64_t clock_monotonic_ms(void)
{
    return read_ms(CLOCK_MONOTONIC);
}

char *clock_format(int64_t unix_ms, char out[TIME_TEXT_SIZE])
{
    time_t seconds = unix_ms / 1000;
    struct tm utc = {0};

    gmtime_r(&seconds, &utc);
    size_t len = strftime(out, TIME_TEXT_SIZE, "%Y-%m-%dT%H:%M:%S", &utc);
    snprintf(out + len, TIME_TEXT_SIZE - len, ".%03dZ", (int)(unix_ms % 1000));
    return out;
}

struct timeval clock_timeval(int64_t ms)
{
    return ms > 0 ? (struct timeval){ms / 1000, ms % 1000 * 1000} : (struct timeval){0};
}

bool clock_parse(const char *text, int64_t *unix_ms)
{
    struct tm time = {0}, zone = {0};
    const char *at = strptime(text, "%Y-%m-%dT%H:%M:%S", &time);
    int day = time.tm_mday, ms = 0;

    if (at && at[0] == '.' && isdigit((unsigned char)at[1]))
        for (int worth = 100; isdigit((unsigned char)*++at); worth /= 10)
            ms += (*at - '0') * worth;
    at = at ? strptime(at, "%z", &zone) : NULL;
    if (!at || *at)
        return false;
    *unix_ms = ((int64_t)timegm(&time) - zone.tm_gmtoff) * 1000 + ms;
    return time.tm_mday == day; /* timegm() turns the 30th of February into a day in March. */
}
