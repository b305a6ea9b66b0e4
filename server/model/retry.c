#include "server/model/retry.h"

#include "base/crypto.h"

#include <curl/curl.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#define FIRST_BACKOFF_MS 500
#define DOUBLINGS 4

static int64_t parse_wait(const char *text, double unit_ms)
{
    char *end;

    if (!text)
        return -1;
    double ms = strtod(text, &end) * unit_ms;
    return end != text && !*end && ms >= 0 ? (int64_t)ceil(fmin(ms, 1e12)) : -1;
}

int64_t retry_asked_ms(const char *after_ms, const char *after, int64_t now_unix_ms)
{
    int64_t wait = parse_wait(after_ms, 1);

    if (wait < 0)
        wait = parse_wait(after, 1000);
    if (wait >= 0 || !after)
        return wait;
    /* A date in the past may only mean that the clocks differ, so it is ignored. */
    wait = (int64_t)curl_getdate(after, NULL) * 1000 - now_unix_ms;
    return wait < 0 ? -1 : wait;
}

int64_t retry_stated_ms(const char *body)
{
    static const char key[] = "retryDelay";
    const char *at = strstr(body, key);
    char *end;

    if (!at)
        return 0;
    at += strlen(key);
    double seconds = strtod(at + strspn(at, "\\\"': "), &end);
    return *end == 's' && seconds > 0 ? (int64_t)ceil(fmin(seconds * 1000, 1e12)) : 0;
}

int64_t retry_backoff_ms(int retries)
{
    int64_t full = (int64_t)FIRST_BACKOFF_MS << (retries < DOUBLINGS ? retries : DOUBLINGS);
    uint32_t jitter;

    random_bytes(&jitter, sizeof(jitter));
    return full - jitter % (full / 4 + 1);
}
