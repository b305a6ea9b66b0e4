/* Assertions for unit tests, and a seeded generator for property tests. A failed check aborts. */
#pragma once

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition)                                                            \
    do {                                                                            \
        if (!(condition)) {                                                         \
            fprintf(stderr, "%s:%d: failed: %s\n", __FILE__, __LINE__, #condition); \
            abort();                                                                \
        }                                                                           \
    } while (0)

#define CHECK_STR(got, want) check_str(__FILE__, __LINE__, got, want)

static inline void check_str(const char *file, int line, const char *got, const char *want)
{
    if (got && strcmp(got, want) == 0)
        return;
    fprintf(stderr, "%s:%d:\n   got: %s\nwanted: %s\n", file, line, got ? got : "(null)", want);
    abort();
}

/* A number below `bound`, from a 64-bit linear congruential sequence. */
static inline uint32_t draw(uint64_t *state, uint32_t bound)
{
    *state = *state * 6364136223846793005ULL + 1442695040888963407ULL;
    return (uint32_t)(*state >> 33) % bound;
}
