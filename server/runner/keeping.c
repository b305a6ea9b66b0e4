/* The sandboxes of runs that have no slot: which are given up, and which pass to a follow-up. */
#include "server/runner/internal.h"

#include <string.h>

void keeping_note(struct loaded_run *run, struct kept kept)
{
    struct runner *runner = run->runner;

    runner->kept_count += kept.exists - run->kept.exists;
    runner->kept_kb += kept.memory_kb - run->kept.memory_kb;
    run->kept = kept;
}

static void evict(struct loaded_run *run)
{
    keeping_note(run, (struct kept){0});
    scheduler_post(run, input_new(INPUT_EVICT, NULL, (struct json){0}));
}

void keeping_evict(struct runner *runner, const char *family)
{
    struct loaded_run *run;

    TAILQ_FOREACH (run, &runner->runs, link)
        if (run->kept.exists && (!family || strcmp(run->job.family, family) == 0))
            evict(run);
}

static bool is_over_budget(const struct runner *runner)
{
    return runner->slots_taken + runner->kept_count > runner->parts.max_active_runs ||
           runner->kept_kb > runner->parts.keep.memory_mb * 1024;
}

void keeping_make_room(struct runner *runner)
{
    while (runner->kept_count && is_over_budget(runner)) {
        struct loaded_run *run, *cheapest = NULL;
        TAILQ_FOREACH (run, &runner->runs, link)
            if (run->kept.exists && (!cheapest || run->kept.cost_ms < cheapest->kept.cost_ms))
                cheapest = run;
        if (!cheapest)
            return;
        evict(cheapest);
    }
}

void keeping_inherit(struct loaded_run *run)
{
    char id[ID_SIZE];
    struct loaded_run *source = map_get(
        &run->runner->runs_by_id,
        json_copy(json_get(json_get(run->record->created, "follows"), "of"), id, sizeof(id)));

    if (!run->unborn || !source || !source->kept.exists || source->off_loop ||
        !machine_take_over(run->machine, source->machine))
        return;
    commands_move_sandbox(run, source);
    keeping_note(source, (struct kept){0});
    scheduler_wake(source);
}
