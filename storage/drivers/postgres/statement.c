/*
 * A query gets all its rows at once. A scan fetches batches from a cursor, and reads each batch row
 * by row. So it holds one row, unless another statement runs meanwhile: then the rest of the batch.
 * Outside a transaction there can be no cursor, and all of a scan's rows are one batch.
 */
#include "storage/drivers/postgres/statement.h"

#include "base/mem.h"
#include "storage/drivers/postgres/connection.h"

#include <assert.h>
#include <endian.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

#define FIRST_BATCH_ROWS 4
#define BATCH_GROWTH 4
#define MAX_BATCH_ROWS 512
#define BATCH_BYTES MIB
#define NO_CURSOR (-1)

struct statement {
    struct stmt stmt;
    struct pg_connection *connection;
    char *sql; /* A cursor's declaration, if it has one. */
    const char *types;
    struct pg_parameters parameters;
    bool scans, started;
    struct pg_replies replies;
    PGresult *result; /* That has the current row. */
    int row;
    char **decoded; /* That row's binary columns, as far as they have been read. */

    int cursor;
    int64_t transaction; /* That the cursor belongs to. */
    size_t batch_rows, rows_read, bytes_read;
};

struct stmt *pg_query(struct db *db, struct error *err, bool scans, const char *sql,
                      const char *types, va_list *args)
{
    struct statement *statement = xnew(struct statement, {db->driver}, (struct pg_connection *)db,
                                       xstrdup(sql), types, .scans = scans, .cursor = NO_CURSOR);

    pg_parameters_take(&statement->parameters, types, args);
    return &statement->stmt;
}

static void take_cursor(struct statement *statement)
{
    struct pg_connection *connection = statement->connection;
    scoped_free char *query = statement->sql;

    statement->cursor = __builtin_ctzll(~connection->cursors);
    statement->transaction = connection->transactions;
    statement->sql = xprintf("DECLARE c%d NO SCROLL CURSOR FOR %s", statement->cursor, query);
    connection->cursors |= 1ULL << statement->cursor;
}

static void fetch(struct statement *statement, size_t rows)
{
    struct pg_pipeline *pipeline = &statement->connection->pipeline;
    char sql[64];

    statement->batch_rows = rows;
    statement->rows_read = statement->bytes_read = 0;
    pg_replies_free(pipeline, &statement->replies);
    snprintf(sql, sizeof(sql), "FETCH %zu FROM c%d", rows, statement->cursor);
    pg_pipeline_send(pipeline, sql, (struct pg_pending){PG_ROW_BY_ROW, &statement->replies});
}

/* Until there is a result to take, or none will come. */
static void await_rows(struct statement *statement)
{
    const struct pg_replies *replies = &statement->replies;

    while ((!statement->scans || (replies->awaited && replies->taken == replies->count)) &&
           pg_pipeline_advance(&statement->connection->pipeline))
        continue;
}

static void send_first(struct statement *statement)
{
    struct pg_pending command = {0};

    if (statement->cursor == NO_CURSOR)
        command =
            (struct pg_pending){statement->scans ? PG_ROW_BY_ROW : PG_COMMAND, &statement->replies};
    pg_execute(statement->connection, statement->sql, statement->types, &statement->parameters,
               command);
    if (statement->cursor != NO_CURSOR)
        fetch(statement, FIRST_BATCH_ROWS);
    await_rows(statement);
}

static int start(struct statement *statement, struct error *err)
{
    struct pg_connection *connection = statement->connection;
    struct pg_pipeline *pipeline = &connection->pipeline;
    bool may_restart = connection->may_restart;

    statement->started = true;
    if (pg_usable(connection, err) < 0)
        return -1;
    if (statement->scans && connection->in_transaction && ~connection->cursors)
        take_cursor(statement);
    send_first(statement);
    /* The connection may have died while it was idle. The job has seen nothing of it yet. */
    if (may_restart && !pipeline->conn) {
        pg_replies_free(pipeline, &statement->replies);
        if (pg_restart_read(connection, err) < 0)
            return -1;
        send_first(statement);
    }
    /* Outside a transaction, a statement may give its rows and then fail to commit. */
    return pipeline->failed ? pg_pipeline_settle(pipeline, err) : 0;
}

static void forget_row(struct statement *statement)
{
    for (int i = 0; statement->decoded && i < PQnfields(statement->result); i++)
        free(statement->decoded[i]);
    free(statement->decoded);
    statement->decoded = NULL;
}

/* Larger each time, as far as rows like the last batch's fit. */
static size_t next_batch_rows(const struct statement *statement)
{
    size_t fitting = BATCH_BYTES * statement->rows_read / MAX(statement->bytes_read, 1);

    return MAX(MIN(MIN(statement->batch_rows * BATCH_GROWTH, MAX_BATCH_ROWS), fitting), 1);
}

int pg_step(struct db *db, struct stmt *stmt, struct error *err)
{
    struct statement *statement = (struct statement *)stmt;
    struct pg_connection *connection = statement->connection;
    struct pg_replies *replies = &statement->replies;

    forget_row(statement);
    if (!statement->started && start(statement, err) < 0)
        return -1;
    for (statement->row++; statement->row >= PQntuples(statement->result);) {
        PQclear(statement->result);
        statement->result = NULL;
        statement->row = 0;
        if (replies->awaited)
            await_rows(statement);
        if (connection->in_transaction && connection->pipeline.failed)
            return pg_pipeline_settle(&connection->pipeline, err);
        if (replies->taken < replies->count) {
            statement->result = replies->results[replies->taken++];
        } else if (!replies->complete) {
            *err = connection->pipeline.failure;
            return err->code ? -1
                             : error_set(err, ERR_INTERNAL, "storage_error", "a statement failed");
        } else if (statement->cursor != NO_CURSOR &&
                   statement->rows_read == statement->batch_rows) {
            fetch(statement, next_batch_rows(statement));
        } else {
            return 0;
        }
    }
    statement->rows_read++;
    for (int i = 0; statement->scans && i < PQnfields(statement->result); i++)
        statement->bytes_read += (size_t)PQgetlength(statement->result, statement->row, i);
    return 1;
}

void pg_release(struct stmt *stmt)
{
    struct statement *statement = (struct statement *)stmt;
    struct pg_connection *connection = statement->connection;
    char sql[32];

    forget_row(statement);
    PQclear(statement->result);
    pg_replies_free(&connection->pipeline, &statement->replies);
    if (statement->cursor != NO_CURSOR && statement->transaction == connection->transactions) {
        connection->cursors &= ~(1ULL << statement->cursor);
        snprintf(sql, sizeof(sql), "CLOSE c%d", statement->cursor);
        if (connection->in_transaction && !connection->pipeline.failed)
            pg_pipeline_send(&connection->pipeline, sql, (struct pg_pending){0});
    }
    free(statement->sql);
    free(statement);
}

/* As with SQLite, a column that is not there is NULL. */
static const char *value_of(const struct statement *statement, int column)
{
    const PGresult *result = statement->result;

    if (column >= PQnfields(result) || PQgetisnull(result, statement->row, column))
        return NULL;
    return PQgetvalue(result, statement->row, column);
}

bool pg_column_is_null(struct stmt *stmt, int column)
{
    return !value_of((struct statement *)stmt, column);
}

double pg_column_real(struct stmt *stmt, int column)
{
    const char *value = value_of((struct statement *)stmt, column);

    return value ? strtod(value, NULL) : 0;
}

int64_t pg_column_int64(struct stmt *stmt, int column)
{
    const struct statement *statement = (struct statement *)stmt;
    const char *value = value_of(statement, column);

    if (!value)
        return 0;
    Oid type = PQftype(statement->result, column);
    if (PQfformat(statement->result, column)) {
        uint64_t number;
        assert(type == PG_INT8);
        memcpy(&number, value, sizeof(number));
        return (int64_t)be64toh(number);
    }
    if (type == PG_BOOL)
        return *value == 't';
    if (type != PG_FLOAT4 && type != PG_FLOAT8)
        return strtoll(value, NULL, 10);
    double real = strtod(value, NULL);
    return real >= 0x1p63 ? INT64_MAX : real > -0x1p63 ? (int64_t)real : INT64_MIN;
}

/* Without RAW_COLUMNS, binary data comes as \x and two digits for each byte. */
static bool is_hex(const struct statement *statement, int column)
{
    return PQftype(statement->result, column) == PG_BYTEA && !PQfformat(statement->result, column);
}

size_t pg_column_size(struct stmt *stmt, int column)
{
    const struct statement *statement = (struct statement *)stmt;

    if (!value_of(statement, column))
        return 0;
    size_t len = (size_t)PQgetlength(statement->result, statement->row, column);
    return is_hex(statement, column) ? (len - 2) / 2 : len;
}

static int digit_value(char digit)
{
    return (digit & 15) + 9 * (digit >> 6);
}

const char *pg_column_text(struct stmt *stmt, int column)
{
    struct statement *statement = (struct statement *)stmt;
    const char *value = value_of(statement, column);

    if (!value || !is_hex(statement, column))
        return value;
    if (!statement->decoded)
        statement->decoded = xalloc((size_t)PQnfields(statement->result) * sizeof(char *));
    if (!statement->decoded[column]) {
        size_t size = pg_column_size(stmt, column);
        char *bytes = statement->decoded[column] = xalloc(size + 1);
        for (size_t i = 0; i < size; i++)
            bytes[i] = (char)(digit_value(value[2 * i + 2]) << 4 | digit_value(value[2 * i + 3]));
    }
    return statement->decoded[column];
}
