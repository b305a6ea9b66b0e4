#include "storage/drivers/postgres/pipeline.h"

#include "base/clock.h"
#include "base/mem.h"
#include "storage/drivers/postgres/errors.h"

#include <poll.h>
#include <string.h>

#define TICK_MS 250
/* After this much silence, the database is asked whether it is still at work. */
#define PROBE_MS 2000
#define MAX_PROBE_MS 8000
/* How much silence a server bears once it is stopping or deposed. */
#define LAST_WAIT_MS 5000

static void fail(struct pg_pipeline *pipeline, const struct error *why)
{
    if (!pipeline->failed)
        pipeline->failure = *why;
    pipeline->failed = true;
}

static void finish_first(struct pg_pipeline *pipeline)
{
    const struct pg_pending *first = &pipeline->pending[pipeline->answered++];

    if (first->replies)
        first->replies->awaited = false;
    if (pipeline->answered == pipeline->pending_count)
        pipeline->answered = pipeline->pending_count = pipeline->unsettled_bytes = 0;
}

void pg_pipeline_drop(struct pg_pipeline *pipeline, const struct error *why)
{
    pipeline->failed = false;
    fail(pipeline, why);
    while (pipeline->pending_count)
        finish_first(pipeline);
    PQfinish(pipeline->conn);
    pipeline->conn = NULL;
}

static int lose(struct pg_pipeline *pipeline, const char *cause)
{
    struct error err;

    pg_unavailable(&err, "the connection to the database was lost", cause);
    pg_pipeline_drop(pipeline, &err);
    return -1;
}

void pg_pipeline_free(struct pg_pipeline *pipeline)
{
    PQfinish(pipeline->conn);
    free(pipeline->pending);
}

/*
 * Until there is a result. No limit of time suits both a long statement and a dead connection, and
 * TCP's keepalives reach only as far as a proxy. So the database is asked what the backend does.
 */
static int await_result(struct pg_pipeline *pipeline)
{
    const struct database_status *status = pipeline->target->status;
    int64_t heard = clock_monotonic_ms(), probe_ms = PROBE_MS, probe_at = heard + probe_ms;
    enum pg_verdict verdict = PG_AT_WORK;

    while (PQisBusy(pipeline->conn)) {
        int moved = pg_exchange(pipeline->conn, TICK_MS);
        int64_t now = clock_monotonic_ms();
        if (moved < 0)
            return lose(pipeline, PQerrorMessage(pipeline->conn));
        if (moved) {
            heard = now;
            probe_at = now + probe_ms;
            verdict = PG_AT_WORK;
        } else if (verdict == PG_GONE ||
                   (pipeline->deadline_ms && now - heard >= pipeline->deadline_ms) ||
                   (status && (status->stopping || status->deposed) &&
                    now - heard >= LAST_WAIT_MS)) {
            if (verdict == PG_GONE)
                pipeline->target->outages++;
            return lose(pipeline, "it does not answer");
        } else if (now >= probe_at && !pipeline->deadline_ms) {
            /* Once may mean only that its reply is on the way. */
            bool waited = verdict == PG_WAITS_FOR_US;
            verdict = pg_session_probe(pipeline->target, pipeline->backend);
            if (waited && verdict == PG_WAITS_FOR_US)
                verdict = PG_GONE;
            if (verdict == PG_AT_WORK && probe_ms < MAX_PROBE_MS)
                probe_ms *= 2;
            probe_at = clock_monotonic_ms() + probe_ms;
        }
    }
    return 0;
}

static void note_error(struct pg_pipeline *pipeline, const PGresult *result)
{
    struct error err;

    if (pg_error(result, &err))
        pg_pipeline_drop(pipeline, &err);
    else
        fail(pipeline, &err);
}

void pg_pipeline_add(struct pg_pipeline *pipeline, int sent, size_t bytes,
                     struct pg_pending command)
{
    if (!sent) {
        if (pipeline->conn)
            lose(pipeline, PQerrorMessage(pipeline->conn));
        return;
    }
    *array_push(pipeline->pending, pipeline->pending_count) = command;
    pipeline->unsettled_bytes += bytes;
    if (command.replies)
        command.replies->awaited = true;
}

/* libpq's PQsend functions accept a NULL connection, and return 0. */
void pg_pipeline_send(struct pg_pipeline *pipeline, const char *sql, struct pg_pending command)
{
    int sent = PQsendQueryParams(pipeline->conn, sql, 0, NULL, NULL, NULL, NULL, 0);

    pg_pipeline_add(pipeline, sent, strlen(sql), command);
}

void pg_pipeline_sync(struct pg_pipeline *pipeline)
{
    if (pipeline->pending_count && pipeline->pending[pipeline->pending_count - 1].kind != PG_SYNC)
        pg_pipeline_add(pipeline, PQpipelineSync(pipeline->conn), 0, (struct pg_pending){PG_SYNC});
}

/* Takes the result, which is for the first pending command. */
static void deliver(struct pg_pipeline *pipeline, PGresult *result)
{
    const struct pg_pending *first = &pipeline->pending[pipeline->answered];
    struct pg_replies *replies = first->replies;
    ExecStatusType status = PQresultStatus(result);

    if (status == PGRES_PIPELINE_SYNC) {
        finish_first(pipeline);
    } else if (status == PGRES_FATAL_ERROR || status == PGRES_PIPELINE_ABORTED) {
        if (first->prepared_in)
            *first->prepared_in = 0;
        if (status == PGRES_FATAL_ERROR)
            note_error(pipeline, result);
    } else if (replies) {
        if (replies->taken == replies->count)
            replies->taken = replies->count = 0;
        *array_push(replies->results, replies->count) = result;
        replies->complete = status != PGRES_SINGLE_TUPLE;
        return;
    }
    PQclear(result);
}

bool pg_pipeline_advance(struct pg_pipeline *pipeline)
{
    pg_pipeline_sync(pipeline);
    if (!pipeline->pending_count)
        return false;
    struct pg_pending *first = &pipeline->pending[pipeline->answered];
    /* This is possible only now: when the command is the first, and none of its reply is parsed. */
    if (first->kind == PG_ROW_BY_ROW) {
        PQsetSingleRowMode(pipeline->conn);
        first->kind = PG_COMMAND;
    }
    if (await_result(pipeline) < 0)
        return false;
    PGresult *result = PQgetResult(pipeline->conn);
    /* NULL ends a command's results. It also follows an error in the commit that a sync makes. */
    if (result)
        deliver(pipeline, result);
    else if (PQstatus(pipeline->conn) != CONNECTION_OK)
        lose(pipeline, PQerrorMessage(pipeline->conn));
    else if (first->kind != PG_SYNC)
        finish_first(pipeline);
    return true;
}

int pg_pipeline_settle(struct pg_pipeline *pipeline, struct error *err)
{
    while (pg_pipeline_advance(pipeline))
        continue;
    if (!pipeline->failed)
        return 0;
    *err = pipeline->failure;
    return -1;
}

int pg_pipeline_script(struct pg_pipeline *pipeline, const char *sql, struct error *err)
{
    PGresult *result;

    if (pg_pipeline_settle(pipeline, err) < 0)
        return -1;
    if (!PQexitPipelineMode(pipeline->conn) || !PQsendQuery(pipeline->conn, sql))
        lose(pipeline, PQerrorMessage(pipeline->conn));
    while (pipeline->conn && await_result(pipeline) == 0 &&
           (result = PQgetResult(pipeline->conn))) {
        if (PQresultStatus(result) == PGRES_FATAL_ERROR)
            note_error(pipeline, result);
        PQclear(result);
    }
    if (pipeline->conn && !PQenterPipelineMode(pipeline->conn))
        lose(pipeline, PQerrorMessage(pipeline->conn));
    return pg_pipeline_settle(pipeline, err);
}

static void on_notice(void *arg, const PGresult *notice)
{
    struct pg_pipeline *pipeline = arg;
    const char *source = PQresultErrorField(notice, PG_DIAG_SOURCE_FUNCTION);

    /* This warning has no SQLSTATE of its own, and its text may be in any language. */
    if (source && strcmp(source, "SyncRepWaitForLSN") == 0)
        pipeline->unreplicated = true;
}

/* A database that has nothing to answer speaks only to say that it is closing. */
static bool has_hung_up(const PGconn *conn)
{
    return poll(&(struct pollfd){PQsocket(conn), POLLIN}, 1, 0) > 0;
}

int pg_pipeline_ready(struct pg_pipeline *pipeline, struct error *err)
{
    const struct database_status *status = pipeline->target->status;

    if (pipeline->conn && pipeline->outages != pipeline->target->outages)
        lose(pipeline, "others have failed");
    if (!status || !status->away)
        pg_pipeline_settle(pipeline, IGNORE_ERROR);
    if (status && status->away)
        return database_available(status, err);
    if (pipeline->conn && has_hung_up(pipeline->conn))
        lose(pipeline, "the database closed it");
    if (!pipeline->conn) {
        pipeline->conn = pg_session_open(pipeline->target, pipeline->backend, err);
        if (!pipeline->conn)
            return -1;
        pipeline->sessions++;
        pipeline->outages = pipeline->target->outages;
        PQsetNoticeReceiver(pipeline->conn, on_notice, pipeline);
        PQenterPipelineMode(pipeline->conn);
    }
    pipeline->failed = false;
    return 0;
}

void pg_replies_free(struct pg_pipeline *pipeline, struct pg_replies *replies)
{
    for (size_t i = pipeline->answered; replies->awaited && i < pipeline->pending_count; i++)
        if (pipeline->pending[i].replies == replies)
            pipeline->pending[i].replies = NULL;
    while (replies->taken < replies->count)
        PQclear(replies->results[replies->taken++]);
    free(replies->results);
    *replies = (struct pg_replies){0};
}
