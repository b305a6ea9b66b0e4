#include "api/run_wait.h"

#include "api/run_cache.h"
#include "base/json/fields.h"
#include "base/mem.h"
#include "server/runner/runner.h"
#include "storage/store.h"

struct run_wait {
    struct api *api;
    char *project, *id;
    view_function *view;
    struct runner_watch *watch; /* NULL once any state will do. */
    run_wait_done *done;        /* NULL once cancelled. */
    void *arg;
    bool reading, stale; /* The latter: the read under way may be too early. */
    int64_t revision;    /* The store's, before that read. */

    /* The reading job's own, until it ends. */
    bool is_due, has_ended;
    struct buf run;
};

static int read_run(struct db *db, void *arg, struct error *err)
{
    struct run_wait *wait = arg;

    if (wait->view(db, &(struct view_query){.run = wait->id, .project = wait->project}, &wait->run,
                   err) < 0)
        return -1;
    struct json run = json_of(&wait->run);
    int status = choice_index(json_get(run, "status"), run_status_names);
    wait->has_ended = status >= RUN_SUCCEEDED;
    wait->is_due |= wait->has_ended;
    if (wait->is_due)
        return 0;
    wait->is_due |= json_present(json_get(run, "sub_agent_waiting"));
    wait->is_due |= status == RUN_WAITING &&
                    wait_need_of(json_get(json_get(run, "waiting"), "reason")) != NEEDS_NOTHING;
    return 0;
}

static void look(struct run_wait *wait);

static void on_read(void *arg, const struct error *err)
{
    struct run_wait *wait = arg;
    scoped_buf struct buf run = wait->run;

    wait->run = (struct buf){0};
    wait->reading = false;
    if (!err && !wait->is_due && wait->done) {
        if (wait->stale)
            look(wait);
        return;
    }
    runner_unwatch(wait->watch);
    if (!err && wait->has_ended && wait->view == view_run)
        run_cache_put(wait->api->run_cache, wait->revision, wait->project, wait->id, &run);
    if (wait->done)
        wait->done(wait->arg, &run, err);
    free(wait->project);
    free(wait->id);
    free(wait);
}

static void look(struct run_wait *wait)
{
    wait->stale = wait->reading;
    if (wait->reading)
        return;
    wait->reading = true;
    wait->is_due = !wait->watch;
    wait->revision = store_revision(wait->api->store);
    store_lookup(wait->api->store, wait->project, read_run, on_read, wait);
}

static void on_commit(void *wait, bool settled)
{
    if (settled)
        look(wait);
}

struct run_wait *run_wait_start(struct api *api, const char *project, const char *run,
                                view_function *view, bool until_settled, run_wait_done *done,
                                void *arg)
{
    struct run_wait *wait =
        xnew(struct run_wait, api, xstrdup(project), xstrdup(run), view, .done = done, .arg = arg);

    /* Before the first read, so that any commit that it misses is announced. */
    if (until_settled)
        wait->watch = runner_watch(api->runner, run, on_commit, wait);
    look(wait);
    return wait;
}

void run_wait_hurry(struct run_wait *wait)
{
    runner_unwatch(wait->watch);
    wait->watch = NULL;
    look(wait);
}

void run_wait_cancel(struct run_wait *wait)
{
    if (!wait)
        return;
    wait->done = NULL;
    run_wait_hurry(wait);
}
