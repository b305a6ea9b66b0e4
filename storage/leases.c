#include "storage/leases.h"

#include "base/mem.h"
#include "storage/db.h"

#include <stdio.h>
#include <string.h>

#define PRESENT "state IN ('starting', 'live', 'leaving')"
#define IS_PREDECESSOR                                 \
    "(state != 'stopped' AND epoch < own_epoch() AND " \
    "node = (SELECT node FROM servers WHERE epoch = own_epoch()))"

static const char *const state_names[] = {"starting", "live", "leaving"};

static enum server_state state_of(const char *name)
{
    enum server_state state = SERVER_STARTING;

    while (state < SERVER_GONE && strcmp(name, state_names[state]) != 0)
        state++;
    return state;
}

static int read_servers(struct db *db, struct lease_table *table, struct error *err)
{
    scoped_stmt struct stmt *stmt = db_query(
        db, err,
        "SELECT epoch, state, paused, expires_at > clock_timestamp() + ? * interval '1 ms', "
        "expires_at < clock_timestamp(), live_at < clock_timestamp() - interval '3 "
        "s', " IS_PREDECESSOR ", url, tls_key, array_to_string(projects, ' ') FROM servers s "
        "WHERE " PRESENT " OR " IS_PREDECESSOR " OR (expires_at > now() - interval '5 min' AND "
        "NOT EXISTS (SELECT FROM servers WHERE node = s.node AND epoch > s.epoch AND "
        "live_at IS NOT NULL)) ORDER BY epoch",
        "i", (int64_t)LEASE_MS / 2);
    int more;

    while ((more = db_step(db, stmt, err)) > 0) {
        struct server_row *server = array_push(table->servers, table->server_count);
        scoped_free char *names = xstrdup(db_text(stmt, 9));
        *server = (struct server_row){.epoch = db_int64(stmt, 0),
                                      .state = state_of(db_text(stmt, 1)),
                                      .paused = db_int(stmt, 2),
                                      .is_fresh = db_int(stmt, 3),
                                      .is_expired = db_int(stmt, 4),
                                      .is_settled = db_int(stmt, 5),
                                      .is_predecessor = db_int(stmt, 6),
                                      .url = xstrdup(db_text(stmt, 7)),
                                      .tls_key = xstrdup(db_text(stmt, 8))};
        for (char *rest = names, *name; (name = strsep(&rest, " "));)
            map_put(&server->projects, name, table);
    }
    return more;
}

static int read_leases(struct db *db, struct lease_table *table, struct error *err)
{
    scoped_stmt struct stmt *stmt =
        db_query(db, err,
                 "SELECT project, epoch, leaving FROM leases FULL JOIN wanted_projects "
                 "USING (project) ORDER BY project",
                 "");
    int more;

    while ((more = db_step(db, stmt, err)) > 0) {
        struct lease_row *lease = array_push(table->leases, table->lease_count);
        *lease = (struct lease_row){.epoch = db_int64(stmt, 1), .leaving = db_int(stmt, 2)};
        snprintf(lease->project, sizeof(lease->project), "%s", db_text(stmt, 0));
    }
    return more;
}

int leases_read(struct db *db, struct lease_table *table, struct error *err)
{
    return read_leases(db, table, err) < 0 ? -1 : read_servers(db, table, err);
}

void server_profile_free(struct server_profile *profile)
{
    free(profile->url);
    free(profile->tls_key);
    free(profile->projects);
}

void lease_table_free(struct lease_table *table)
{
    for (size_t i = 0; i < table->server_count; i++) {
        free(table->servers[i].url);
        free(table->servers[i].tls_key);
        map_free(&table->servers[i].projects);
    }
    free(table->servers);
    free(table->leases);
    *table = (struct lease_table){0};
}

const struct server_row *lease_table_server(const struct lease_table *table, int64_t epoch)
{
    for (size_t i = 0; i < table->server_count; i++)
        if (table->servers[i].epoch == epoch)
            return &table->servers[i];
    return NULL;
}

static int compare_project(const void *project, const void *lease)
{
    return strcmp(project, ((const struct lease_row *)lease)->project);
}

const struct lease_row *lease_table_lease(const struct lease_table *table, const char *project)
{
    return table->lease_count ? bsearch(project, table->leases, table->lease_count,
                                        sizeof(*table->leases), compare_project)
                              : NULL;
}

/* Takes a statement that gives one number. */
static int read_number(struct db *db, struct stmt *query, struct error *err)
{
    scoped_stmt struct stmt *stmt = query;
    int found = db_step(db, stmt, err);

    return found <= 0 ? found : db_int(stmt, 0);
}

int leases_renew(struct db *db, const struct server_profile *profile, struct error *err)
{
    return read_number(
        db,
        db_query(db, err,
                 "UPDATE servers SET expires_at = clock_timestamp() + ?1 * interval '1 ms', "
                 "state = ?2, paused = ?3 != 0, url = ?4, tls_key = ?5, "
                 "projects = string_to_array(?6, ' '), "
                 "live_at = coalesce(live_at, CASE WHEN ?2 = 'live' THEN clock_timestamp() END) "
                 "WHERE epoch = own_epoch() AND " PRESENT " RETURNING 1",
                 "isisss", (int64_t)LEASE_MS, state_names[profile->state], (int64_t)profile->paused,
                 profile->url, profile->tls_key, profile->projects),
        err);
}

int leases_take(struct db *db, const char *projects, struct error *err)
{
    return db_run(db, err, "SELECT take_lease(name) FROM unnest(string_to_array(?, ' ')) name", "s",
                  projects);
}

int leases_mark_leaving(struct db *db, const char *projects, struct error *err)
{
    return db_run(db, err,
                  "UPDATE leases SET leaving = true "
                  "WHERE epoch = own_epoch() AND project = ANY (string_to_array(?, ' '))",
                  "s", projects);
}

int leases_release(struct db *db, const char *project, struct error *err)
{
    return db_run(db, err, "DELETE FROM leases WHERE project = ? AND epoch = own_epoch()", "s",
                  project);
}

int leases_depose(struct db *db, int64_t epoch, bool has_stopped, struct error *err)
{
    return read_number(
        db, db_query(db, err, "SELECT depose(?, ? != 0)", "ii", epoch, (int64_t)has_stopped), err);
}

int leases_stop(struct db *db, struct error *err)
{
    return db_run(db, err, "SELECT depose(own_epoch(), true)", "");
}

int leases_database_host(struct db *db, struct buf *host, struct error *err)
{
    scoped_stmt struct stmt *stmt = db_query(db, err, "SELECT host(inet_server_addr())", "");

    if (db_step(db, stmt, err) <= 0)
        return -1;
    buf_puts(host, db_text(stmt, 0));
    return 0;
}

int leases_tidy(struct db *db, struct error *err)
{
    return db_run(db, err,
                  "DELETE FROM servers WHERE epoch IN (SELECT epoch FROM servers s "
                  "WHERE NOT " PRESENT " AND expires_at < now() - interval '1 day' AND NOT EXISTS "
                  "(SELECT FROM late_writes w JOIN ledger USING (family, id) "
                  "WHERE w.epoch = s.epoch AND outcome = 0) FOR UPDATE SKIP LOCKED)",
                  "");
}
