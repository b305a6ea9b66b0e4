#include "storage/directory/trash.h"

#include "base/clock.h"
#include "base/file.h"
#include "base/mem.h"
#include "server/journal/files/manifest.h"
#include "storage/directory/blob_files.h"
#include "storage/tables/removal.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#define TRASH_SECONDS ((int64_t)TRASH_DAYS * 24 * 3600)

/* Returns whether it dealt with the file; or -1. */
typedef int trash_action(struct db *db, const char *path, const char *file, const char *digest,
                         struct error *err);

int trash_put(const char *path, const char *digest, struct error *err)
{
    scoped_free char *folder = xprintf("%s/" TRASH_FOLDER, path);
    scoped_free char *from = xprintf("%s/" BLOBS_FOLDER "/%s", path, digest);
    scoped_free char *to = xprintf("%s/%s", folder, digest);

    if (access(folder, F_OK) < 0 &&
        (file_make_directory(folder, err) < 0 || blob_files_sync(path, err) < 0))
        return -1;
    if (utimensat(AT_FDCWD, from, NULL, 0) < 0 || rename(from, to) < 0)
        return errno == ENOENT ? 0 : error_errno(err, "cannot move %s to the trash", from);
    return file_sync(folder, err);
}

static int each_file(struct db *db, const char *path, trash_action *act, struct error *err)
{
    scoped_free char *folder = xprintf("%s/" TRASH_FOLDER, path);
    DIR *listing = opendir(folder);
    int count = 0;

    if (!listing)
        return errno == ENOENT ? 0 : error_errno(err, "cannot read %s", folder);
    for (const struct dirent *entry; count >= 0 && (entry = readdir(listing));) {
        scoped_free char *file = xprintf("%s/%s", folder, entry->d_name);
        int done = blob_digest_valid(entry->d_name) ? act(db, path, file, entry->d_name, err) : 0;
        count = done < 0 ? -1 : count + done;
    }
    closedir(listing);
    return count;
}

/* Returns whether the database names it, and there is no other copy; or -1. */
static int is_needed(struct db *db, const char *path, const char *digest, struct error *err)
{
    int use = removal_blob_use(db, digest, err);

    return use < 0 ? -1 : use >= BLOB_UPLOADED && blob_file_size(path, digest) < 0;
}

static int recover(struct db *db, const char *path, const char *file, const char *digest,
                   struct error *err)
{
    scoped_free char *place = xprintf("%s/" BLOBS_FOLDER "/%s", path, digest);
    int needed = is_needed(db, path, digest, err);

    if (needed > 0 && rename(file, place) < 0)
        return error_errno(err, "cannot move %s out of the trash", file);
    return needed;
}

int trash_recover(struct db *db, const char *path, struct error *err)
{
    int count = each_file(db, path, recover, err);

    return count > 0 && blob_files_sync(path, err) < 0 ? -1 : count;
}

static int expire(struct db *db, const char *path, const char *file, const char *digest,
                  struct error *err)
{
    struct stat status;

    if (stat(file, &status) < 0 || clock_unix_ms() / 1000 - status.st_mtime <= TRASH_SECONDS)
        return 0;
    int needed = is_needed(db, path, digest, err);
    if (needed)
        return needed < 0 ? -1 : 0;
    return unlink(file) == 0 || errno == ENOENT ? 1 : error_errno(err, "cannot remove %s", file);
}

int trash_expire(struct db *db, const char *path, struct error *err)
{
    return each_file(db, path, expire, err);
}
