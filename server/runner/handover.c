/*
 * Taking a project up and letting go of it, where servers share a store. To a project that is not
 * held, the runner is as if it were stopping: its runs suspend, settle their writes, commit and
 * leave memory, and nothing brings one back.
 */
#include "server/runner/internal.h"

#include "server/cluster/cluster.h"

bool handover_is_leaving(const struct loaded_run *run)
{
    return run->runner->stopping || (run->queue && run->queue->is_elsewhere);
}

bool handover_abandons(const struct loaded_run *run)
{
    if (!run->queue || !run->queue->is_elsewhere)
        return false;
    return run->state == LOAD_FAILED ||
           (run->stalled && !run->awaits_database && !run->commit.under_way && !run->off_loop &&
            LIST_EMPTY(&run->sendings));
}

static void on_taken(void *arg, const char *project)
{
    struct runner *runner = arg;
    struct project_queue *queue = queue_of_project(runner->queue, project);

    queue->is_elsewhere = false;
    queue->is_unread = true;
    waking_rewind(runner, project);
    alarms_ring_all(runner->alarms);
}

static void on_leaving(void *arg, const char *project)
{
    struct runner *runner = arg;
    struct project_queue *queue = queue_of_project(runner->queue, project);
    struct loaded_run *run;

    queue->is_elsewhere = true;
    queue_clear(runner->queue, queue);
    TAILQ_FOREACH (run, &runner->runs, link)
        if (run->queue == queue)
            scheduler_wake(run);
}

static bool has_left(void *arg, const char *project)
{
    struct runner *runner = arg;
    const struct project_queue *queue = queue_of_project(runner->queue, project);
    const struct loaded_run *run;

    TAILQ_FOREACH (run, &runner->runs, link)
        if (run->queue == queue)
            return false;
    return waking_forget(runner, project);
}

static enum project_load load_of(void *arg, const char *project)
{
    struct runner *runner = arg;
    const struct project_queue *queue = queue_of_project(runner->queue, project);

    if (queue->writes_in_flight)
        return PROJECT_WRITING;
    return queue->active ? PROJECT_RUNNING : PROJECT_IDLE;
}

static void on_away(void *arg, bool is_away)
{
    struct runner *runner = arg;
    struct loaded_run *run;

    runner->database_is_away = is_away;
    TAILQ_FOREACH (run, &runner->runs, link)
        scheduler_wake(run);
}

struct cluster *runner_cluster(const struct runner *runner)
{
    return runner->parts.cluster;
}

bool runner_holds(const struct runner *runner, const char *project)
{
    return !runner->parts.cluster || cluster_holds(runner->parts.cluster, project);
}

void handover_start(struct runner *runner)
{
    cluster_observe(runner->parts.cluster, &(struct lease_observer){on_taken, on_leaving, has_left,
                                                                    runner, load_of, on_away});
}
