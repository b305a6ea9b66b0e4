/* How long to wait before asking a provider again. */
#pragma once

#include <stdint.h>

/* A provider that asks for a longer wait is given up on. */
#define RETRY_LONGEST_WAIT_MS 120000

/* The wait that the headers retry-after-ms and Retry-After ask for, or -1. Either may be NULL. */
int64_t retry_asked_ms(const char *after_ms, const char *after, int64_t now_unix_ms);
/* The wait that Google's RetryInfo asks for in an error's body, however that is wrapped; or 0. */
int64_t retry_stated_ms(const char *body);
/* The wait when `retries` have been made: from 0.5 s doubling to 8 s, less up to a quarter. */
int64_t retry_backoff_ms(int retries);
