#include "storage/backup.h"

#include "base/file.h"
#include "storage/blobs.h"
#include "storage/db.h"
#include "storage/schema.h"

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <unistd.h>

static const char *const key_files[] = {"signing.key", "admin.key"};

/* Returns 1 if it was copied, and 0 if there is no such file. */
static int copy_file(const char *directory, const char *draft, const char *name, struct error *err)
{
    scoped_free char *source = xprintf("%s/%s", directory, name);
    scoped_free char *copy = xprintf("%s/%s", draft, name);
    scoped_fd int from = open(source, O_RDONLY | O_CLOEXEC);
    ssize_t sent = -1;

    if (from < 0)
        return errno == ENOENT ? 0 : error_errno(err, "cannot read %s", source);
    scoped_fd int to = open(copy, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    while (to >= 0 && (sent = sendfile(to, from, NULL, BLOB_MAX_BYTES)) > 0)
        continue;
    return sent < 0 || fsync(to) < 0 ? error_errno(err, "cannot copy %s", source) : 1;
}

static int sync_path(const char *path, struct error *err)
{
    scoped_fd int fd = open(path, O_RDONLY | O_CLOEXEC);

    return fd < 0 || fsync(fd) < 0 ? error_errno(err, "cannot write %s", path) : 0;
}

/* Not in `restored_runs`: the copy keeps its version, so that the server before an upgrade can
 * still open it. */
static int mark_copy(const char *copy, struct error *err)
{
    struct db *db = db_open(copy, true, err);
    int status = db ? db_run(db, err, "REPLACE INTO meta VALUES ('backup', '')", "") : -1;

    db_close(db);
    return status;
}

static int copy_database(const char *source, const char *copy, struct error *err)
{
    /* Made here, for its mode. */
    if (file_publish(copy, "", 0, err) < 0)
        return -1;
    struct db *db = db_open(source, false, err);
    int status =
        !db || schema_inspect(db, err) < 0 ? -1 : db_run(db, err, "VACUUM INTO ?", "s", copy);
    db_close(db);
    if (status >= 0)
        status = mark_copy(copy, err);
    if (status < 0 && err->kind == ERR_DISK_FULL)
        return error_set(err, err->kind, err->code, "the disk that the backup goes to is full");
    return status < 0 ? -1 : sync_path(copy, err);
}

static int count_runs(struct db *db, struct backup_report *report, struct error *err)
{
    scoped_stmt sqlite3_stmt *stmt = db_query(
        db, err, "SELECT count(*), sum(status IN ('queued', 'running', 'waiting')) FROM runs", "");

    if (db_step(db, stmt, err) < 0)
        return -1;
    report->runs = sqlite3_column_int64(stmt, 0);
    report->unfinished = sqlite3_column_int64(stmt, 1);
    return 0;
}

static int copy_blobs(struct db *db, const char *directory, const char *draft,
                      struct backup_report *report, struct error *err)
{
    scoped_free char *from = xprintf("%s/blobs", directory);
    scoped_free char *to = xprintf("%s/blobs", draft);
    scoped_stmt sqlite3_stmt *stmt =
        db_query(db, err,
                 "SELECT digest FROM run_blobs UNION SELECT digest FROM files "
                 "UNION SELECT digest FROM checkpoint_parts",
                 "");
    int found;

    if (file_make_directory(to, err) < 0)
        return -1;
    while ((found = db_step(db, stmt, err)) > 0) {
        const char *digest = db_text(stmt, 0);
        int copied = blob_digest_valid(digest) ? copy_file(from, to, digest, err) : 0;
        if (copied < 0)
            return -1;
        report->blobs += copied;
        report->missing += !copied;
    }
    return found < 0 ? -1 : sync_path(to, err);
}

static int fill(const char *directory, const char *draft, struct backup_report *report,
                struct error *err)
{
    scoped_free char *source = xprintf("%s/reprise.db", directory);
    scoped_free char *copy = xprintf("%s/reprise.db", draft);

    if (access(source, R_OK) < 0)
        return error_errno(err, "cannot read %s", source);
    /* Before the snapshot, so that no blob that it names can be removed. */
    scoped_fd int lock = blobs_lock(directory, LOCK_SH, err);
    if (lock < 0 || copy_database(source, copy, err) < 0)
        return -1;
    struct db *db = db_open(copy, false, err);
    int status =
        !db || count_runs(db, report, err) < 0 ? -1 : copy_blobs(db, directory, draft, report, err);
    db_close(db);
    for (size_t i = 0; status >= 0 && i < countof(key_files); i++)
        status = copy_file(directory, draft, key_files[i], err);
    return status < 0 ? -1 : sync_path(draft, err);
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *at)
{
    return remove(path);
}

static int cannot_publish(const char *target, struct error *err)
{
    return error_errno(err, "cannot make %s, which must be new or an empty directory", target);
}

int backup_take(const char *directory, const char *target, struct backup_report *report,
                struct error *err)
{
    scoped_free char *path = xstrdup(target);

    for (size_t len = strlen(path); len > 1 && path[len - 1] == '/';)
        path[--len] = '\0';
    scoped_free char *draft = xprintf("%s.partial-XXXXXX", path);
    *report = (struct backup_report){0};
    if ((rmdir(path) < 0 && errno != ENOENT) || !mkdtemp(draft))
        return cannot_publish(path, err);
    int status = fill(directory, draft, report, err);
    if (status == 0 && rename(draft, path) < 0)
        status = cannot_publish(path, err);
    if (status == 0)
        return file_sync_parent(path, err);
    nftw(draft, remove_entry, 4, FTW_DEPTH | FTW_PHYS);
    return -1;
}

int restored_mark(struct db *db, bool is_copy, struct error *err)
{
    if (db_run(db, err,
               "INSERT OR IGNORE INTO restored_runs SELECT id FROM runs "
               "WHERE ? OR EXISTS (SELECT 1 FROM meta WHERE name = 'backup')",
               "i", (int64_t)is_copy) < 0)
        return -1;
    return db_run(db, err, "DELETE FROM meta WHERE name = 'backup'", "");
}

int restored_count(struct db *db, struct restored_runs *count, struct error *err)
{
    scoped_stmt sqlite3_stmt *stmt =
        db_query(db, err,
                 "SELECT (SELECT count(*) FROM restored_runs), "
                 "iif(EXISTS (SELECT 1 FROM restored_runs), (SELECT count(*) FROM runs CROSS JOIN "
                 "restored_runs ON run = id WHERE status IN ('queued', 'running', 'waiting')), 0)",
                 "");

    if (db_step(db, stmt, err) < 0)
        return -1;
    *count = (struct restored_runs){sqlite3_column_int64(stmt, 0), sqlite3_column_int64(stmt, 1)};
    return 0;
}

int restored_clear(struct db *db, struct error *err)
{
    return db_run(db, err, "DELETE FROM restored_runs", "");
}
