#include "server/runner/damaged.h"

#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/log.h"
#include "base/mem.h"
#include "server/runner/environment.h"
#include "storage/tables/runs.h"

struct job {
    char *run;
    struct error why;
    struct buf state; /* Stays empty for a run that had ended. */
};

static int rewrite_state(void *arg, const struct run_row *row, struct error *err)
{
    struct job *job = arg;

    if (json_present(json_get(row->state, "finished_at")))
        return 0;
    json_open(&job->state, NULL, '{');
    json_put_members(&job->state, row->state, FIELDS("status", "error", "waiting"));
    json_put_str(&job->state, "status", "failed");
    json_put_null(&job->state, "waiting");
    json_open(&job->state, "error", '{');
    json_put_str(&job->state, "code", job->why.code);
    json_put_str(&job->state, "message", job->why.message);
    json_put_null(&job->state, "step");
    json_close(&job->state, '}');
    json_close(&job->state, '}');
    return 0;
}

static int mark(struct db *db, void *arg, struct error *err)
{
    struct job *job = arg;

    if (runs_get(db, NULL, job->run, rewrite_state, job, err) < 0)
        return -1;
    struct run_row row = {.id = job->run, .status = "failed", .state = json_of(&job->state)};
    return row.state.text ? runs_update(db, &row, err) : 0;
}

static void on_marked(void *arg, const struct error *err)
{
    struct job *job = arg;

    if (err)
        log_error(job->run, "cannot mark the run as failed: %s", err->message);
    buf_free(&job->state);
    free(job->run);
    free(job);
}

void damaged_run_fail(const struct environment *env, const char *run, const struct error *why)
{
    struct job *job = xalloc(sizeof(*job));

    *job = (struct job){.run = xstrdup(run), .why = *why};
    env->store->write(env->arg, mark, on_marked, job);
}
