#include "storage/blobs.h"

#include "base/file.h"
#include "storage/space/disk.h"
#include "storage/space/reserve.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <unistd.h>

#define THREADS 4

struct blobs {
    char *directory;
    char *drafts;
    struct offload *pool;
    struct reserve *reserve;
    atomic_int *publishing; /* Apart, since drafts may change nothing else. */
};

struct blob_draft {
    const struct blobs *blobs;
    char *path; /* NULL while there is no file to remove. */
    int fd;
    bool counted;
    int64_t expected; /* Until there is room for it. */
    struct sha256 *hash;
    struct blob blob;
};

struct blob_source {
    const struct blobs *blobs;
    struct blob blob;
    int64_t offset;
    int fd;
    struct sha256 *hash;
    bool ended;
};

static int remove_drafts(const char *path, struct error *err)
{
    DIR *directory = opendir(path);

    if (!directory)
        return error_errno(err, "cannot read %s", path);
    for (const struct dirent *entry; (entry = readdir(directory));)
        if (entry->d_name[0] != '.')
            unlinkat(dirfd(directory), entry->d_name, 0);
    closedir(directory);
    return 0;
}

struct blobs *blobs_open(struct event_base *base, const char *directory, struct reserve *reserve,
                         struct error *err)
{
    struct blobs *blobs =
        xnew(struct blobs, .reserve = reserve, .publishing = xalloc(sizeof(atomic_int)));

    blobs->directory = xprintf("%s/blobs", directory);
    blobs->drafts = xprintf("%s/drafts", blobs->directory);
    if (file_make_directory(blobs->drafts, err) == 0 &&
        file_sync_parent(blobs->directory, err) == 0 && remove_drafts(blobs->drafts, err) == 0)
        blobs->pool = offload_new(base, THREADS, err);
    if (blobs->pool)
        return blobs;
    blobs_close(blobs);
    return NULL;
}

void blobs_close(struct blobs *blobs)
{
    if (!blobs)
        return;
    offload_free(blobs->pool);
    free(blobs->publishing);
    free(blobs->drafts);
    free(blobs->directory);
    free(blobs);
}

struct offload *blobs_pool(const struct blobs *blobs)
{
    return blobs->pool;
}

bool blobs_are_publishing(const struct blobs *blobs)
{
    return *blobs->publishing > 0;
}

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

struct blob_draft *blob_draft_new(const struct blobs *blobs)
{
    return xnew(struct blob_draft, .blobs = blobs, .fd = -1, .hash = sha256_new());
}

void blob_draft_expect(struct blob_draft *draft, int64_t size)
{
    draft->expected = size;
}

static int cannot_write(const struct blob_draft *draft, struct error *err)
{
    error_errno(err, "cannot write a file in %s", draft->blobs->directory);
    return err->kind == ERR_DISK_FULL ? disk_full(draft->blobs->directory, err) : -1;
}

static int create_file(struct blob_draft *draft, struct error *err)
{
    if (draft->path || !draft->blobs)
        return 0;
    char *path = xprintf("%s/XXXXXX", draft->blobs->drafts);
    draft->fd = mkostemp(path, O_CLOEXEC);
    if (draft->fd < 0) {
        cannot_write(draft, err);
        free(path);
        return -1;
    }
    draft->path = path;
    return 0;
}

static int write_bytes(struct blob_draft *draft, const void *bytes, size_t len, struct error *err)
{
    int64_t wanted = MAX(draft->expected, (int64_t)len);

    if (reserve_admit(draft->blobs->reserve, wanted, err) < 0 || create_file(draft, err) < 0)
        return -1;
    /* So that files which wait for room hold none that others wait for. */
    bool refused = wanted > (int64_t)len &&
                   fallocate(draft->fd, FALLOC_FL_KEEP_SIZE, 0, wanted) < 0 &&
                   (errno == ENOSPC || errno == EDQUOT);
    if (!refused && file_write_all(draft->fd, bytes, len) == 0) {
        draft->expected = 0;
        return 0;
    }
    cannot_write(draft, err);
    /* What a later try writes covers all that this one wrote, even if it cannot be cut off. */
    if (lseek(draft->fd, draft->blob.size, SEEK_SET) < 0 ||
        (ftruncate(draft->fd, draft->blob.size) < 0 && errno != ENOSPC))
        return error_errno(err, "cannot write a file in %s", draft->blobs->directory);
    return -1;
}

int blob_draft_add(struct blob_draft *draft, const void *bytes, size_t len, struct error *err)
{
    if (len > (size_t)(BLOB_MAX_BYTES - draft->blob.size))
        return error_set(err, ERR_TOO_LARGE, "too_large", "a file may have at most 1 GiB");
    if (draft->blobs && write_bytes(draft, bytes, len, err) < 0)
        return -1;
    sha256_add(draft->hash, bytes, len);
    draft->blob.size += (int64_t)len;
    return 0;
}

int blob_draft_end(struct blob_draft *draft, struct blob *blob, struct error *err)
{
    if (create_file(draft, err) < 0)
        return -1;
    if (draft->blobs && fsync(draft->fd) < 0)
        return cannot_write(draft, err);
    close_indirect(&draft->fd);
    draft->fd = -1;
    sha256_end(draft->hash, draft->blob.digest);
    *blob = draft->blob;
    return 0;
}

/* Replaces a blob of the same digest, which mends one that was damaged. */
int blob_draft_publish(struct blob_draft *draft, struct error *err)
{
    scoped_free char *path = blob_path(draft->blobs, draft->blob.digest);
    scoped_fd int lock = lock_path(draft->blobs->directory, LOCK_SH, err);

    if (lock < 0)
        return err->kind == ERR_NOT_FOUND
                   ? error_set(err, ERR_INTERNAL, "system_error", "%s", err->message)
                   : -1;
    *draft->blobs->publishing += !draft->counted;
    draft->counted = true;
    /* Its time starts the grace in which nothing need name it. */
    if (utimensat(AT_FDCWD, draft->path, NULL, 0) < 0 || rename(draft->path, path) < 0)
        return cannot_write(draft, err);
    free(draft->path);
    draft->path = NULL;
    return file_sync_parent(path, err);
}

void blob_draft_free(struct blob_draft *draft)
{
    if (!draft)
        return;
    close_indirect(&draft->fd);
    if (draft->path)
        unlink(draft->path);
    if (draft->counted)
        --*draft->blobs->publishing;
    free(draft->path);
    sha256_free(draft->hash);
    free(draft);
}

struct blob_source *blob_source_new(const struct blobs *blobs, const struct blob *blob)
{
    return xnew(struct blob_source, .blobs = blobs, .blob = *blob, .fd = -1, .hash = sha256_new());
}

static int damaged(const struct blob_source *source, const char *problem, struct error *err)
{
    return error_set(err, ERR_CONFLICT, "blob_damaged", "the file %s %s", source->blob.digest,
                     problem);
}

static int open_file(struct blob_source *source, struct error *err)
{
    struct stat status;

    if (!blob_digest_valid(source->blob.digest))
        return error_set(err, ERR_CONFLICT, "blob_damaged", "a file's digest is not a SHA-256");
    scoped_free char *path = blob_path(source->blobs, source->blob.digest);
    source->fd = open(path, O_RDONLY | O_CLOEXEC);
    if (source->fd < 0 && errno == ENOENT)
        return damaged(source, "is missing from the data directory", err);
    if (source->fd < 0 || fstat(source->fd, &status) < 0)
        return error_errno(err, "cannot open the file %s", source->blob.digest);
    return status.st_size == source->blob.size ? 0 : damaged(source, "has changed in size", err);
}

int blob_source_read(struct blob_source *source, struct buf *out, struct error *err)
{
    char chunk[BLOB_PIECE_BYTES / 3], digest[DIGEST_SIZE];
    size_t start = out->len;

    if (source->ended)
        return 0;
    if (source->fd < 0 && open_file(source, err) < 0)
        return -1;
    size_t left = (size_t)(source->blob.size - source->offset);
    for (left = left < BLOB_PIECE_BYTES ? left : BLOB_PIECE_BYTES; left;) {
        size_t want = left < sizeof(chunk) ? left : sizeof(chunk);
        ssize_t got = TEMP_FAILURE_RETRY(read(source->fd, chunk, want));
        if (got <= 0)
            return got ? error_errno(err, "cannot read the file %s", source->blob.digest)
                       : damaged(source, "has changed in size", err);
        sha256_add(source->hash, chunk, (size_t)got);
        buf_add(out, chunk, (size_t)got);
        source->offset += got;
        left -= (size_t)got;
    }
    if (source->offset < source->blob.size)
        return 1;
    source->ended = true;
    sha256_end(source->hash, digest);
    if (strcmp(digest, source->blob.digest) != 0)
        return damaged(source, "does not match its digest, so it was changed", err);
    return out->len > start;
}

void blob_source_free(struct blob_source *source)
{
    if (!source)
        return;
    close_indirect(&source->fd);
    sha256_free(source->hash);
    free(source);
}
