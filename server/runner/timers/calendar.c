/*
 * A run in memory has two clocks. Its limits go by one that never jumps, and so do the times of its
 * events. Its waits go by the calendar. The first catches up whenever that costs the run nothing.
 */
#include "server/runner/internal.h"

int64_t driver_now(void *arg)
{
    const struct loaded_run *run = arg;
    const struct environment *env = &run->runner->env;

    return env->clock->monotonic_ms(env->arg) + run->clock_offset;
}

int64_t calendar_now(void *arg)
{
    const struct environment *env = &((const struct loaded_run *)arg)->runner->env;

    return env->clock->unix_ms(env->arg);
}

void calendar_catch_up(struct loaded_run *run)
{
    int64_t calendar = calendar_now(run), behind_ms = calendar - driver_now(run);

    if (behind_ms <= 0 || !machine_skip_time(run->machine, behind_ms))
        return;
    run->clock_offset += behind_ms;
    run->commit.began += behind_ms;
}

/* A turn sets the run's timer anew. */
static void on_jump(void *arg)
{
    struct runner *runner = arg;
    struct loaded_run *run;

    TAILQ_FOREACH (run, &runner->runs, link)
        if (run->state == LOAD_DONE)
            scheduler_wake(run);
    alarm_done(runner->jump_alarm);
}

void calendar_watch(struct runner *runner)
{
    runner->jump_alarm = alarm_new(runner->alarms, on_jump, runner);
}
