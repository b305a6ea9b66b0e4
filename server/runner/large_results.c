/* Reads the large results that a machine has only outlines of. */
#include "server/runner/internal.h"

#include "base/log.h"
#include "base/mem.h"
#include "storage/index/outlines.h"

#include <stdio.h>

/* Apart from its run, which may be freed while the store has it. */
struct results_job {
    struct runner *runner;
    struct loaded_run *run; /* NULL once it is not wanted. */
    char id[ID_SIZE];
    struct buf text;
};

static int expand(struct db *db, void *arg, struct error *err)
{
    struct results_job *job = arg;

    return outlines_expand(db, job->id, &job->text, SIZE_MAX, err);
}

static void on_expanded(void *arg, const struct error *err)
{
    scoped_free struct results_job *job = arg;

    job->runner->jobs--;
    if (err)
        log_failure(err, job->id, "cannot read a step's results: %s", err->message);
    if (err || !job->run)
        buf_free(&job->text);
    if (!job->run)
        return;
    struct input *input = input_new(INPUT_RESULTS, NULL, (struct json){0});
    input->data = job->text;
    if (err)
        input->error = *err;
    job->run->results = NULL;
    scheduler_post(job->run, input);
}

void large_results_read(struct loaded_run *run, struct json outlines)
{
    const struct environment *env = &run->runner->env;
    struct results_job *job = run->results = xnew(struct results_job, run->runner, run);

    snprintf(job->id, ID_SIZE, "%s", run->id);
    buf_add(&job->text, outlines.text, outlines.len);
    run->runner->jobs++;
    env->store->read(env->arg, run->queue->project, expand, on_expanded, job);
}

void large_results_abandon(struct loaded_run *run)
{
    if (run->results)
        run->results->run = NULL;
    run->results = NULL;
}
