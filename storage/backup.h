/* A consistent copy of a data directory, which a server may be using. Blocks. */
#pragma once

#include "base/error.h"

#include <stdint.h>

struct backup_report {
    int64_t runs;
    int64_t unfinished; /* Of those runs. */
    int64_t blobs;
    int64_t missing; /* Blobs that the database names, and the data directory lacks. */
};

/* `target` must be absent or an empty directory. It appears whole and durable, or not at all. */
int backup_take(const char *directory, const char *target, struct backup_report *report,
                struct error *err);
