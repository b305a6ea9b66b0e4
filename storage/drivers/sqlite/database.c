/* A server's database in its data directory. */
#include "base/mem.h"
#include "storage/directory/last_commit.h"
#include "storage/directory/meta.h"
#include "storage/drivers/driver.h"
#include "storage/drivers/sqlite/connection.h"
#include "storage/index/steps.h"
#include "storage/schema.h"
#include "storage/space/db_file.h"
#include "storage/space/reserve.h"

#include <errno.h>
#include <sqlite3.h>
#include <unistd.h>

struct writer {
    struct db *db;
    struct db_file *file;
    int last_commit_fd;
};

/* Fails only if the whole transaction is lost; a job's own failure is undone alone. */
static int write_one(struct db *db, struct job *job, struct error *err)
{
    if (db_run(db, err, "SAVEPOINT job", "") < 0)
        return -1;
    job->failed = job->run(db, job->arg, &job->err) < 0;
    if (job->failed && (!db_in_transaction(db) || job->err.kind == ERR_DISK_FULL)) {
        *err = job->err;
        return -1;
    }
    if (job->failed && db_run(db, err, "ROLLBACK TO job", "") < 0)
        return -1;
    return db_run(db, err, "RELEASE job", "");
}

/* `changes` is what db_changes() gave when the transaction began. */
static int commit(struct database *database, int64_t changes, struct error *err)
{
    const struct writer *writer = database->own;
    struct db *db = writer->db;

    if (db_changes(db) != changes && meta_count_commit(db, err) < 0)
        return -1;
    int64_t number = meta_commits(db, err);
    int64_t revision = number < 0 ? -1 : meta_revisions(db, err);
    /* Readers see the change before this thread hears that it is committed. */
    if (revision != database->revision)
        database->revision = -1;
    if (revision < 0 || db_file_commit(writer->file, err) < 0)
        return -1;
    database->revision = revision;
    last_commit_write(writer->last_commit_fd, database->instance, number);
    return 0;
}

static int transact(struct database *database, const struct jobs *jobs, bool urgent,
                    struct error *err)
{
    const struct writer *writer = database->own;

    if (!urgent && reserve_admit(database->reserve, 0, err) < 0)
        return -1;
    bool lent = urgent && reserve_lend(database->reserve);
    int64_t changes = db_changes(writer->db);
    int status = db_file_begin(writer->file, lent, err);
    for (struct job *job = STAILQ_FIRST(jobs); job && status == 0; job = STAILQ_NEXT(job, link))
        status = write_one(writer->db, job, err);
    if (status == 0)
        status = commit(database, changes, err);
    if (status < 0)
        db_file_roll_back(writer->file, err);
    if (lent)
        reserve_recall(database->reserve);
    return status < 0 ? -1 : db_changes(writer->db) != changes;
}

static void wrote_at_start(struct database *database)
{
    const struct writer *writer = database->own;

    /* After a restore the number has gone down, and must not come back. */
    fdatasync(writer->last_commit_fd);
}

static int shrink(struct database *database, struct error *err)
{
    const struct writer *writer = database->own;
    bool lent = reserve_lend(database->reserve);
    int more = db_file_shrink(writer->file, lent, err);

    if (lent)
        reserve_recall(database->reserve);
    return more;
}

static int read_job(struct db *db, store_job *job, void *arg, struct error *err)
{
    int status = db_run(db, err, "BEGIN", "") < 0 ? -1 : job(db, arg, err);

    if (db_in_transaction(db))
        db_run(db, IGNORE_ERROR, "ROLLBACK", "");
    return status;
}

static char *database_path(const char *directory)
{
    return xprintf("%s/" DATABASE_FILE, directory);
}

static struct db *open_reader(struct database *database, struct error *err)
{
    scoped_free char *path = database_path(database->directory);
    struct db *db = db_open(path, false, err);

    /* The first read opens the log, for which there may be no descriptor later. */
    if (db && db_run(db, err, "SELECT 1 FROM meta", "") == 0)
        return db;
    db_close(db);
    return NULL;
}

int store_inspect(const char *directory, struct identity_waivers waivers, struct error *err)
{
    scoped_free char *path = database_path(directory);
    scoped_directory struct directory found = {0};

    if (access(directory, R_OK | W_OK | X_OK) < 0 && errno != ENOENT)
        return error_errno(err, "cannot write to %s", directory);
    if (access(path, R_OK | W_OK) < 0 && errno != ENOENT)
        return error_errno(err, "cannot write to %s", path);
    if (directory_open(&found, directory, DIRECTORY_SHARED, err) < 0)
        return -1;
    return identity_check(&found, waivers, err);
}

/* Whatever it refuses, it has not opened for writing. */
static int take_directory(struct database *database, struct identity_waivers waivers,
                          struct error *err)
{
    scoped_directory struct directory found = {0};

    if (directory_open(&found, database->directory, DIRECTORY_ALONE, err) < 0
            ? err->kind != ERR_NOT_FOUND
            : identity_check(&found, waivers, err) < 0)
        return -1;
    database->lock_fd = found.lock;
    found.lock = -1;
    return 0;
}

static int prepare_database(struct database *database, struct db *db, struct error *err)
{
    const struct writer *writer = database->own;

    if (db_script(
            db,
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA temp_store = MEMORY;"
            "PRAGMA journal_size_limit = 67108864;",
            err) < 0 ||
        schema_migrate(db, err) < 0 || steps_build_index(db, err) < 0)
        return -1;
    db_file_make_shrinkable(writer->file);
    return meta_get(db, META_INSTANCE, database->instance, err) < 0 ? -1 : 0;
}

static int open_writer(struct database *database, const char *path, struct error *err)
{
    struct writer *writer = database->own;

    writer->db = db_open(path, true, err);
    if (!writer->db)
        return -1;
    writer->file = db_file_open(writer->db, path, database->reserve, err);
    if (!writer->file || prepare_database(database, writer->db, err) < 0)
        return error_set(err, err->kind, err->code, "%s: %s", path, err->message);
    if (identity_establish(writer->db, database->directory, database->instance, err) < 0)
        return -1;
    writer->last_commit_fd = last_commit_open(database->directory);
    return 0;
}

static int open_database(struct database *database, const struct store_options *options,
                         struct error *err)
{
    scoped_free char *path = database_path(database->directory);

    database->own = xnew(struct writer, .last_commit_fd = -1);
    /* Counting takes a global lock at each allocation. This has no effect once SQLite is in use. */
    sqlite3_config(SQLITE_CONFIG_MEMSTATUS, 0);
    if (take_directory(database, options->waivers, err) < 0)
        return -1;
    bool lent = reserve_lend(database->reserve);
    int status = open_writer(database, path, err);
    if (lent)
        reserve_recall(database->reserve);
    return status;
}

static void close_database(struct database *database)
{
    struct writer *writer = database->own;

    /* The writer closes last, and so folds the log into the database. */
    db_close(writer->db);
    close_indirect(&writer->last_commit_fd);
    db_file_close(writer->file);
    free(writer);
}

const struct database_driver sqlite_database = {
    .max_group = 256,
    .open = open_database,
    .close = close_database,
    .connect = open_reader,
    .read = read_job,
    .write = transact,
    .wrote_at_start = wrote_at_start,
    .shrink = shrink,
};
