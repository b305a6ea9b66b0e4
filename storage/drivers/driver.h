/* What a driver gives to db.c, for one connection, and to store.c, for a server's database. */
#pragma once

#include "base/crypto.h"
#include "storage/db.h"
#include "storage/store.h"

#include <stdarg.h>
#include <stdatomic.h>
#include <sys/queue.h>

/* A driver's own structs begin with these. */
struct db {
    const struct db_driver *driver;
};
struct stmt {
    const struct db_driver *driver;
};

/* As in storage/db.h. */
struct db_driver {
    bool is_shared;
    void (*close)(struct db *db);
    void (*set_deadline)(struct db *db, int ms); /* May be NULL. */
    struct stmt *(*query)(struct db *db, struct error *err, bool scans, const char *sql,
                          const char *types, va_list *args);
    int (*step)(struct db *db, struct stmt *stmt, struct error *err);
    int (*run)(struct db *db, struct error *err, const char *sql, const char *types, va_list *args);
    int (*script)(struct db *db, const char *sql, struct error *err);
    int (*read_range)(struct db *db, const char *table, const char *column, int64_t rowid,
                      size_t offset, size_t len, struct buf *out, struct error *err);
    bool (*in_transaction)(struct db *db);
    int64_t (*int64)(struct stmt *stmt, int column);
    double (*real)(struct stmt *stmt, int column);
    bool (*is_null)(struct stmt *stmt, int column);
    size_t (*size)(struct stmt *stmt, int column);
    const char *(*text)(struct stmt *stmt, int column); /* Or the bytes of binary data. */
    void (*release)(struct stmt *stmt);
};

struct job {
    STAILQ_ENTRY(job) link;
    struct store *store;
    store_job *run;
    store_done *done;
    void *arg;
    bool failed;
    struct error err;
};
STAILQ_HEAD(jobs, job);

/* How a shared database stands, for every thread. With SQLite all stay false. */
struct database_status {
    atomic_bool away;     /* No connection could be made, and none has been since. */
    atomic_bool in_doubt; /* The writer is looking up a commit. */
    atomic_bool deposed;
    atomic_bool lost_commits; /* Which is then why it is deposed. */
    atomic_bool stopping;     /* No wait is to last long. */
};

/* store.c sets the first three, and the driver's open() the rest. */
struct database {
    const char *directory;
    struct reserve *reserve;
    int lock_fd; /* The directory's, once open() has taken it; else -1. */
    char instance[DIGEST_SIZE];
    int64_t epoch;
    _Atomic int64_t revision;
    struct database_status status;
    void *own; /* The driver's. */
};

struct database_driver {
    bool is_shared;
    int max_group; /* Jobs in one commit. */
    /* close() follows, whatever the outcome, and after every connection's db_close(). */
    int (*open)(struct database *database, const struct store_options *options, struct error *err);
    void (*close)(struct database *database);
    /* A connection other than the writer's. */
    struct db *(*connect)(struct database *database, struct error *err);
    /* Runs a job on such a connection, in one snapshot. */
    int (*read)(struct db *db, store_job *job, void *arg, struct error *err);

    /* The rest run on the writer's thread. */

    /* Runs the jobs in one transaction, and commits it. A job's own failure is undone alone, and
     * noted in the job. Returns 1 if something was stored, 0 if there was nothing to, or -1. */
    int (*write)(struct database *database, const struct jobs *jobs, bool urgent,
                 struct error *err);
    /* After a write at the server's start. May be NULL. */
    void (*wrote_at_start)(struct database *database);
    /* Gives some space back to the disk. Returns 1 if there is more, 0 if not, or -1. May be NULL.
     */
    int (*shrink)(struct database *database, struct error *err);
};

extern const struct database_driver sqlite_database, postgres_database;

/* Fails with `deposed` or `database_unavailable` if the status says so. */
int database_available(const struct database_status *status, struct error *err);
