/* The flags that choose among open failures. */
#pragma once

#include "base/buf.h"
#include "cli/args.h"

/* All but --cause, which each command describes in its own words. */
extern const struct flag failure_filter_flags[];

/* Writes the flags both as parameters at the end of `path`, and as a request's "filter". */
int put_failure_filter(const struct args *args, struct buf *path, struct buf *filter,
                       struct error *err);
