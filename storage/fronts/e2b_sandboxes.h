/* What E2B's sandboxes have beside their runs: a template, a timeout and a pause. */
#pragma once

#include "base/error.h"
#include "base/id.h"

struct db;

#define E2B_TEMPLATE_SIZE 128

struct e2b_sandbox {
    char run[ID_SIZE];
    char project[NAME_SIZE];
    char template[E2B_TEMPLATE_SIZE];
    char author[NAME_SIZE];
    int64_t ends_at;
    bool paused, auto_pause;
};

/* Returns 0 to go on, 1 to stop, or -1 to fail. */
typedef int e2b_sandbox_visitor(void *arg, const struct e2b_sandbox *sandbox, struct error *err);

/* Adds or replaces. */
int e2b_sandboxes_put(struct db *db, const struct e2b_sandbox *sandbox, struct error *err);
int e2b_sandboxes_delete(struct db *db, const char *run, struct error *err);

/* These two give only those that are running or paused at `now`, and whose runs have not ended. The
 * first fails with `sandbox_not_found`. `after` is a run, or NULL. */
int e2b_sandboxes_get(struct db *db, const char *project, const char *run, int64_t now,
                      struct e2b_sandbox *sandbox, struct error *err);
int e2b_sandboxes_list(struct db *db, const char *project, const char *after, bool oldest_first,
                       int64_t now, e2b_sandbox_visitor *visit, void *arg, struct error *err);

/* Those that end at their `ends_at`, soonest first. */
int e2b_sandboxes_ending(struct db *db, e2b_sandbox_visitor *visit, void *arg, struct error *err);
