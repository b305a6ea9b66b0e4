/* Blobs as the files DIR/blobs/DIGEST. */
#include "storage/blobs/backend.h"

#include "base/file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <unistd.h>

static int lock_path(const char *path, int mode, struct error *err)
{
    int fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);

    if (fd >= 0 && TEMP_FAILURE_RETRY(flock(fd, mode)) == 0)
        return fd;
    if (errno == EWOULDBLOCK)
        error_set(err, ERR_CONFLICT, "data_locked", "%s is in use", path);
    else if (errno == ENOENT)
        error_set(err, ERR_NOT_FOUND, "not_found", "%s does not exist", path);
    else
        error_errno(err, "cannot lock %s", path);
    close_indirect(&fd);
    return -1;
}

int blobs_lock(const char *directory, int mode, struct error *err)
{
    scoped_free char *path = xprintf("%s/blobs", directory);

    return lock_path(path, mode, err);
}

static char *blob_path(const struct blobs *blobs, const char *digest)
{
    return xprintf("%s/%s", blobs->directory, digest);
}

static int publish(struct blob_draft *draft, struct error *err)
{
    scoped_free char *path = blob_path(draft->blobs, draft->blob.digest);
    scoped_fd int lock = lock_path(draft->blobs->directory, LOCK_SH, err);

    if (lock < 0)
        return err->kind == ERR_NOT_FOUND
                   ? error_set(err, ERR_INTERNAL, "system_error", "%s", err->message)
                   : -1;
    /* Its time starts the grace in which nothing need name it. */
    if (utimensat(AT_FDCWD, draft->path, NULL, 0) < 0 || rename(draft->path, path) < 0)
        return blob_draft_cannot_write(draft, err);
    free(draft->path);
    draft->path = NULL;
    return file_sync_parent(path, err);
}

static int open_file(struct blob_source *source, struct error *err)
{
    scoped_free char *path = blob_path(source->blobs, source->blob.digest);
    struct stat status;

    source->fd = open(path, O_RDONLY | O_CLOEXEC);
    if (source->fd < 0 && errno == ENOENT)
        return blob_source_damaged(source, "is missing from the data directory", err);
    if (source->fd < 0 || fstat(source->fd, &status) < 0)
        return error_errno(err, "cannot open the file %s", source->blob.digest);
    return status.st_size == source->blob.size
               ? 0
               : blob_source_damaged(source, "has changed in size", err);
}

static int read_piece(struct blob_source *source, size_t len, struct buf *out, struct error *err)
{
    char chunk[BLOB_PIECE_BYTES / 3];

    if (source->fd < 0 && open_file(source, err) < 0)
        return -1;
    while (len) {
        ssize_t got = TEMP_FAILURE_RETRY(read(source->fd, chunk, MIN(len, sizeof(chunk))));
        if (got <= 0)
            return got ? error_errno(err, "cannot read the file %s", source->blob.digest)
                       : blob_source_damaged(source, "has changed in size", err);
        buf_add(out, chunk, (size_t)got);
        len -= (size_t)got;
    }
    return 0;
}

const struct blob_backend blobs_in_directory = {publish, read_piece};
