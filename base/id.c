#include "base/id.h"

#include "base/clock.h"
#include "base/crypto.h"

#include <pthread.h>
#include <stdio.h>
#include <string.h>

#define TIME_DIGITS 13
#define DIGITS 26
#define COUNTER_BITS 15

static const char alphabet[] = "0123456789abcdefghjkmnpqrstvwxyz";

/* Milliseconds, above a counter that orders the ids of one millisecond. */
static uint64_t next_stamp(void)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static uint64_t last;
    uint64_t stamp = (uint64_t)clock_unix_ms() << COUNTER_BITS;

    pthread_mutex_lock(&lock);
    last = stamp = stamp > last ? stamp : last + 1;
    pthread_mutex_unlock(&lock);
    return stamp;
}

void id_new(const char *prefix, char out[ID_SIZE])
{
    unsigned char noise[DIGITS];
    char digits[DIGITS + 1] = "";
    uint64_t stamp = next_stamp();

    random_bytes(noise, sizeof(noise));
    for (int i = 0; i < DIGITS; i++)
        digits[i] =
            alphabet[(i < TIME_DIGITS ? stamp >> 5 * (TIME_DIGITS - 1 - i) : noise[i]) & 31];
    snprintf(out, ID_SIZE, "%s_%s", prefix, digits);
}

bool id_valid(const char *prefix, const char *id)
{
    size_t len = strlen(prefix);

    return strncmp(id, prefix, len) == 0 && id[len] == '_' &&
           strspn(id + len + 1, alphabet) == DIGITS && !id[len + 1 + DIGITS];
}

int64_t id_time(const char *id)
{
    const char *digits = id + strlen(id) - DIGITS;
    int64_t time = 0;

    for (int i = 0; i < TIME_DIGITS - COUNTER_BITS / 5; i++)
        time = time * 32 + (strchrnul(alphabet, digits[i]) - alphabet);
    return time;
}
