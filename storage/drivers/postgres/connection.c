#include "storage/drivers/postgres/connection.h"

#include "base/mem.h"
#include "storage/drivers/dialect.h"
#include "storage/drivers/postgres/statement.h"
#include "storage/drivers/postgres/url.h"

#include <assert.h>
#include <endian.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

#define BEGIN_READ "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"
/* What may be queued before its replies are read. */
#define MAX_UNSETTLED_BYTES MIB
#define MAX_UNSETTLED_COMMANDS 512

struct prepared {
    struct prepared *next; /* The same SQL with other types. */
    int64_t session;       /* In which it is prepared, or 0. */
    char name[16];
    char types[];
};

static struct pg_connection *connection_of(struct db *db)
{
    return (struct pg_connection *)db;
}

static bool begins_with(const char *sql, const char *words)
{
    return strncmp(sql, words, strlen(words)) == 0;
}

/* All go in binary, so that a text needs neither a NUL at its end nor a copy. */
void pg_parameters_take(struct pg_parameters *parameters, const char *types, va_list *args)
{
    parameters->count = (int)strlen(types);
    assert(parameters->count <= PG_MAX_PARAMETERS);
    for (int i = 0; i < parameters->count; i++) {
        const char *value;
        size_t len;
        if (types[i] == 'i') {
            parameters->integers[i] = htobe64((uint64_t)va_arg(*args, int64_t));
            value = (const char *)&parameters->integers[i];
            len = sizeof(int64_t);
        } else if (types[i] == 's') {
            value = va_arg(*args, const char *);
            len = value ? strlen(value) : 0;
        } else if (types[i] == 'b') {
            value = va_arg(*args, const void *);
            value = value ? value : "";
            len = va_arg(*args, size_t);
        } else {
            struct json json = va_arg(*args, struct json);
            value = json.text;
            len = json.len;
        }
        assert(len <= INT_MAX);
        parameters->values[i] = value;
        parameters->lengths[i] = (int)len;
    }
}

static struct prepared *find_prepared(struct pg_connection *connection, const char *sql,
                                      const char *types)
{
    struct prepared *first = map_get(&connection->prepared, sql), *found = first;

    while (found && strcmp(found->types, types) != 0)
        found = found->next;
    if (found)
        return found;
    found = xalloc(sizeof(*found) + strlen(types) + 1);
    found->next = first;
    snprintf(found->name, sizeof(found->name), "s%d", ++connection->prepared_count);
    memcpy(found->types, types, strlen(types));
    map_put(&connection->prepared, sql, found);
    return found;
}

static void prepare(struct pg_pipeline *pipeline, struct prepared *prepared, const char *sql)
{
    const char *types = prepared->types;
    Oid oids[PG_MAX_PARAMETERS];
    int count = 0, highest;
    scoped_free char *text = dialect_postgres(sql, &highest);

    for (; types[count]; count++)
        oids[count] = types[count] == 'i' ? PG_INT8 : types[count] == 'b' ? PG_BYTEA : PG_TEXT;
    assert(highest <= count);
    prepared->session = pipeline->sessions;
    pg_pipeline_add(pipeline, PQsendPrepare(pipeline->conn, prepared->name, text, count, oids),
                    strlen(text), (struct pg_pending){.prepared_in = &prepared->session});
}

void pg_execute(struct pg_connection *connection, const char *sql, const char *types,
                const struct pg_parameters *parameters, struct pg_pending command)
{
    struct pg_pipeline *pipeline = &connection->pipeline;
    struct prepared *prepared = find_prepared(connection, sql, types);
    int formats[PG_MAX_PARAMETERS];
    size_t bytes = 0;

    connection->may_restart = false;
    if (prepared->session != pipeline->sessions)
        prepare(pipeline, prepared, sql);
    for (int i = 0; i < parameters->count; i++) {
        formats[i] = 1;
        bytes += (size_t)parameters->lengths[i];
    }
    int sent =
        PQsendQueryPrepared(pipeline->conn, prepared->name, parameters->count, parameters->values,
                            parameters->lengths, formats, begins_with(sql, RAW_COLUMNS));
    pg_pipeline_add(pipeline, sent, bytes, command);
}

int pg_usable(struct pg_connection *connection, struct error *err)
{
    struct pg_pipeline *pipeline = &connection->pipeline;

    if (!connection->in_transaction)
        return pg_pipeline_ready(pipeline, err);
    return pipeline->failed ? pg_pipeline_settle(pipeline, err) : 0;
}

static void note_begun(struct pg_connection *connection)
{
    connection->in_transaction = true;
    connection->transactions++;
    connection->cursors = 0;
}

static int begin(struct pg_connection *connection, const char *sql, struct error *err)
{
    if (connection->in_transaction)
        return error_set(err, ERR_INTERNAL, "storage_error", "a transaction is already under way");
    if (pg_pipeline_ready(&connection->pipeline, err) < 0)
        return -1;
    pg_pipeline_send(&connection->pipeline, sql, (struct pg_pending){0});
    note_begun(connection);
    return 0;
}

/* Does not wait for the reply, which the next use of the connection reads. */
static void roll_back(struct pg_connection *connection)
{
    struct pg_pipeline *pipeline = &connection->pipeline;

    if (!connection->in_transaction)
        return;
    connection->in_transaction = connection->may_restart = false;
    pg_pipeline_sync(pipeline);
    pg_pipeline_send(pipeline, "ROLLBACK", (struct pg_pending){0});
    pg_pipeline_sync(pipeline);
    if (pipeline->conn && PQflush(pipeline->conn) != 0)
        pg_pipeline_settle(pipeline, IGNORE_ERROR);
}

static int commit(struct pg_connection *connection, struct error *err)
{
    struct pg_pipeline *pipeline = &connection->pipeline;
    struct pg_replies replies = {0};

    if (!connection->in_transaction)
        return error_set(err, ERR_INTERNAL, "storage_error", "no transaction is under way");
    if (!pipeline->failed)
        pg_pipeline_send(pipeline, "COMMIT", (struct pg_pending){.replies = &replies});
    int status = pg_pipeline_settle(pipeline, err);
    /* PostgreSQL answers the COMMIT of a failed transaction with no error, but with this tag. */
    if (status == 0 && (!replies.count || strcmp(PQcmdStatus(replies.results[0]), "COMMIT") != 0))
        status = error_set(err, ERR_INTERNAL, "storage_error", "the database did not commit");
    pg_replies_free(pipeline, &replies);
    if (status < 0)
        roll_back(connection);
    connection->in_transaction = false;
    return status;
}

static int run(struct db *db, struct error *err, const char *sql, const char *types, va_list *args)
{
    struct pg_connection *connection = connection_of(db);
    struct pg_pipeline *pipeline = &connection->pipeline;
    struct pg_parameters parameters;

    if (begins_with(sql, "BEGIN"))
        return begin(connection, sql, err);
    if (strcmp(sql, "COMMIT") == 0)
        return commit(connection, err);
    if (strcmp(sql, "ROLLBACK") == 0) {
        roll_back(connection);
        return 0;
    }
    if (begins_with(sql, "ROLLBACK TO ") && pg_pipeline_settle(pipeline, IGNORE_ERROR) < 0)
        pipeline->failed = !pipeline->conn;
    if (pg_usable(connection, err) < 0)
        return -1;
    pg_parameters_take(&parameters, types, args);
    pg_execute(connection, sql, types, &parameters, (struct pg_pending){0});
    if (connection->in_transaction && !pipeline->failed &&
        pipeline->unsettled_bytes < MAX_UNSETTLED_BYTES &&
        pipeline->pending_count < MAX_UNSETTLED_COMMANDS)
        return 0;
    return pg_pipeline_settle(pipeline, err);
}

static int script(struct db *db, const char *sql, struct error *err)
{
    struct pg_connection *connection = connection_of(db);
    struct pg_pipeline *pipeline = &connection->pipeline;

    /* These must work in a transaction that has failed. */
    if (strcmp(sql, "COMMIT") == 0 || begins_with(sql, "ROLLBACK"))
        return db_run(db, err, sql, "");
    if (pg_usable(connection, err) < 0)
        return -1;
    connection->may_restart = false;
    int status = pg_pipeline_script(pipeline, sql, err);
    if (pipeline->conn && PQtransactionStatus(pipeline->conn) == PQTRANS_IDLE)
        connection->in_transaction = false;
    else if (pipeline->conn && !connection->in_transaction)
        note_begun(connection);
    return status;
}

static int read_range(struct db *db, const char *table, const char *column, int64_t rowid,
                      size_t offset, size_t len, struct buf *out, struct error *err)
{
    /* A text's own substr() counts characters. */
    scoped_free char *sql = xprintf(
        RAW_COLUMNS "SELECT substr(textsend(%s), ?2::int + 1, ?3::int) FROM %s WHERE rowid = ?1",
        column, table);

    if (offset >= INT_MAX || len >= INT_MAX - offset)
        return 0;
    scoped_stmt struct stmt *stmt =
        db_query(db, err, sql, "iii", rowid, (int64_t)offset, (int64_t)len);
    int found = db_step(db, stmt, err);
    if (found <= 0 || db_size(stmt, 0) != len)
        return MIN(found, 0);
    buf_add(out, db_bytes(stmt, 0), len);
    return 1;
}

static bool in_transaction(struct db *db)
{
    return connection_of(db)->in_transaction;
}

static void set_deadline(struct db *db, int ms)
{
    connection_of(db)->pipeline.deadline_ms = ms;
}

static void free_prepared(void *arg, const char *sql, void *first)
{
    for (struct prepared *prepared = first, *next; prepared; prepared = next) {
        next = prepared->next;
        free(prepared);
    }
}

static void close_connection(struct db *db)
{
    struct pg_connection *connection = connection_of(db);

    pg_pipeline_free(&connection->pipeline);
    map_each(&connection->prepared, free_prepared, NULL);
    map_free(&connection->prepared);
    free(connection->own_target.url);
    free(connection);
}

static const struct db_driver driver = {
    .is_shared = true,
    .close = close_connection,
    .set_deadline = set_deadline,
    .query = pg_query,
    .step = pg_step,
    .run = run,
    .script = script,
    .read_range = read_range,
    .in_transaction = in_transaction,
    .int64 = pg_column_int64,
    .real = pg_column_real,
    .is_null = pg_column_is_null,
    .size = pg_column_size,
    .text = pg_column_text,
    .release = pg_release,
};

struct pg_connection *pg_connection_new(struct pg_target *target)
{
    return xnew(struct pg_connection, {&driver}, {target});
}

struct db *db_connect(const char *url, struct error *err)
{
    if (pg_url_check(url, err) < 0)
        return NULL;
    struct pg_connection *connection = pg_connection_new(NULL);
    connection->own_target.url = xstrdup(url);
    connection->pipeline.target = &connection->own_target;
    if (pg_pipeline_ready(&connection->pipeline, err) == 0)
        return &connection->db;
    close_connection(&connection->db);
    return NULL;
}

int pg_restart_read(struct pg_connection *connection, struct error *err)
{
    struct pg_pipeline *pipeline = &connection->pipeline;

    if (pg_pipeline_ready(pipeline, err) < 0)
        return -1;
    pg_pipeline_send(pipeline, BEGIN_READ, (struct pg_pending){0});
    return 0;
}

int pg_read(struct db *db, store_job *job, void *arg, struct error *err)
{
    struct pg_connection *connection = connection_of(db);
    const struct pg_pipeline *pipeline = &connection->pipeline;

    if (begin(connection, BEGIN_READ, err) < 0)
        return -1;
    connection->may_restart = true;
    int status = job(db, arg, err);
    /* The job may have passed over the failure, or taken it for damage. */
    if (pipeline->failed && pipeline->failure.kind == ERR_UNAVAILABLE)
        status = pg_pipeline_settle(&connection->pipeline, err);
    roll_back(connection);
    return status;
}
