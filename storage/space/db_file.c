#include "storage/space/db_file.h"

#include "base/log.h"
#include "base/mem.h"
#include "storage/drivers/sqlite/connection.h"
#include "storage/space/disk.h"
#include "storage/space/reserve.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <libgen.h>
#include <sqlite3.h>
#include <sys/param.h>
#include <sys/stat.h>

#define INCREMENTAL 2 /* Of PRAGMA auto_vacuum. */
/* For what the search index writes as it commits. */
#define SLACK_BYTES ((int64_t)(64 * KIB))
#define GROWTH_BYTES ((int64_t)(256 * KIB))
#define MAX_IN_MEMORY_BYTES ((int64_t)(64 * MIB))
#define MAX_SHRINK_PAGES 1024
/* Moving a page writes it, those that point to it, and their entries in the pointer map. */
#define LOGGED_PER_MOVE 8

struct db_file {
    struct db *db;
    struct reserve *reserve;
    char *directory, *log_path;
    int fd;
    int64_t page_bytes, bytes;
    int64_t log_bytes; /* When the transaction began. */
    bool tight, shrinking;
};

static int read_number(struct db_file *file, const char *sql, int64_t *number, struct error *err)
{
    scoped_stmt struct stmt *stmt = db_query(file->db, err, sql, "");

    if (db_step(file->db, stmt, err) < 0)
        return -1;
    *number = db_int64(stmt, 0);
    return 0;
}

static int measure(struct db_file *file, struct error *err)
{
    int64_t pages = 0;

    if (read_number(file, "PRAGMA page_count", &pages, err) < 0)
        return -1;
    file->bytes = pages * file->page_bytes;
    return 0;
}

struct db_file *db_file_open(struct db *db, const char *path, struct reserve *reserve,
                             struct error *err)
{
    scoped_free char *copy = xstrdup(path);
    struct db_file *file = xnew(struct db_file, db, reserve, xstrdup(dirname(copy)),
                                xprintf("%s-wal", path), .fd = -1);

    /* Debian's SQLite would write zeroes over all that is deleted, and through the log. */
    if (read_number(file, "PRAGMA page_size", &file->page_bytes, err) == 0 &&
        measure(file, err) == 0 && db_script(db, "PRAGMA secure_delete = FAST", err) == 0 &&
        (file->bytes || db_script(db, "PRAGMA auto_vacuum = INCREMENTAL", err) == 0)) {
        reserve_resize(reserve, file->bytes);
        file->fd = open(path, O_WRONLY | O_CLOEXEC);
        if (file->fd >= 0)
            return file;
        error_errno(err, "cannot open %s", path);
    }
    db_file_close(file);
    return NULL;
}

void db_file_close(struct db_file *file)
{
    if (!file)
        return;
    close_indirect(&file->fd);
    free(file->directory);
    free(file->log_path);
    free(file);
}

/* Only the size: once its times have been asked for, Linux updates the inode at the next write. */
static int64_t log_bytes(const struct db_file *file)
{
    struct statx status;

    return statx(AT_FDCWD, file->log_path, 0, STATX_SIZE, &status) < 0 ? 0
                                                                       : (int64_t)status.stx_size;
}

int db_file_begin(struct db_file *file, bool tight, struct error *err)
{
    if (tight)
        db_checkpoint(file->db, SQLITE_CHECKPOINT_RESTART);
    file->tight = tight;
    file->log_bytes = log_bytes(file);
    return db_run(file->db, err, "BEGIN IMMEDIATE", "");
}

/* Past the file's end, where SQLite does not see it. Not every file system can do that. */
static int allocate(struct db_file *file, struct error *err)
{
    int64_t needed = file->bytes + (file->tight ? 0 : SLACK_BYTES);
    struct stat status;

    if (fstat(file->fd, &status) < 0 || MAX(status.st_size, status.st_blocks * 512) >= needed)
        return 0;
    needed += file->tight ? 0 : GROWTH_BYTES;
    if (fallocate(file->fd, FALLOC_FL_KEEP_SIZE, status.st_size, needed - status.st_size) < 0 &&
        (errno == ENOSPC || errno == EDQUOT))
        return disk_full(file->directory, err);
    return 0;
}

int db_file_commit(struct db_file *file, struct error *err)
{
    if (measure(file, err) < 0 || allocate(file, err) < 0 ||
        db_run(file->db, err, "COMMIT", "") < 0)
        return -1;
    reserve_resize(file->reserve, file->bytes);
    return 0;
}

void db_file_roll_back(struct db_file *file, const struct error *why)
{
    if (db_in_transaction(file->db))
        db_run(file->db, IGNORE_ERROR, "ROLLBACK", "");
    if (why->kind != ERR_DISK_FULL)
        return;
    /* One large transaction must not leave the disk full for all others. */
    if (log_bytes(file) - file->log_bytes >= reserve_size_for(0))
        db_checkpoint(file->db, SQLITE_CHECKPOINT_TRUNCATE);
    reserve_note_full(file->reserve);
}

static int rewrite(struct db_file *file, struct error *err)
{
    int64_t mode = 0, free_pages = 0;
    struct disk disk;

    if (read_number(file, "PRAGMA auto_vacuum", &mode, err) < 0)
        return -1;
    if (mode == INCREMENTAL)
        return 0;
    if (measure(file, err) < 0 || disk_measure(file->directory, &disk, err) < 0 ||
        read_number(file, "PRAGMA freelist_count", &free_pages, err) < 0)
        return -1;
    int64_t used = file->bytes - free_pages * file->page_bytes;
    bool in_memory = used <= MAX_IN_MEMORY_BYTES;
    /* One copy goes through the log, and another may be a temporary file on the same disk. */
    int64_t needed = (in_memory ? 1 : 2) * (used + used / 16);
    if (disk.free < needed)
        return error_set(err, ERR_DISK_FULL, "disk_full",
                         "that needs %" PRId64 " MiB of free space", needed / (int64_t)MIB + 1);
    log_info(NULL, "rewriting the database once, so that deleting runs gives space back");
    int status = db_script(file->db,
                           in_memory ? "PRAGMA auto_vacuum = INCREMENTAL; VACUUM"
                                     : "PRAGMA temp_store = FILE; "
                                       "PRAGMA auto_vacuum = INCREMENTAL; VACUUM",
                           err);
    db_script(file->db, "PRAGMA temp_store = MEMORY", IGNORE_ERROR);
    db_checkpoint(file->db, SQLITE_CHECKPOINT_TRUNCATE);
    if (status < 0 || measure(file, err) < 0)
        return -1;
    reserve_resize(file->reserve, file->bytes);
    return 0;
}

void db_file_make_shrinkable(struct db_file *file)
{
    struct error err;

    if (rewrite(file, &err) < 0)
        log_warn(NULL, "the database cannot shrink until it has been rewritten: %s", err.message);
}

int db_file_shrink(struct db_file *file, bool tight, struct error *err)
{
    int64_t mode = 0, free_pages = 0;

    if (read_number(file, "PRAGMA auto_vacuum", &mode, err) < 0 ||
        read_number(file, "PRAGMA freelist_count", &free_pages, err) < 0)
        return -1;
    /* That holds all writes up, which on a full disk are held up anyway. */
    if (mode != INCREMENTAL && tight && free_pages)
        db_file_make_shrinkable(file);
    if (mode != INCREMENTAL)
        return 0;
    if (free_pages * file->page_bytes < (tight || file->shrinking ? 1 : GROWTH_BYTES)) {
        /* The file is cut when the log has been copied into it. */
        if (file->shrinking || tight)
            db_checkpoint(file->db, SQLITE_CHECKPOINT_RESTART);
        file->shrinking = false;
        return 0;
    }
    int64_t pages = reserve_size_for(file->bytes) / LOGGED_PER_MOVE / file->page_bytes;
    scoped_free char *sql =
        xprintf("PRAGMA incremental_vacuum(%" PRId64 ")", MIN(pages, MAX_SHRINK_PAGES));
    file->shrinking = true;
    if (db_file_begin(file, tight, err) == 0 && db_script(file->db, sql, err) == 0 &&
        db_file_commit(file, err) == 0)
        return 1;
    db_file_roll_back(file, err);
    return -1;
}
