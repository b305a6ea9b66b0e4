/* A `struct db` of PostgreSQL's: its transactions, and its prepared statements. */
#pragma once

#include "base/map.h"
#include "storage/drivers/postgres/pipeline.h"

#define PG_MAX_PARAMETERS 48

struct pg_connection {
    struct db db;
    struct pg_pipeline pipeline;
    struct pg_target own_target; /* If it is no server's. */
    struct map prepared;         /* By their SQL. */
    int prepared_count;
    /* From BEGIN until its caller ends it, even if the connection is lost. Meanwhile a failure
     * stays, and fails every later call. */
    bool in_transaction;
    int64_t transactions; /* How many it has begun. */
    uint64_t cursors;     /* A bit for each name that is in use. */
    bool may_restart;     /* In a read job, until its first statement has been sent. */
};

/* Borrows what it points to. */
struct pg_parameters {
    int count;
    const char *values[PG_MAX_PARAMETERS];
    int lengths[PG_MAX_PARAMETERS];
    uint64_t integers[PG_MAX_PARAMETERS];
};

/* Connects at its first use. Borrows the target. */
struct pg_connection *pg_connection_new(struct pg_target *target);
/* Runs a job in one snapshot. */
int pg_read(struct db *db, store_job *job, void *arg, struct error *err);

/* For statement.c. */

void pg_parameters_take(struct pg_parameters *parameters, const char *types, va_list *args);
/* Before a statement: connects if need be, or fails as the transaction has. */
int pg_usable(struct pg_connection *connection, struct error *err);
/* Queues a statement, and prepares it if this session has not. */
void pg_execute(struct pg_connection *connection, const char *sql, const char *types,
                const struct pg_parameters *parameters, struct pg_pending command);
/* Begins a read job's transaction again, on a new connection. */
int pg_restart_read(struct pg_connection *connection, struct error *err);
