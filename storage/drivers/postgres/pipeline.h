/*
 * A connection in libpq's pipeline mode: commands are queued, and leave together when a reply is
 * needed. Functions that return nothing leave their failure in the pipeline.
 */
#pragma once

#include "storage/drivers/postgres/session.h"

/* The results of one command, in order. */
struct pg_replies {
    PGresult **results;
    size_t count, taken;
    bool awaited;  /* More may come. */
    bool complete; /* The command has succeeded. */
};

/* A command whose reply has yet to be read. */
struct pg_pending {
    enum {
        PG_COMMAND,
        PG_ROW_BY_ROW,
        PG_SYNC,
    } kind;
    struct pg_replies *replies; /* Or NULL. */
    int64_t *prepared_in;       /* For a PREPARE: is made 0 if that fails. */
};

/* `{target}` before use. */
struct pg_pipeline {
    struct pg_target *target;
    PGconn *conn;     /* NULL before the first use, and once it is lost. */
    int64_t sessions; /* How many connections it has made. */
    int64_t outages;  /* The target's, when it made this one. */
    char backend[PG_BACKEND_SIZE];
    int deadline_ms;
    bool unreplicated; /* A commit has ended without waiting for the synchronous replicas. */
    bool failed;       /* `failure` is then the first since this was last cleared. */
    struct error failure;

    struct pg_pending *pending;
    size_t pending_count, answered;
    size_t unsettled_bytes;
};

/* Outside a transaction. Clears the failure, and connects if there is no live connection. Fails at
 * once while the database is known to be away. */
int pg_pipeline_ready(struct pg_pipeline *pipeline, struct error *err);
/* Drops the connection. `why` becomes the failure, even in place of an earlier one. */
void pg_pipeline_drop(struct pg_pipeline *pipeline, const struct error *why);
void pg_pipeline_free(struct pg_pipeline *pipeline);

/* Records a command of about `bytes` for which one of libpq's PQsend functions returned `sent`. */
void pg_pipeline_add(struct pg_pipeline *pipeline, int sent, size_t bytes,
                     struct pg_pending command);
/* Queues a statement that has no parameters, and is not worth preparing. */
void pg_pipeline_send(struct pg_pipeline *pipeline, const char *sql, struct pg_pending command);
/* Ends a flight. After a command fails, the database skips the rest of its flight. */
void pg_pipeline_sync(struct pg_pipeline *pipeline);
/* Ends the flight, and reads one result. Returns false if none is to come. */
bool pg_pipeline_advance(struct pg_pipeline *pipeline);
/* Reads them all. Returns -1 with the pipeline's failure, if it has one. */
int pg_pipeline_settle(struct pg_pipeline *pipeline, struct error *err);
/* Runs several statements, after settling. */
int pg_pipeline_script(struct pg_pipeline *pipeline, const char *sql, struct error *err);

/* Frees the results, and has any further ones thrown away. Leaves it empty and usable. */
void pg_replies_free(struct pg_pipeline *pipeline, struct pg_replies *replies);
