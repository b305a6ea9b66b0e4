#include "storage/diagnosis.h"

#include "base/mem.h"
#include "server/journal/format.h"
#include "storage/drivers/postgres/connection.h"
#include "storage/drivers/postgres/schema.h"
#include "storage/shared_keys.h"

#include <string.h>

/* A server's most: its writer, 9 readers, 4 for files, its heartbeat, and 2 while one is in doubt.
 */
#define SERVER_CONNECTIONS 17
#define ANSWER_MS 10000
#define SETTING(name) "current_setting('" name "')"

struct examination {
    const char *url;
    struct db *db;
    diagnosis_visitor *visit;
    void *arg;
};

/* Each row of the query is a finding. Its ?1 is SERVER_CONNECTIONS. */
struct check {
    enum severity severity;
    const char *part, *query, *remedy;
};

#define FREE_CONNECTIONS                                                                         \
    "(SELECT least(" SETTING("max_connections") "::int - " SETTING(                              \
        "superuser_reserved_connections") "::int - count(*), (SELECT nullif(rolconnlimit, -1) "  \
                                          "FROM pg_roles WHERE rolname = session_user) "         \
                                          "- count(*) FILTER (WHERE usename = session_user), "   \
                                          "(SELECT nullif(datconnlimit, -1) FROM "               \
                                          "pg_database WHERE datname = current_database()) - "   \
                                          "count(*) FILTER (WHERE datname = "                    \
                                          "current_database())) AS free FROM pg_stat_activity "  \
                                          "WHERE datname IS NOT NULL AND "                       \
                                          "usename IS NOT NULL AND pid != pg_backend_pid()) AS " \
                                          "room"
#define CONNECTIONS(condition)                                                        \
    "SELECT format('%s more may be made, and each server needs up to %s', free, ?1) " \
    "FROM " FREE_CONNECTIONS " WHERE " condition
#define NO_SYNCHRONOUS SETTING("synchronous_standby_names") " = ''"
#define LOSES_COMMITS "can lose commits, so runs may vanish and their writes be repeated"

/* clang-format off */
static const struct check of_any_database[] = {
    {SEVERITY_OK, "database",
     "SELECT format('PostgreSQL %s, database %s in %s, user %s', " SETTING("server_version") ", "
     "current_database(), " SETTING("server_encoding") ", current_user)", ""},
    {SEVERITY_FAIL, "standby",
     "SELECT 'it is a standby, and takes no writes' WHERE pg_is_in_recovery()",
     "name the primary; or name every host, and leave target_session_attrs at read-write"},
    {SEVERITY_FAIL, "rights",
     "SELECT 'transactions are read-only' WHERE NOT pg_is_in_recovery() AND "
     SETTING("default_transaction_read_only") "::boolean",
     "set default_transaction_read_only = off"},
    {SEVERITY_FAIL, "rights",
     "SELECT format('%s may not create tables in the schema %s', current_user, current_schema()) "
     "WHERE NOT has_schema_privilege(current_schema(), 'CREATE')",
     "make this user the database's owner"},
    {SEVERITY_FAIL, "rights",
     "SELECT format('%s does not own the table %s', current_user, relname) FROM pg_class c JOIN "
     "pg_namespace n ON n.oid = relnamespace WHERE nspname = current_schema() AND "
     "relname = 'reprise_schema' AND NOT pg_has_role(relowner, 'USAGE')",
     "give every server the user that made the tables"},
    {SEVERITY_WARN, "rights",
     "SELECT 'this user may not end the backends of another server, so the locks of one that froze "
     "would delay taking over its projects' WHERE EXISTS ("
     "SELECT FROM pg_stat_activity WHERE application_name ~ '^reprise [0-9]+$' AND "
     "datname = current_database() AND NOT pg_has_role(usesysid, 'USAGE') AND "
     "NOT pg_has_role('pg_signal_backend', 'USAGE'))",
     "give every server the same user"},
    {SEVERITY_OK, "connections", CONNECTIONS("free >= 2 * ?1"), ""},
    {SEVERITY_WARN, "connections", CONNECTIONS("free >= ?1 AND free < 2 * ?1"),
     "raise max_connections or the CONNECTION LIMIT, before you start two more servers"},
    {SEVERITY_FAIL, "connections", CONNECTIONS("free < ?1"),
     "raise max_connections, or the CONNECTION LIMIT of the user or the database"},
    {SEVERITY_WARN, "durability",
     "SELECT name || ' is off: a crash of its machine " LOSES_COMMITS "' FROM pg_settings "
     "WHERE name IN ('fsync', 'full_page_writes') AND setting = 'off' ORDER BY name",
     "turn it on"},
    {SEVERITY_WARN, "durability",
     "SELECT format('synchronous_commit is %s in the connection''s options: a %s " LOSES_COMMITS
     "', setting, CASE setting WHEN 'off' THEN 'crash or a failover' ELSE 'failover' END) "
     "FROM pg_settings WHERE name = 'synchronous_commit' AND setting IN ('off', 'local')",
     "take it out of the URL and PGOPTIONS"},
    {SEVERITY_WARN, "durability",
     "SELECT format('synchronous_commit is %s by default, which can lose commits; Reprise turns it "
     "on for its own sessions only', reset_val) FROM pg_settings WHERE name = 'synchronous_commit' "
     "AND reset_val IN ('off', 'local') AND setting != reset_val",
     "turn it on"},
    {SEVERITY_OK, "durability",
     "SELECT 'a commit is on disk before it is acknowledged' WHERE " SETTING("fsync") "::boolean AND "
     SETTING("full_page_writes") "::boolean AND " SETTING("synchronous_commit") " != 'off'", ""},
    {SEVERITY_NOTE, "replicas",
     "SELECT 'none is connected, so runs stand still while this database is down' WHERE "
     NO_SYNCHRONOUS " AND NOT pg_is_in_recovery() AND NOT EXISTS (SELECT FROM pg_stat_replication)", ""},
    {SEVERITY_WARN, "replicas",
     "SELECT format('%s is asynchronous: a failover to it " LOSES_COMMITS "', "
     "coalesce(nullif(application_name, ''), 'one')) FROM pg_stat_replication WHERE "
     NO_SYNCHRONOUS " OR sync_state IN ('async', 'potential')",
     "name it in synchronous_standby_names, or see that it is never promoted"},
    {SEVERITY_WARN, "replicas",
     "SELECT 'synchronous_standby_names is set, and no such standby is connected, so commits wait' "
     "WHERE NOT " NO_SYNCHRONOUS " AND NOT pg_is_in_recovery() AND NOT EXISTS (SELECT FROM "
     "pg_stat_replication WHERE coalesce(sync_state, 'sync') IN ('sync', 'quorum'))",
     "start the standby"},
    {SEVERITY_OK, "replicas",
     "SELECT application_name || CASE sync_state WHEN 'sync' THEN ' is synchronous' ELSE ' is in a "
     "quorum; a failover must choose the standby that is furthest on' END FROM pg_stat_replication "
     "WHERE sync_state IN ('sync', 'quorum')", ""},
    {SEVERITY_NOTE, "replicas",
     "SELECT 'this user may not see which are synchronous' WHERE NOT " NO_SYNCHRONOUS " AND "
     "EXISTS (SELECT FROM pg_stat_replication WHERE sync_state IS NULL)",
     "GRANT pg_read_all_stats to it"},
    {0},
};

static const struct check of_used_database[] = {
    {SEVERITY_OK, "schema",
     "SELECT format('version %s; format %s is written', version, in_use) FROM reprise_schema, formats", ""},
    {SEVERITY_NOTE, "servers",
     "SELECT 'none is running' WHERE NOT EXISTS (SELECT FROM present_servers WHERE expires_at > now())", ""},
    {SEVERITY_OK, "servers",
     "SELECT format('%s at %s is %s, with schema %s and format %s, and holds %s', epoch, "
     "coalesce(nullif(url, ''), 'no address yet'), state, schema_version, newest_format, "
     "coalesce((SELECT string_agg(project, ', ' ORDER BY project) FROM leases WHERE epoch = s.epoch), "
     "'no project')) FROM servers s WHERE epoch IN (SELECT epoch FROM present_servers WHERE "
     "expires_at > now()) ORDER BY epoch", ""},
    {SEVERITY_WARN, "servers",
     "SELECT format('%s servers advertise %s, so requests may not reach the holder of their "
     "project', count(*), url) FROM present_servers WHERE expires_at > now() AND url != '' "
     "GROUP BY url HAVING count(*) > 1",
     "give each an --advertise that leads to it alone, and not to a load balancer"},
    {SEVERITY_WARN, "servers",
     "SELECT format('the lease of %s at %s has run out', epoch, url) FROM present_servers "
     "WHERE expires_at <= now() ORDER BY epoch",
     "start a server, which takes over its projects"},
    {0},
};
/* clang-format on */

static void tell(const struct examination *exam, enum severity severity, const char *part,
                 const char *finding, const char *remedy)
{
    exam->visit(exam->arg, severity, part, finding, remedy);
}

static void run_checks(const struct examination *exam, const struct check *checks)
{
    struct error err;

    for (const struct check *check = checks; check->part; check++) {
        scoped_stmt struct stmt *stmt =
            db_query(exam->db, &err, check->query, "i", (int64_t)SERVER_CONNECTIONS);
        int more;
        while ((more = db_step(exam->db, stmt, &err)) > 0)
            tell(exam, check->severity, check->part, db_text(stmt, 0), check->remedy);
        if (more < 0)
            tell(exam, SEVERITY_FAIL, check->part, err.message, "");
    }
}

static bool verifies_host(PGconn *conn)
{
    PQconninfoOption *options = PQconninfo(conn);
    bool verifies = false;

    for (const PQconninfoOption *option = options; option && option->keyword; option++)
        if (strcmp(option->keyword, "sslmode") == 0 && option->val)
            verifies = strcmp(option->val, "verify-full") == 0;
    PQconninfoFree(options);
    return verifies;
}

static void check_tls(const struct examination *exam, PGconn *conn)
{
    static const char remedy[] = "add sslmode=verify-full, and perhaps sslrootcert, to the URL";
    const char *address = PQhostaddr(conn);
    bool is_local = !*address || strncmp(address, "127.", 4) == 0 || strcmp(address, "::1") == 0;

    if (PQsslInUse(conn) && verifies_host(conn))
        tell(exam, SEVERITY_OK, "tls", "in use, and the host's certificate is verified", "");
    else if (is_local)
        tell(exam, SEVERITY_OK, "tls", "not needed, as the database is on this machine", "");
    else
        tell(exam, SEVERITY_WARN, "tls",
             PQsslInUse(conn) ? "in use, but another host could pose as the database"
                              : "not in use, so journals cross the network in the clear",
             remedy);
}

/* Connecting has shown that it keeps sessions. Its own limit shows only when it is reached. */
static void check_pooler(const struct examination *exam, PGconn *conn)
{
    struct db *others[SERVER_CONNECTIONS - 2];
    struct error err;
    size_t count = 0;
    scoped_stmt struct stmt *stmt = db_query(exam->db, &err, "SELECT pg_backend_pid()", "");

    if (db_step(exam->db, stmt, &err) <= 0 || db_int(stmt, 0) == PQbackendPID(conn))
        return;
    /* With this connection, and the one by which the last of them tests the pooler. */
    while (count < countof(others) && (others[count] = db_connect(exam->url, &err)))
        count++;
    scoped_free char *finding =
        xprintf("it gives fewer than the %d connections of a server", SERVER_CONNECTIONS);
    if (count == countof(others))
        tell(exam, SEVERITY_OK, "pooler", "it keeps sessions, and has room for a server", "");
    else
        tell(exam, SEVERITY_FAIL, "pooler", finding, "raise its pool's size");
    while (count)
        db_close(others[--count]);
}

static void check_schema(const struct examination *exam, const struct key_secrets *secrets)
{
    struct error err;
    int version = pg_schema_inspect(exam->db, &err);

    if (secrets && key_secrets_weakness(secrets))
        tell(exam, SEVERITY_WARN, "keys", key_secrets_weakness(secrets), "");
    if (version == 0) {
        tell(exam, SEVERITY_OK, "schema", "none yet; the first server makes it", "");
        return;
    }
    if (version < 0 || db_run(exam->db, &err, "SELECT check_release(?, ?)", "ii",
                              (int64_t)pg_schema_version(), (int64_t)NEWEST_FORMAT) < 0) {
        tell(exam, SEVERITY_FAIL, "schema", err.message, "");
        return;
    }
    if (version < pg_schema_version())
        tell(exam, SEVERITY_NOTE, "schema", "a server of this release will upgrade it", "");
    run_checks(exam, of_used_database);
    if (!secrets)
        tell(exam, SEVERITY_NOTE, "keys", "not checked, as REPRISE_API_KEY is not set", "");
    else if (shared_keys_check(exam->db, secrets, &err) < 0)
        tell(exam, SEVERITY_FAIL, "keys", err.message, "");
    else
        tell(exam, SEVERITY_OK, "keys", "this server's secrets open them", "");
}

void diagnose_database(const char *url, const struct key_secrets *secrets, diagnosis_visitor *visit,
                       void *arg)
{
    struct error err;
    const struct examination exam = {url, db_connect(url, &err), visit, arg};

    if (!exam.db) {
        tell(&exam, SEVERITY_FAIL, "database", err.message,
             err.kind == ERR_UNAVAILABLE
                 ? "check REPRISE_DATABASE_URL. It must lead to a primary, and not to a standby"
                 : "");
        return;
    }
    PGconn *conn = ((struct pg_connection *)exam.db)->pipeline.conn;
    db_set_deadline(exam.db, ANSWER_MS);
    /* First, since a failure may replace `conn`. */
    check_tls(&exam, conn);
    check_pooler(&exam, conn);
    run_checks(&exam, of_any_database);
    check_schema(&exam, secrets);
    db_close(exam.db);
}
