/* Runs that have ended, as view_run() last gave them, in a fixed amount of memory. An entry holds
 * only for the store_revision() at which it was read, so none does where the store is shared. All
 * on the event loop. */
#pragma once

#include "base/buf.h"

#include <stdbool.h>
#include <stdint.h>

struct run_cache;

struct run_cache *run_cache_new(void);
/* Accepts NULL. */
void run_cache_free(struct run_cache *cache);

/* `revision` was taken before the run was read. May forget another run, or not keep this one. */
void run_cache_put(struct run_cache *cache, int64_t revision, const char *project, const char *id,
                   const struct buf *run);
/* Appends the run, if it is there. `revision` is the store's now. */
bool run_cache_get(const struct run_cache *cache, int64_t revision, const char *project,
                   const char *id, struct buf *out);
