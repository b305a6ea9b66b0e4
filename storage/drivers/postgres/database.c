/* A server's place in a database that several share: joining it, and watching for its return. */
#include "base/file.h"
#include "base/io/thread.h"
#include "base/log.h"
#include "base/mem.h"
#include "storage/directory/meta.h"
#include "storage/drivers/postgres/writer.h"
#include "storage/schema.h"
#include "storage/versions.h"

#include <limits.h>
#include <pthread.h>
#include <sys/stat.h>
#include <unistd.h>

#define RECONNECT_PAUSE_MS 200

struct member {
    struct pg_target target;
    struct pg_writer writer;
    pthread_t watcher;
    bool has_watcher;
    atomic_bool closing;
};

/* While the database is away, only this thread tries to reach it, so that no job has to wait. */
static void *watch(void *arg)
{
    struct member *member = arg;
    struct pg_target *target = &member->target;

    while (!member->closing) {
        if (!target->status->away) {
            sem_wait(&target->went_away);
            continue;
        }
        PGconn *conn = pg_session_open(target, (char[PG_BACKEND_SIZE]){0}, IGNORE_ERROR);
        if (!conn) {
            usleep(RECONNECT_PAUSE_MS * 1000);
            continue;
        }
        PQfinish(conn);
        log_info(NULL, "the database can be reached again");
        target->status->away = false;
    }
    return NULL;
}

/* Returns whether it has; or -1. */
static int has_runs(struct db *db, struct error *err)
{
    scoped_stmt struct stmt *stmt = db_query(db, err, "SELECT 1 FROM runs LIMIT 1", "");

    return db_step(db, stmt, err);
}

/* A server must not seem to have lost the runs of its directory. If they have been migrated, one
 * start without the URL would serve them a second time. */
static int check_directory(const struct database *database, struct error *err)
{
    scoped_free char *path = xprintf("%s/" DATABASE_FILE, database->directory);
    scoped_directory struct directory local = {0};

    if (access(path, F_OK) < 0)
        return 0;
    if (directory_open(&local, database->directory, DIRECTORY_SHARED, err) < 0)
        return err->kind == ERR_NOT_FOUND ? 0 : -1;
    int found = has_runs(local.db, err);
    if (found <= 0)
        return found;
    return error_set(
        err, ERR_CONFLICT, "data_foreign",
        "%s holds runs, and a server on PostgreSQL needs a data directory without any. Choose an "
        "empty one, and move the runs with `reprise migrate` if you have not",
        path);
}

/* Only one process at a time can have it, since that one holds the directory's lock. */
static int name_node(const struct database *database, char node[DIGEST_SIZE], struct error *err)
{
    scoped_buf struct buf text = {0};
    char host[HOST_NAME_MAX + 1] = "";
    struct stat directory;

    if (fstat(database->lock_fd, &directory) < 0 || gethostname(host, sizeof(host) - 1) < 0)
        return error_errno(err, "cannot identify %s", database->directory);
    /* Without it two machines might pass for one, so the name is then this start's alone. */
    if (file_read("/proc/sys/kernel/random/boot_id", KIB, &text, IGNORE_ERROR) < 0 || !text.len) {
        random_hex(node);
        return 0;
    }
    buf_printf(&text, "%s %ju %ju", host, (uintmax_t)directory.st_dev, (uintmax_t)directory.st_ino);
    sha256_hex(text.data, text.len, node);
    return 0;
}

static int take_epoch(struct database *database, struct db *db, const char *node, struct error *err)
{
    database->epoch = versions_register(db, node, err);
    return database->epoch < 0 ? -1 : 0;
}

static int join(struct database *database, struct pg_target *target, struct error *err)
{
    struct db *db = db_connect(target->url, err);
    bool joined = db && check_directory(database, err) == 0 && schema_migrate(db, err) == 0 &&
                  meta_get(db, META_INSTANCE, database->instance, err) >= 0 &&
                  name_node(database, target->node, err) == 0 &&
                  take_epoch(database, db, target->node, err) == 0;

    db_close(db);
    return joined ? 0 : -1;
}

static int open_database(struct database *database, const struct store_options *options,
                         struct error *err)
{
    struct member *member = xnew(struct member, .target.url = xstrdup(options->url));

    database->own = member;
    /* Another server may change a run at any time, unknown to this one. */
    database->revision = -1;
    sem_init(&member->target.went_away, 0, 0);
    member->writer.connection = pg_connection_new(&member->target);
    database->lock_fd = directory_lock(database->directory, err);
    if (database->lock_fd < 0 || join(database, &member->target, err) < 0)
        return -1;
    member->target.epoch = database->epoch;
    member->target.status = &database->status;
    member->has_watcher = thread_start(&member->watcher, watch, member, err) == 0;
    return member->has_watcher ? 0 : -1;
}

static void close_database(struct database *database)
{
    struct member *member = database->own;

    member->closing = true;
    sem_post(&member->target.went_away);
    if (member->has_watcher)
        pthread_join(member->watcher, NULL);
    db_close(&member->writer.connection->db);
    sem_destroy(&member->target.went_away);
    free(member->target.url);
    free(member);
}

static struct db *connect_lazily(struct database *database, struct error *err)
{
    struct member *member = database->own;

    return &pg_connection_new(&member->target)->db;
}

static int write_jobs(struct database *database, const struct jobs *jobs, bool urgent,
                      struct error *err)
{
    struct member *member = database->own;

    return pg_write(&member->writer, jobs, err);
}

const struct database_driver postgres_database = {
    .is_shared = true,
    /* Each has a savepoint. Past 64 of those, every snapshot in the database gets slower. */
    .max_group = 60,
    .open = open_database,
    .close = close_database,
    .connect = connect_lazily,
    .read = pg_read,
    .write = write_jobs,
};
