/* Time, in milliseconds. */
#pragma once

#include <stdint.h>
#include <sys/time.h>

#define TIME_TEXT_SIZE 40

int64_t clock_unix_ms(void);
int64_t clock_monotonic_ms(void);
/* RFC 3339 in UTC. Returns `out`. */
char *clock_format(int64_t unix_ms, char out[TIME_TEXT_SIZE]);
/* A delay as libevent takes it; a negative one becomes zero. */
struct timeval clock_timeval(int64_t ms);
