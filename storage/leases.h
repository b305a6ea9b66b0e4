/* The servers that share a database, and their leases on projects. For PostgreSQL alone. "Own" is
 * the server whose connection it is. */
#pragma once

#include "base/buf.h"
#include "base/error.h"
#include "base/map.h"
#include "server/policy/catalog.h"

#define LEASE_MS 6000

struct db;

enum server_state {
    SERVER_STARTING,
    SERVER_LIVE,
    SERVER_LEAVING,
    SERVER_GONE, /* Deposed or stopped, within the last minutes, and not started again. */
};

/* What a server says of itself. */
struct server_profile {
    enum server_state state;
    bool paused;
    char *url, *tls_key;
    char *projects; /* Those of its configuration, with spaces between them. */
};

void server_profile_free(struct server_profile *profile);

struct server_row {
    int64_t epoch;
    enum server_state state;
    bool paused;
    bool is_fresh;       /* At least half of its lease is left. */
    bool is_expired;     /* None is. */
    bool is_settled;     /* It has been live for a few seconds. */
    bool is_predecessor; /* An earlier start on the own data directory, not yet marked stopped. */
    char *url, *tls_key;
    struct map projects; /* A set, whose values are only not NULL. */
};

struct lease_row {
    char project[NAME_SIZE];
    int64_t epoch; /* 0 if it needs a holder. */
    bool leaving;
};

/* `{0}` is empty. */
struct lease_table {
    struct server_row *servers; /* By epoch. */
    struct lease_row *leases;   /* By project. */
    size_t server_count, lease_count;
};

/* Fills an empty table, which the caller frees even on failure. */
int leases_read(struct db *db, struct lease_table *table, struct error *err);
void lease_table_free(struct lease_table *table);
/* These two give NULL if there is none. */
const struct server_row *lease_table_server(const struct lease_table *table, int64_t epoch);
const struct lease_row *lease_table_lease(const struct lease_table *table, const char *project);

/* Extends all own leases to LEASE_MS from now. Returns 0 if the server has been deposed; or -1. */
int leases_renew(struct db *db, const struct server_profile *profile, struct error *err);
/* Takes those of the projects that are free. Their names have spaces between them. */
int leases_take(struct db *db, const char *projects, struct error *err);
/* Marks those that are own as being handed over. */
int leases_mark_leaving(struct db *db, const char *projects, struct error *err);
int leases_release(struct db *db, const char *project, struct error *err);
/* Closes a server's fence and frees its projects. Unless it is known to have stopped, that happens
 * only if its lease has run out. Returns whether it did; or -1. */
int leases_depose(struct db *db, int64_t epoch, bool has_stopped, struct error *err);
/* Records that the own server has stopped, and frees its projects. */
int leases_stop(struct db *db, struct error *err);
/* Appends the address that the database was reached at; nothing for a Unix socket. */
int leases_database_host(struct db *db, struct buf *host, struct error *err);
/* Removes the servers that went a day ago, unless a write of theirs is still in doubt. */
int leases_tidy(struct db *db, struct error *err);
