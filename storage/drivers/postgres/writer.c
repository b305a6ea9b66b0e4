#include "storage/drivers/postgres/writer.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/mem.h"
#include "storage/drivers/postgres/errors.h"

#include <string.h>
#include <unistd.h>

#define LOOKUP_PAUSE_MS 50
/* How long the lookup goes on once the server is stopping or deposed. */
#define LAST_LOOKUP_MS 3000
/* A flight of this size fits any socket's buffer, and so leaves in one piece. */
#define SMALL_FLIGHT_BYTES (8 * KIB)

enum outcome {
    UNKNOWN,
    COMMITTED,
    NOT_COMMITTED,
    FORGOTTEN,
};

/* Raising the session keeps the old connection from committing after the answer is read. As a
 * write, it also waits until synchronous replicas have all that went before. */
static enum outcome look_up_once(struct pg_writer *writer)
{
    struct db *db = &writer->connection->db;
    struct pg_target *target = writer->connection->pipeline.target;
    /* Not `session + 1`: a try that was given up may yet arrive. */
    scoped_stmt struct stmt *stmt =
        db_query(db, IGNORE_ERROR,
                 "UPDATE fences SET session = greatest(session, ?) WHERE epoch = own_epoch() AND "
                 "epoch IN (SELECT epoch FROM servers WHERE node = ?) RETURNING commits, closed",
                 "is", writer->session, target->node);

    writer->connection->pipeline.unreplicated = false;
    int found = db_step(db, stmt, IGNORE_ERROR);
    if (found < 0 || writer->connection->pipeline.unreplicated)
        return UNKNOWN;
    if (!found)
        return FORGOTTEN;
    int64_t commits = db_int64(stmt, 0);
    if (commits < target->commits)
        pg_target_lost_commits(target, commits);
    if (db_int(stmt, 1))
        target->status->deposed = true;
    return commits > target->commits ? COMMITTED : NOT_COMMITTED;
}

/* Leaves `err` as it is, if the commit was not made. */
static int look_up(struct pg_writer *writer, struct error *err)
{
    struct database_status *status = writer->connection->pipeline.target->status;
    int64_t ends_ms = INT64_MAX;
    enum outcome outcome;

    log_warn(NULL, "looking up a commit: %s", err->message);
    status->in_doubt = true;
    writer->session++;
    while ((outcome = look_up_once(writer)) == UNKNOWN && clock_monotonic_ms() < ends_ms) {
        if (ends_ms == INT64_MAX && (status->stopping || status->deposed))
            ends_ms = clock_monotonic_ms() + LAST_LOOKUP_MS;
        usleep(LOOKUP_PAUSE_MS * 1000);
    }
    status->in_doubt = false;
    if (outcome == COMMITTED || outcome == NOT_COMMITTED) {
        log_info(NULL, "the commit was %s", outcome == COMMITTED ? "made" : "not made");
        return outcome == COMMITTED ? 0 : -1;
    }
    /* What this server remembers may differ from the database, so it must write no more. */
    status->deposed = true;
    log_error(NULL, "it is unknown whether the last commit was made; this server writes no more");
    return error_set(err, ERR_UNAVAILABLE, "commit_unknown",
                     "the database did not say whether the change was stored");
}

/* Whether the transaction can go on without the job that failed so. */
static bool is_jobs_own(const struct pg_pipeline *pipeline, const struct error *err)
{
    /* After a deadlock, only the end of the transaction frees the locks that the other awaits. */
    return pipeline->conn && err->kind != ERR_DISK_FULL &&
           !(pipeline->failed && strcmp(err->code, "database_unavailable") == 0);
}

/*
 * Its statements are only queued, so it takes a round trip to learn that they have succeeded. A job
 * that is alone in its transaction does without: the commit tells. Fails only if the whole
 * transaction is lost.
 */
static int write_one(struct pg_connection *connection, struct job *job, bool is_alone,
                     struct error *err)
{
    struct db *db = &connection->db;

    if (!is_alone && db_run(db, err, "SAVEPOINT job", "") < 0)
        return -1;
    job->failed = job->run(db, job->arg, &job->err) < 0;
    /* A statement's failure comes first, as the job went on only for not knowing of it. */
    if ((job->failed || !is_alone || connection->pipeline.failed) &&
        pg_pipeline_settle(&connection->pipeline, &job->err) < 0)
        job->failed = true;
    if (job->failed && !is_jobs_own(&connection->pipeline, &job->err)) {
        *err = job->err;
        return -1;
    }
    if (is_alone)
        return 0;
    if (job->failed && db_run(db, err, "ROLLBACK TO job", "") < 0)
        return -1;
    return db_run(db, err, "RELEASE job", "");
}

static int commit(struct pg_writer *writer, struct error *err)
{
    struct db *db = &writer->connection->db;
    struct pg_pipeline *pipeline = &writer->connection->pipeline;
    struct pg_target *target = pipeline->target;

    /* The fence and COMMIT must arrive together, or a server that froze between them would hold a
     * lock that its successor needs. */
    if ((pipeline->unsettled_bytes > SMALL_FLIGHT_BYTES || pipeline->pending_count > 64) &&
        pg_pipeline_settle(pipeline, err) < 0)
        return -1;
    if (db_run(db, err, "SELECT pass_fence(?, ?)", "ii", writer->session,
               (int64_t)target->commits) < 0)
        return -1;
    pipeline->unreplicated = false;
    int status = db_run(db, err, "COMMIT", "");
    /* A commit whose wait for replicas is cancelled succeeds with only a warning. */
    bool unconfirmed = status == 0 && pipeline->unreplicated;
    if (unconfirmed)
        status = pg_unavailable(err, "the database did not confirm the commit",
                                "its wait for replicas was cancelled");
    else if (status < 0 && pipeline->conn && strcmp(err->code, "deposed") == 0)
        target->status->deposed = true;
    if (unconfirmed || (status < 0 && !pipeline->conn))
        status = look_up(writer, err);
    target->commits += status == 0;
    return status;
}

int pg_write(struct pg_writer *writer, const struct jobs *jobs, struct error *err)
{
    struct pg_connection *connection = writer->connection;
    const struct database_status *state = connection->pipeline.target->status;
    struct job *first = STAILQ_FIRST(jobs);
    bool is_alone = !STAILQ_NEXT(first, link);
    int status = database_available(state, err);

    if (status == 0)
        status = db_run(&connection->db, err, "BEGIN", "");
    /* Connecting may have shown that the server is deposed. */
    if (status == 0)
        status = database_available(state, err);
    for (struct job *job = first; job && status == 0; job = STAILQ_NEXT(job, link))
        status = write_one(connection, job, is_alone, err);
    if (status == 0 && !(is_alone && first->failed)) {
        status = commit(writer, err);
        /* A statement of that job may have failed only now. */
        if (status < 0 && is_alone && err->kind != ERR_UNAVAILABLE && err->kind != ERR_DISK_FULL) {
            first->failed = true;
            first->err = *err;
            status = 0;
        }
    }
    db_run(&connection->db, IGNORE_ERROR, "ROLLBACK", "");
    /* Every commit stores its count in the fence. */
    return status < 0 ? -1 : !(is_alone && first->failed);
}
