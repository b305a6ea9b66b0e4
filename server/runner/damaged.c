/* A run whose journal cannot be read can never go on, and nor can those that wait for it. A duty
 * cancels its sub-agents. */
#include "server/runner/internal.h"

#include "storage/tables/damaged_runs.h"

int damaged_run_store(struct db *db, void *arg, struct error *err)
{
    struct loaded_run *run = arg;
    const struct environment *env = &run->runner->env;
    struct error *why = &run->job.error;

    /* Its row says that it has events. */
    if (why->kind == ERR_NOT_FOUND)
        error_set(why, ERR_CONFLICT, "journal_damaged", "the journal that %s needs is missing",
                  run->id);
    if (damaged_runs_add(db, run->id, why, env->clock->unix_ms(env->arg), run->job.parent, err) < 0)
        return -1;
    return concurrency_find_ready(db, run, err);
}

void damaged_run_announce(struct loaded_run *run)
{
    if (*run->job.parent)
        sub_agents_refuse(run, run->job.parent, run->queue, &run->job.error);
    queue_remove(run->runner->queue, run->id);
    waking_on_committed(run, RUN_FAILED, 0);
    runner_review_waits(run->runner);
    ledger_wake_all(run);
    runner_tell_watches(run->runner, run->id, true);
}
