/* Failures that only say that the database is away, or that a project has moved. The cluster logs
 * those once, so that no job has to. */
#pragma once

#include "base/error.h"
#include "base/log.h"

static inline bool error_is_outage(const struct error *err)
{
    return err->kind == ERR_UNAVAILABLE && error_is_ours(err);
}

/* As log_error(), for work that failed with `err`. */
#define log_failure(err, ...) (error_is_outage(err) ? (void)0 : log_error(__VA_ARGS__))
