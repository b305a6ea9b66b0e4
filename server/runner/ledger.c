/*
 * Asks the ledger for machines. A run holds a lock from its question until the events that follow
 * from the answer are durable, so two runs cannot both find a write absent, and both send it.
 */
#include "server/runner/internal.h"

#include "base/json/write.h"
#include "base/log.h"
#include "base/mem.h"
#include "storage/tables/ledger.h"

#include <string.h>

/* Of a family, or of an identity that spans a project. The first of its runs holds it. */
struct ledger_lock {
    char *name;
    TAILQ_HEAD(, loaded_run) runs;
};

/* Apart from its run, which may move on or be freed while the store has it. */
struct ledger_job {
    struct runner *runner;
    struct loaded_run *run; /* NULL once it is not wanted. */
    const char *project;
    struct ledger_question question;
    struct buf target, ancestors;
    struct ledger_answer *answer;
    bool started;
};

static void job_free(struct ledger_job *job)
{
    if (job->answer)
        ledger_answer_free(job->answer);
    free(job->answer);
    buf_free(&job->target);
    buf_free(&job->ancestors);
    free(job);
}

static int look_up(struct db *db, void *arg, struct error *err)
{
    struct ledger_job *job = arg;

    return ledger_ask(db, job->project, &job->question, job->runner->started_at, job->answer, err);
}

static void on_looked_up(void *arg, const struct error *err)
{
    struct ledger_job *job = arg;

    job->runner->jobs--;
    if (err)
        log_error(job->question.run, "cannot read the ledger: %s", err->message);
    if (job->run) {
        struct input *input = input_new(INPUT_LEDGER, &job->run->ledger, (struct json){0});
        input->answer = job->answer;
        job->answer = NULL;
        if (err)
            input->error = *err;
        job->run->ledger.job = NULL;
        scheduler_post(job->run, input);
    }
    job_free(job);
}

static void start_job(struct loaded_run *run)
{
    struct ledger_job *job = run->ledger.job;
    const struct environment *env = &run->runner->env;

    job->started = true;
    run->ledger.flights_ended = run->queue->flights_ended;
    run->runner->jobs++;
    env->store->lookup(env->arg, job->project, look_up, on_looked_up, job);
}

static void join_lock(struct loaded_run *run)
{
    const struct ledger_question *question = &run->ledger.job->question;
    scoped_free char *name =
        xprintf("%s %s", run->queue->project,
                question->project_scope ? question->identity.declared : question->family);
    struct ledger_lock *lock = map_get(&run->runner->ledger_locks, name);

    if (!lock) {
        lock = xalloc(sizeof(*lock));
        lock->name = xstrdup(name);
        TAILQ_INIT(&lock->runs);
        map_put(&run->runner->ledger_locks, name, lock);
    }
    run->ledger.lock = lock;
    TAILQ_INSERT_TAIL(&lock->runs, run, ledger.link);
    if (TAILQ_FIRST(&lock->runs) == run)
        start_job(run);
}

void ledger_release(struct loaded_run *run)
{
    struct ledger_lock *lock = run->ledger.lock;
    struct ledger_job *job = run->ledger.job;

    if (job && !lock)
        TAILQ_REMOVE(&run->runner->ledger_sleepers, run, ledger.link);
    if (job && job->started)
        job->run = NULL;
    else if (job)
        job_free(job);
    run->ledger.job = NULL;
    run->ledger.lock = NULL;
    if (!lock)
        return;
    bool held = TAILQ_FIRST(&lock->runs) == run;
    TAILQ_REMOVE(&lock->runs, run, ledger.link);
    if (TAILQ_EMPTY(&lock->runs)) {
        map_remove(&run->runner->ledger_locks, lock->name);
        free(lock->name);
        free(lock);
    } else if (held) {
        start_job(TAILQ_FIRST(&lock->runs));
    }
}

void ledger_begin(struct loaded_run *run, const struct ledger_question *question)
{
    struct ledger_job *job = xalloc(sizeof(*job));

    ledger_release(run);
    *job = (struct ledger_job){run->runner, run, run->queue->project, *question,
                               .answer = xalloc(sizeof(*job->answer))};
    json_put(&job->target, NULL, question->target);
    json_put_optional(&job->ancestors, NULL, question->ancestors);
    job->question.target = json_of(&job->target);
    job->question.ancestors = json_of(&job->ancestors);
    job->answer->serial = question->serial;
    run->ledger.job = job;
    /* The awaited write may have ended since the last answer was read. */
    if (*question->awaited && run->ledger.flights_ended == run->queue->flights_ended)
        TAILQ_INSERT_TAIL(&run->runner->ledger_sleepers, run, ledger.link);
    else
        join_lock(run);
}

static void wake_sleepers(struct runner *runner, struct json effect_id)
{
    for (struct loaded_run *run = TAILQ_FIRST(&runner->ledger_sleepers), *next; run; run = next) {
        next = TAILQ_NEXT(run, ledger.link);
        if (json_is(effect_id, run->ledger.job->question.awaited)) {
            TAILQ_REMOVE(&runner->ledger_sleepers, run, ledger.link);
            join_lock(run);
        }
    }
}

void ledger_wake_all(struct loaded_run *run)
{
    struct run_list *sleepers = &run->runner->ledger_sleepers;

    run->queue->flights_ended++;
    for (struct loaded_run *sleeper; (sleeper = TAILQ_FIRST(sleepers));) {
        TAILQ_REMOVE(sleepers, sleeper, ledger.link);
        join_lock(sleeper);
    }
}

void ledger_on_committed(struct loaded_run *run, int64_t after, int64_t through)
{
    for (const struct journal_event *event = run->record->events + after;
         event < run->record->events + through; event++) {
        const struct call *call = record_call(run->record, event->call);
        if ((event->type == EVENT_CALL_FINISHED || event->type == EVENT_WRITE_RESOLVED) &&
            call->write && !call->step->from_journal) {
            run->queue->flights_ended++;
            wake_sleepers(run->runner, json_get(event->data, "effect_id"));
        }
    }
}
