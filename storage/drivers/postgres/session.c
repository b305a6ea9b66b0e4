#include "storage/drivers/postgres/session.h"

#include "base/log.h"
#include "base/mem.h"
#include "storage/drivers/postgres/errors.h"
#include "storage/drivers/postgres/url.h"

#include <errno.h>
#include <inttypes.h>
#include <openssl/ssl.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>

#define ANSWER_MS 5000
#define POOLER_PROBES 12
#define OLDEST_VERSION 140000
#define BACKEND "pid || ' ' || extract(epoch FROM backend_start)"
/* For one statement. A role that the user has taken could not see the user's own backends. */
#define AS_LOGIN " FROM set_config('role', 'none', true)"

/* $1 is the epoch or "", and $2 the former backend. */
static const char set_up[] =
    "SELECT (SELECT " BACKEND " FROM pg_stat_get_activity(pg_backend_pid())), "
    "set_config('reprise.epoch', $1, false), "
    /* By which whoever deposes the server finds its backends. */
    "CASE WHEN $1 != '' THEN set_config('application_name', 'reprise ' || $1, false) END, "
    /* Only the client's own options may ask for less than a durable commit. */
    "(SELECT set_config(name, CASE WHEN source = 'client' OR setting = 'remote_apply' "
    "THEN setting ELSE 'on' END, false) FROM pg_settings WHERE name = 'synchronous_commit'), "
    "(SELECT count(set_config(name, value, false)) FROM (VALUES "
    "('default_transaction_isolation', 'read committed'), ('standard_conforming_strings', 'on'), "
    "('bytea_output', 'hex'), ('extra_float_digits', '1'), ('client_min_messages', 'warning'), "
    /* Every statement has its index. A plan made while a table was small would be kept. */
    "('enable_seqscan', 'off'), ('enable_mergejoin', 'off'), ('enable_hashjoin', 'off'), "
    "('jit', 'off'), "
    /* So that the locks of a machine that has vanished are let go. */
    "('tcp_keepalives_idle', '10'), ('tcp_keepalives_interval', '5'), "
    "('tcp_keepalives_count', '3')) AS wanted (name, value)), "
    /* It may not have heard that its connection is gone, and hold locks. A pooler may have given
     * it to another client. */
    "(SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity WHERE " BACKEND " = $2 AND "
    "pid != pg_backend_pid() AND application_name = "
    "CASE WHEN $1 != '' THEN 'reprise ' || $1 ELSE current_setting('application_name') "
    "END)" AS_LOGIN;

int pg_exchange(PGconn *conn, int ms)
{
    int unsent = PQflush(conn);
    SSL *tls = PQsslStruct(conn, "OpenSSL");
    struct pollfd socket = {PQsocket(conn), POLLIN | (unsent ? POLLOUT : 0)};

    if (unsent < 0 || socket.fd < 0)
        return -1;
    /* Flushing may have read the reply, and poll() does not see what TLS has buffered. */
    if (!PQisBusy(conn))
        return 1;
    int ready = tls && SSL_pending(tls) ? 1 : poll(&socket, 1, ms);
    if (ready < 0)
        return errno == EINTR ? 1 : -1;
    return PQconsumeInput(conn) ? ready : -1;
}

/* Runs a statement that takes no time, with two parameters. The caller clears the result. */
static PGresult *ask(PGconn *conn, const char *sql, const char *first, const char *second,
                     struct error *err)
{
    const char *values[] = {first, second};
    PGresult *answer = NULL;
    int moved = PQsendQueryParams(conn, sql, 2, NULL, values, NULL, NULL, 0) ? 1 : -1;

    while (moved > 0) {
        if (PQisBusy(conn)) {
            moved = pg_exchange(conn, ANSWER_MS);
            continue;
        }
        PGresult *result = PQgetResult(conn);
        if (!result && answer)
            return answer;
        PQclear(answer);
        answer = result;
        if (PQresultStatus(result) != PGRES_TUPLES_OK) {
            pg_error(result, err);
            PQclear(result);
            return NULL;
        }
    }
    PQclear(answer);
    pg_unavailable(err, "cannot connect to the database",
                   moved ? PQerrorMessage(conn) : "it does not answer");
    return NULL;
}

static void note_failure(struct pg_target *target, const struct error *err)
{
    if (!target->status || pg_is_crowded(err) || atomic_exchange(&target->status->away, true))
        return;
    target->outages++;
    log_error(NULL, "work is paused: %s", err->message);
    sem_post(&target->went_away);
}

void pg_target_lost_commits(struct pg_target *target, int64_t found)
{
    if (!atomic_exchange(&target->status->lost_commits, true))
        log_error(NULL,
                  "the database has lost commits: it acknowledged %" PRId64 " of this server's, "
                  "and has %" PRId64 ". It was restored, or failed over to a replica that was "
                  "behind. Runs may be missing. Those that it has will be marked as restored",
                  (int64_t)target->commits, found);
    target->status->deposed = true;
}

/* So that nothing said on this connection is taken for the word of the epoch's new owner. */
static int give_up_epoch(PGconn *conn, struct error *err)
{
    PGresult *result = ask(
        conn,
        "SELECT set_config('reprise.epoch', $1, false), set_config('application_name', $2, false)",
        "-1", "reprise", err);
    int status = result ? 0 : -1;

    PQclear(result);
    return status;
}

static int check_fence(struct pg_target *target, PGconn *conn, const char *epoch, struct error *err)
{
    /* Before the database is read, as the writer may be adding to both. */
    int64_t acknowledged = target->commits;
    /* A database that has forgotten the epoch may have given it to another. */
    PGresult *fence = ask(conn,
                          "SELECT commits, closed FROM fences JOIN servers USING (epoch) "
                          "WHERE epoch = $1::bigint AND node = $2",
                          epoch, target->node, err);

    if (!fence)
        return -1;
    bool is_known = PQntuples(fence) > 0;
    if (!is_known) {
        if (!atomic_exchange(&target->status->deposed, true))
            log_error(NULL, "the database no longer knows this server: either it was deposed long "
                            "ago, or the database has lost commits");
    } else {
        int64_t commits = strtoll(PQgetvalue(fence, 0, 0), NULL, 10);
        if (commits < acknowledged)
            pg_target_lost_commits(target, commits);
        if (*PQgetvalue(fence, 0, 1) == 't')
            target->status->deposed = true;
    }
    PQclear(fence);
    return is_known ? 0 : give_up_epoch(conn, err);
}

/* Returns the process id of the backend that answers; or -1. */
static long ask_pid(PGconn *conn, struct error *err)
{
    PGresult *result = ask(conn, "SELECT pg_backend_pid(), $1::text, $2::text", "", "", err);
    long pid = result ? strtol(PQgetvalue(result, 0, 0), NULL, 10) : -1;

    PQclear(result);
    return pid;
}

/*
 * The fence rests on a session's settings, so a pooler must keep each session on one backend. One
 * that does not either moves a session, or gives its backend to the next client that asks. This
 * comes before any setting, which other clients of such a pooler would inherit.
 */
static int check_pooler(const char *url, PGconn *conn, struct error *err)
{
    long own = ask_pid(conn, err);

    /* A pooler makes up the process id that it announces. */
    if (own < 0 || own == PQbackendPID(conn))
        return own < 0 ? -1 : 0;
    PGconn *other = pg_url_connect(url, err);
    int status = other ? 0 : -1;
    for (int i = 0; status == 0 && i < POOLER_PROBES; i++) {
        bool is_other = i % 3 == 0;
        long pid = ask_pid(is_other ? other : conn, err);
        if (pid < 0)
            status = -1;
        else if ((pid == own) == is_other)
            status = error_set(err, ERR_INVALID, "invalid_configuration",
                               "the database is behind a pooler in transaction or statement mode, "
                               "which loses session settings and prepared statements, and hides "
                               "which backends are a server's. A deposed server could then commit. "
                               "Connect directly, or use session mode");
    }
    PQfinish(other);
    return status;
}

static int prepare(struct pg_target *target, PGconn *conn, char backend[PG_BACKEND_SIZE],
                   struct error *err)
{
    scoped_free char *epoch = target->status ? xprintf("%" PRId64, target->epoch) : xstrdup("");

    if (PQserverVersion(conn) < OLDEST_VERSION)
        return error_set(err, ERR_CONFLICT, "data_foreign",
                         "the database is PostgreSQL %d; Reprise needs %d or later",
                         PQserverVersion(conn) / 10000, OLDEST_VERSION / 10000);
    if (!target->status && check_pooler(target->url, conn, err) < 0)
        return -1;
    PGresult *result = ask(conn, set_up, epoch, backend, err);
    if (!result)
        return -1;
    snprintf(backend, PG_BACKEND_SIZE, "%s", PQgetvalue(result, 0, 0));
    PQclear(result);
    return target->status ? check_fence(target, conn, epoch, err) : 0;
}

PGconn *pg_session_open(struct pg_target *target, char backend[PG_BACKEND_SIZE], struct error *err)
{
    PGconn *conn = pg_url_connect(target->url, err);

    if (conn && prepare(target, conn, backend, err) == 0)
        return conn;
    PQfinish(conn);
    /* Whatever the cause, a server that has started waits for it to pass. */
    if (target->status)
        error_set(err, ERR_UNAVAILABLE, "database_unavailable", "%s", err->message);
    note_failure(target, err);
    return NULL;
}

enum pg_verdict pg_session_probe(struct pg_target *target, const char *backend)
{
    struct error err;

    if (target->status && target->status->away)
        return PG_GONE;
    PGconn *conn = pg_url_connect(target->url, &err);
    PGresult *found = conn ? ask(conn,
                                 "SELECT (SELECT coalesce(wait_event_type = $2, false) "
                                 "FROM pg_stat_activity WHERE " BACKEND " = $1)" AS_LOGIN,
                                 backend, "Client", &err)
                           : NULL;
    PQfinish(conn);
    if (!found) {
        note_failure(target, &err);
        return pg_is_crowded(&err) ? PG_AT_WORK : PG_GONE;
    }
    enum pg_verdict verdict = PQgetisnull(found, 0, 0)          ? PG_GONE
                              : *PQgetvalue(found, 0, 0) == 't' ? PG_WAITS_FOR_US
                                                                : PG_AT_WORK;
    PQclear(found);
    return verdict;
}
