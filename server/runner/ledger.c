/*
 * Asks the ledger for machines. A run holds a lock from its question until the events that follow
 * from the answer are durable, so two runs cannot both find a write absent, and both send it.
 * A question about a total first takes the project's lock on totals, and holds it as long.
 */
#include "server/runner/internal.h"

#include "base/json/write.h"
#include "base/log.h"
#include "base/mem.h"
#include "server/policy/rules/rules.h"
#include "storage/tables/ledger.h"

#include <string.h>

/* Of a family, an identity that spans a project, or a project's totals. Its first run holds it. */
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
    struct buf target, ancestors, checks;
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
    buf_free(&job->checks);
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
        log_failure(err, job->question.run, "cannot read the ledger: %s", err->message);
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
    bool reads_journals = rule_checks_have(job->question.checks, "values");
    (reads_journals ? env->store->read : env->store->lookup)(env->arg, job->project, look_up,
                                                             on_looked_up, job);
}

static struct ledger_lock *find_lock(const struct loaded_run *run, const char *of)
{
    scoped_free char *name = xprintf("%s %s", run->queue->project, of);
    struct ledger_lock *lock = map_get(&run->runner->ledger_locks, name);

    if (!lock) {
        lock = xalloc(sizeof(*lock));
        lock->name = xstrdup(name);
        TAILQ_INIT(&lock->runs);
        map_put(&run->runner->ledger_locks, name, lock);
    }
    return lock;
}

/* Returns whether nobody wanted it. */
static bool drop_if_unused(struct runner *runner, struct ledger_lock *lock)
{
    if (!TAILQ_EMPTY(&lock->runs))
        return false;
    map_remove(&runner->ledger_locks, lock->name);
    free(lock->name);
    free(lock);
    return true;
}

static void join_write_lock(struct loaded_run *run)
{
    const struct ledger_question *question = &run->ledger.job->question;
    struct ledger_lock *lock = run->ledger.lock =
        find_lock(run, question->project_scope ? question->identity.declared : question->family);

    TAILQ_INSERT_TAIL(&lock->runs, run, ledger.link);
    if (TAILQ_FIRST(&lock->runs) == run)
        start_job(run);
}

static void join_lock(struct loaded_run *run)
{
    if (rule_checks_have(run->ledger.job->question.checks, "counter")) {
        struct ledger_lock *lock = run->ledger.totals_lock = find_lock(run, "totals");
        TAILQ_INSERT_TAIL(&lock->runs, run, ledger.totals_link);
        if (TAILQ_FIRST(&lock->runs) != run)
            return;
    }
    join_write_lock(run);
}

static void leave_write_lock(struct loaded_run *run)
{
    struct ledger_lock *lock = run->ledger.lock;
    bool held = TAILQ_FIRST(&lock->runs) == run;

    run->ledger.lock = NULL;
    TAILQ_REMOVE(&lock->runs, run, ledger.link);
    if (!drop_if_unused(run->runner, lock) && held)
        start_job(TAILQ_FIRST(&lock->runs));
}

static void leave_totals_lock(struct loaded_run *run)
{
    struct ledger_lock *lock = run->ledger.totals_lock;
    bool held = TAILQ_FIRST(&lock->runs) == run;

    run->ledger.totals_lock = NULL;
    TAILQ_REMOVE(&lock->runs, run, ledger.totals_link);
    if (!drop_if_unused(run->runner, lock) && held)
        join_write_lock(TAILQ_FIRST(&lock->runs));
}

void ledger_release(struct loaded_run *run)
{
    struct ledger_job *job = run->ledger.job;

    if (job && !run->ledger.lock && !run->ledger.totals_lock)
        TAILQ_REMOVE(&run->runner->ledger_sleepers, run, ledger.link);
    if (job && job->started)
        job->run = NULL;
    else if (job)
        job_free(job);
    run->ledger.job = NULL;
    if (run->ledger.lock)
        leave_write_lock(run);
    if (run->ledger.totals_lock)
        leave_totals_lock(run);
}

void ledger_begin(struct loaded_run *run, const struct ledger_question *question)
{
    struct ledger_job *job = xalloc(sizeof(*job));

    ledger_release(run);
    *job = (struct ledger_job){run->runner, run, run->queue->project, *question,
                               .answer = xalloc(sizeof(*job->answer))};
    json_put(&job->target, NULL, question->target);
    json_put_optional(&job->ancestors, NULL, question->ancestors);
    json_put_optional(&job->checks, NULL, question->checks);
    job->question.checks = json_of(&job->checks);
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
