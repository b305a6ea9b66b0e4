/* Time, in milliseconds. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/time.h>

#define TIME_TEXT_SIZE 40

/* The times strictly between two; `{0}` is all of them. */
struct time_span {
    int64_t after, before;
    bool set;
};

int64_t clock_unix_ms(void);
int64_t clock_monotonic_ms(void);
/* RFC 3339 in UTC. Returns `out`. */
char *clock_format(int64_t unix_ms, char out[TIME_TEXT_SIZE]);
/* Reads RFC 3339 with any offset. Digits past the millisecond are dropped. */
bool clock_parse(const char *text, int64_t *unix_ms);
/* A delay as libevent takes it; a negative one becomes zero. */
struct timeval clock_timeval(int64_t ms);
