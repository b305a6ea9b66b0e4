#include "storage/directory/blob_files.h"

#include "base/file.h"
#include "base/mem.h"
#include "server/journal/files/manifest.h"
#include "storage/directory/directory.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define OWNER_FOLDER "identity"

static char *entry_path(const char *path, const char *name)
{
    return xprintf("%s/" BLOBS_FOLDER "/%s", path, name);
}

bool blob_files_used(const char *path)
{
    scoped_free char *folder = entry_path(path, "");
    DIR *listing = opendir(folder);
    bool used = false;

    if (!listing)
        return errno != ENOENT && errno != ENOTDIR;
    for (const struct dirent *entry; !used && (entry = readdir(listing));)
        used = blob_digest_valid(entry->d_name) || strcmp(entry->d_name, OWNER_FOLDER) == 0;
    closedir(listing);
    return used;
}

int blob_files_owner(const char *path, const char *instance, char owner[DIGEST_SIZE],
                     struct error *err)
{
    scoped_free char *folder = entry_path(path, OWNER_FOLDER);
    DIR *listing = opendir(folder);

    *owner = '\0';
    if (!listing)
        return errno == ENOENT ? 0 : error_errno(err, "cannot read %s", folder);
    for (const struct dirent *entry; strcmp(owner, instance) != 0 && (entry = readdir(listing));)
        if (entry->d_name[0] != '.')
            snprintf(owner, DIGEST_SIZE, "%.*s", DIGEST_SIZE - 1, entry->d_name);
    closedir(listing);
    return 0;
}

int blob_files_claim(const char *path, const char *instance, struct error *err)
{
    scoped_free char *folder = entry_path(path, OWNER_FOLDER);
    scoped_free char *mark = xprintf("%s/%s", folder, instance);

    if (access(mark, F_OK) == 0)
        return 0;
    if (file_make_directory(folder, err) < 0 || blob_files_sync(path, err) < 0 ||
        file_sync(path, err) < 0)
        return -1;
    scoped_fd int fd = open(mark, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
    if (fd < 0 || fsync(fd) < 0)
        return error_errno(err, "cannot create %s", mark);
    return file_sync(folder, err);
}

int64_t blob_file_size(const char *path, const char *digest)
{
    scoped_free char *file = entry_path(path, digest);
    struct stat status;

    return blob_digest_valid(digest) && stat(file, &status) == 0 ? status.st_size : -1;
}

/* Writes to `copy` unless that is -1. */
static int read_through(int fd, const char *file, const char *digest, int copy, const char *to,
                        struct error *err)
{
    struct sha256 *hash = sha256_new();
    char chunk[64 * KIB], found[DIGEST_SIZE];
    int state = BLOB_SOUND;

    for (ssize_t got; state == BLOB_SOUND && (got = read(fd, chunk, sizeof(chunk)));) {
        if (got < 0)
            state = errno == EIO ? BLOB_CHANGED : error_errno(err, "cannot read %s", file);
        else if (copy >= 0 && file_write_all(copy, chunk, (size_t)got) < 0)
            state = error_errno(err, "cannot write to %s", to);
        else
            sha256_add(hash, chunk, (size_t)got);
    }
    sha256_end(hash, found);
    sha256_free(hash);
    return state == BLOB_SOUND && strcmp(found, digest) != 0 ? BLOB_CHANGED : state;
}

static int copy_through(int fd, const char *file, const char *digest, const char *to,
                        struct error *err)
{
    scoped_free char *drafts = entry_path(to, "drafts");
    scoped_free char *draft = xprintf("%s/XXXXXX", drafts);
    scoped_free char *place = entry_path(to, digest);

    if (access(drafts, F_OK) < 0 && file_make_directory(drafts, err) < 0)
        return -1;
    scoped_fd int copy = mkostemp(draft, O_CLOEXEC);
    if (copy < 0)
        return error_errno(err, "cannot write to %s", to);
    int state = read_through(fd, file, digest, copy, to, err);
    if (state == BLOB_SOUND && (fsync(copy) < 0 || rename(draft, place) < 0))
        state = error_errno(err, "cannot write to %s", to);
    if (state != BLOB_SOUND)
        unlink(draft);
    return state;
}

int blob_file_verify(const char *folder, const char *digest, const char *to, struct error *err)
{
    if (!blob_digest_valid(digest))
        return BLOB_MISSING;
    scoped_free char *file = xprintf("%s/%s", folder, digest);
    scoped_fd int fd = open(file, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return errno == ENOENT ? BLOB_MISSING : error_errno(err, "cannot read %s", file);
    return to ? copy_through(fd, file, digest, to, err)
              : read_through(fd, file, digest, -1, NULL, err);
}

bool blob_file_link(const char *from, const char *digest, const char *to)
{
    scoped_free char *file = entry_path(from, digest);
    scoped_free char *place = entry_path(to, digest);

    return blob_digest_valid(digest) && link(file, place) == 0;
}

int blob_files_sync(const char *path, struct error *err)
{
    scoped_free char *folder = entry_path(path, ".");

    return file_sync(folder, err);
}
