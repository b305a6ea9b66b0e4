#include "storage/space/disk.h"

#include "base/mem.h"
#include "storage/db.h"

#include <libgen.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#define AMPLE_BYTES ((int64_t)10 << 30)

int disk_measure(const char *path, struct disk *disk, struct error *err)
{
    struct statvfs status;

    if (statvfs(path, &status) < 0)
        return error_errno(err, "cannot measure the disk that holds %s", path);
    uint64_t blocks = geteuid() == 0 ? status.f_bfree : status.f_bavail;
    /* A file system with no limit reports no blocks at all. */
    *disk = status.f_blocks ? (struct disk){(int64_t)(blocks * status.f_frsize),
                                            (int64_t)(status.f_blocks * status.f_frsize)}
                            : (struct disk){INT64_MAX, INT64_MAX};
    return 0;
}

int64_t disk_used_by_database(struct db *db, struct error *err)
{
    scoped_stmt struct stmt *stmt =
        db_query(db, err, "SELECT pg_database_size(current_database())", "");

    return db_step(db, stmt, err) < 0 ? -1 : db_int64(stmt, 0);
}

bool disk_is_low(const struct disk *disk)
{
    return disk->free < disk->size / 10 && disk->free < AMPLE_BYTES;
}

/* NULL if it cannot be found. */
static char *mount_point(const char *directory)
{
    char *path = realpath(directory, NULL);
    struct stat own, above;

    while (path && strcmp(path, "/") != 0) {
        scoped_free char *copy = xstrdup(path);
        const char *parent = dirname(copy);
        if (stat(path, &own) < 0 || stat(parent, &above) < 0 || own.st_dev != above.st_dev)
            break;
        path[strlen(parent)] = '\0';
    }
    return path;
}

int disk_full(const char *directory, struct error *err)
{
    scoped_free char *mount = mount_point(directory);

    return error_set(err, ERR_DISK_FULL, "disk_full",
                     "the disk that holds %s (mounted at %s) is full; free some space", directory,
                     mount ? mount : "an unknown place");
}
