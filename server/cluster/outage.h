/* Failures that only say that the database is away, or that a project has moved. The cluster logs
 * those once, so that no job has to. */
#pragma once

#include "base/error.h"
#include "base/log.h"

#include <string.h>

static inline bool error_is_outage(const struct error *err)
{
    return err->kind == ERR_UNAVAILABLE &&
           (strcmp(err->code, "database_unavailable") == 0 || strcmp(err->code, "deposed") == 0 ||
            strcmp(err->code, "not_held") == 0);
}

/* As log_error(), for a job that failed with `err` and will be tried again. */
#define log_failure(err, ...)       \
    do {                            \
        if (error_is_outage(err))   \
            log_debug(__VA_ARGS__); \
        else                        \
            log_error(__VA_ARGS__); \
    } while (0)
