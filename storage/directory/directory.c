#include "storage/directory/directory.h"

#include "base/mem.h"
#include "storage/directory/blob_files.h"
#include "storage/directory/last_commit.h"
#include "storage/directory/meta.h"
#include "storage/drivers/sqlite/connection.h"
#include "storage/schema.h"

#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#define MAGIC "SQLite format 3"
#define WAY_ON "Nothing was changed. Put the right file back, or use `reprise restore`"

/* The start of a database, as SQLite's file format has it. */
struct file_header {
    char magic[16];
    uint16_t page_size;
    uint8_t write_version; /* 2 once it has a log. */
    uint8_t unused[9];
    uint32_t pages;
};

int directory_lock(const char *path, struct error *err)
{
    int fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);

    if (fd < 0)
        return error_errno(err, "cannot open %s", path);
    /* A server that was just killed may hold the lock a moment longer. */
    for (int tries = 0; flock(fd, LOCK_EX | LOCK_NB) < 0; tries++) {
        if (errno != EWOULDBLOCK)
            error_errno(err, "cannot lock %s", path);
        else if (tries == 100)
            error_set(err, ERR_CONFLICT, "data_locked",
                      "another server is using %s; stop it, or choose another --data", path);
        else {
            usleep(10000);
            continue;
        }
        close(fd);
        return -1;
    }
    return fd;
}

/* -1 if there is no such file. One that cannot be looked at counts as being there. */
static off_t size_of(const char *directory, const char *name)
{
    scoped_free char *path = xprintf("%s/%s", directory, name);
    struct stat status;

    if (stat(path, &status) == 0)
        return status.st_size;
    return errno == ENOENT || errno == ENOTDIR ? -1 : 1;
}

static const char *find_remains(const char *path, bool log_counts)
{
    if (size_of(path, RESTORE_FOLDER) >= 0)
        return RESTORE_FOLDER;
    if (log_counts && size_of(path, DATABASE_LOG) > 0)
        return DATABASE_LOG;
    if (size_of(path, SIGNING_KEY_FILE) >= 0)
        return SIGNING_KEY_FILE;
    if (size_of(path, LAST_COMMIT_FILE) >= 0)
        return LAST_COMMIT_FILE;
    return blob_files_used(path) ? BLOBS_FOLDER : NULL;
}

const char *directory_remains(const char *path)
{
    return find_remains(path, true);
}

static int lacks_database(const char *path, const char *state, bool log_counts, struct error *err)
{
    const char *remains = find_remains(path, log_counts);

    if (!remains)
        return error_set(err, ERR_NOT_FOUND, "not_found", "%s/" DATABASE_FILE " %s", path, state);
    if (strcmp(remains, RESTORE_FOLDER) == 0)
        return directory_fault(err, "a restore into %s did not finish; run `reprise restore` again",
                               path);
    return directory_fault(err,
                           "%s/" DATABASE_FILE " %s, but %s shows that the directory has been "
                           "used. " WAY_ON ". To start anew, choose an empty directory",
                           path, state, remains);
}

static int unreadable(const char *file, struct error *err)
{
    if (strcmp(err->code, "storage_error") != 0)
        return error_set(err, err->kind, err->code, "%s: %s", file, err->message);
    return directory_fault(err, "%s or its log cannot be read (%s). " WAY_ON, file, err->message);
}

/* Before any connection is open, since closing a descriptor would drop SQLite's locks. */
static int read_header(const char *file, struct file_header *header, struct error *err)
{
    scoped_fd int fd = open(file, O_RDONLY | O_CLOEXEC);
    ssize_t got = fd < 0 ? -1 : read(fd, header, sizeof(*header));

    if (got < 0)
        return error_errno(err, "cannot read %s", file);
    if (got < (ssize_t)sizeof(*header) || memcmp(header->magic, MAGIC, sizeof(MAGIC)) != 0)
        return directory_fault(err, "%s is cut short, or is not a database. " WAY_ON, file);
    return 0;
}

static off_t stated_size(const struct file_header *header)
{
    off_t page = ntohs(header->page_size);

    return (page == 1 ? 65536 : page) * ntohl(header->pages);
}

/* What the file says without its log; "" if a crash left it unreadable by itself. */
static void read_own_instance(const char *file, char instance[DIGEST_SIZE])
{
    struct db *db = db_open_untouched(file, false, IGNORE_ERROR);

    if (db)
        meta_get(db, META_INSTANCE, instance, IGNORE_ERROR);
    db_close(db);
}

/* A crash while a database is being given its log leaves a journal that only a writer undoes. */
static void undo_first_write(const char *file)
{
    struct db *db = db_open(file, true, IGNORE_ERROR);

    if (db)
        schema_inspect(db, IGNORE_ERROR);
    db_close(db);
}

/* Returns the schema's version, or -1. */
static int connect_reader(struct directory *directory, const char *file, bool has_log,
                          struct error *err)
{
    if (directory->lock < 0) {
        directory->db = db_open(file, false, err);
        int version = directory->db ? schema_inspect(directory->db, err) : -1;
        if (version >= 0 || !error_is_ours(err))
            return version;
        /* Sharing takes files of its own, which a full or read-only disk refuses. */
        directory_close_database(directory);
        directory->lock = directory_lock(directory->path, IGNORE_ERROR);
        if (directory->lock < 0)
            return -1;
        has_log = size_of(directory->path, DATABASE_LOG) > 0;
    }
    directory->db = db_open_untouched(file, has_log, err);
    return directory->db ? schema_inspect(directory->db, err) : -1;
}

static int cut_short(const char *file, struct error *err)
{
    return directory_fault(err, "%s is cut short. " WAY_ON, file);
}

static int stray_log(const char *file, struct error *err)
{
    return directory_fault(err,
                           "%s and its log, " DATABASE_LOG ", do not belong together. Nothing was "
                           "changed. Put the right one back. If you have put a copy in place of "
                           "the database, move the log away",
                           file);
}

static int open_database(struct directory *directory, const char *file, struct error *err)
{
    const char *path = directory->path;
    char own_instance[DIGEST_SIZE] = "";
    struct file_header header = {0};
    off_t size = size_of(path, DATABASE_FILE);

    /* SQLite would delete the log of an empty database. */
    if (size <= 0)
        return lacks_database(path, size ? "is missing" : "is empty", true, err);
    if (read_header(file, &header, err) < 0)
        return -1;
    bool has_log = size_of(path, DATABASE_LOG) > 0;
    bool is_short = size_of(path, DATABASE_FILE) < stated_size(&header);
    if (is_short && !has_log)
        return cut_short(file, err);
    if (has_log && header.write_version != 2)
        return stray_log(file, err);
    if (has_log)
        read_own_instance(file, own_instance);
    int version = connect_reader(directory, file, has_log, err);
    /* A log that has been read, and holds no table, is that of a first start which was cut off. */
    if (version == 0)
        return lacks_database(path, "is empty", false, err);
    if (version < 0 || meta_get(directory->db, META_INSTANCE, directory->instance, err) < 0)
        return is_short && strcmp(err->code, "storage_error") == 0 ? cut_short(file, err)
                                                                   : unreadable(file, err);
    if (*own_instance && strcmp(own_instance, directory->instance) != 0)
        return stray_log(file, err);
    /* After a crash in the middle of a checkpoint, the log has the rest. */
    if (is_short && db_check(directory->db, false, err) < 0)
        return cut_short(file, err);
    return 0;
}

int directory_open(struct directory *directory, const char *path, enum directory_access access,
                   struct error *err)
{
    scoped_free char *file = xprintf("%s/" DATABASE_FILE, path);

    *directory = (struct directory){xstrdup(path), .lock = -1};
    if (access == DIRECTORY_ALONE) {
        directory->lock = directory_lock(path, err);
        if (directory->lock < 0)
            return -1;
        if (size_of(path, DATABASE_FILE "-journal") > 0 && size_of(path, DATABASE_FILE) > 0 &&
            size_of(path, DATABASE_LOG) <= 0)
            undo_first_write(file);
    }
    return open_database(directory, file, err);
}

int directory_connect(struct directory *directory, const char *url, struct error *err)
{
    *directory = (struct directory){xstrdup(""), .lock = -1, .db = db_connect(url, err)};
    int version = directory->db ? schema_inspect(directory->db, err) : -1;

    if (version == 0)
        return error_set(err, ERR_NOT_FOUND, "not_found", "no server has used this database yet");
    return version < 0 || meta_get(directory->db, META_INSTANCE, directory->instance, err) < 0 ? -1
                                                                                               : 0;
}

void directory_close_database(struct directory *directory)
{
    db_close(directory->db);
    directory->db = NULL;
}

void directory_close(struct directory *directory)
{
    if (!directory->path)
        return;
    directory_close_database(directory);
    close_indirect(&directory->lock);
    free(directory->path);
    *directory = (struct directory){0};
}

int directory_require_owner(const struct directory *directory, struct error *err)
{
    scoped_free char *file = xprintf("%s/" DATABASE_FILE, directory->path);
    struct stat status;

    if (stat(file, &status) < 0)
        return error_errno(err, "cannot read %s", file);
    if (status.st_uid != geteuid())
        return error_set(err, ERR_FORBIDDEN, "forbidden",
                         "%s belongs to the user %ju, who could not read what you write there; "
                         "run this as that user",
                         file, (uintmax_t)status.st_uid);
    return 0;
}
