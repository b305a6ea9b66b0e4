/*
 * The data directory and its database. One thread writes, and groups the jobs that are waiting
 * into one durable commit. Reads run on other threads. Completions run on the event loop.
 */
#pragma once

#include "base/error.h"
#include "storage/directory/identity.h"

#include <stdbool.h>
#include <stdint.h>

struct db;
struct event_base;
struct reserve;
struct store;

/* Runs off the loop, so it touches only `db` and what `arg` alone owns. */
typedef int store_job(struct db *db, void *arg, struct error *err);
/* Runs once on the loop, never before the call that queued the job returns. */
typedef void store_done(void *arg, const struct error *err);

/* The strings are copied. */
struct store_options {
    const char *directory;
    const char *url; /* Of a PostgreSQL that servers share; or NULL for the directory's SQLite. */
    struct identity_waivers waivers;
};

/* Makes a new directory, or takes the lock of one and migrates its schema. Fails with `data_locked`
 * if another server has it; and with `data_too_new` or `data_damaged`, leaving it untouched. */
struct store *store_open(struct event_base *base, const struct store_options *options,
                         struct error *err);
/* Finishes every queued job and its completion first. */
void store_close(struct store *store);
/* Waits until every queued job, and any that its completion queues, has completed. */
void store_drain(struct store *store);
/* Looks at a directory, perhaps in use, without changing it: can a server write there, and would
 * it start? Fails with ERR_NOT_FOUND if the directory is new. */
int store_inspect(const char *directory, struct identity_waivers waivers, struct error *err);

/* The job is atomic, and durable when `done` has no error. Jobs run in the order queued.
 * A commit whose reply is lost is looked up, however long that takes. Only a store that has stopped
 * waiting, or is deposed, may give that up: the job fails with `commit_unknown`, and the store is
 * deposed. Any other error means that nothing was committed. */
typedef void store_write_function(struct store *store, store_job *job, store_done *done, void *arg);
store_write_function store_write;
/* For deleting, cancelling and revoking: may use the reserve of a full disk. The pages that it
 * frees are then given back to the disk, in the background. */
store_write_function store_write_urgent;
/* The job sees one snapshot, which holds every write that has completed. Projects share the
 * threads as in offload_run(). */
typedef void store_read_function(struct store *store, const char *project, store_job *job,
                                 store_done *done, void *arg);
/* Each has threads of its own. The last two give way to all else that wants the processor. */
store_read_function store_read;
store_read_function store_lookup;     /* For a few rows found by their keys. */
store_read_function store_read_piece; /* For a piece or a page of a run's contents. */
store_read_function store_read_long;  /* For whole journals. One runs at a time, to bound memory. */
/* A read on the caller's own thread, for the server's start, before the loop runs. */
int store_read_at_start(struct store *store, store_job *job, void *arg, struct error *err);
/* Likewise an urgent write, before any other has been queued. */
int store_write_at_start(struct store *store, store_job *job, void *arg, struct error *err);

/* Whether other servers may use the same database. This and the next six are safe on any thread,
 * and do not block. */
bool store_is_shared(const struct store *store);
/* This start's row of `servers`, or 0 if the store is not shared. */
int64_t store_epoch(const struct store *store);
/* Fails with `deposed`, or with `database_unavailable` while the database is known to be away. */
int store_available(const struct store *store, struct error *err);
/* Whether its fence was found closed, or the database has lost commits. It then never writes again.
 */
bool store_deposed(const struct store *store);
/* Whether that is because the database lacks commits that it acknowledged. */
bool store_lost_commits(const struct store *store);
/* For whoever learns that in another way. */
void store_set_deposed(struct store *store);
/* At shutdown. From now on, a database that is away or silent is waited for only a few seconds. */
void store_stop_waiting(struct store *store);
/* A further connection to a shared store's database, under its epoch, as db_connect() gives, but
 * made at its first use. What it writes passes no fence. Close it before the store. */
struct db *store_connect(struct store *store);

/* False unless store_available(); while the disk is full; and from a commit that failed until one
 * stores something, or half a minute has passed without a failure. */
bool store_writable(const struct store *store);
/* Whether the data directory's disk is full, or such a commit failed for want of room. */
bool store_is_full(const struct store *store);

/* A number that stays the same while no run that has ended is changed or deleted. It is -1 from
 * before such a change can be read until a commit has succeeded; and always if the store is shared.
 */
int64_t store_revision(const struct store *store);

struct reserve *store_reserve(const struct store *store);
const char *store_directory(const struct store *store);
/* A random name that the database was given when it was made. */
const char *store_instance(const struct store *store);
