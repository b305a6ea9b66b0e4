#include "storage/blobs.h"

#include "base/file.h"
#include "storage/blobs/backend.h"
#include "storage/space/disk.h"
#include "storage/space/reserve.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

#define THREADS 4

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
                         struct store *shared, struct error *err)
{
    struct blobs *blobs =
        xnew(struct blobs, .reserve = reserve, .publishing = xalloc(sizeof(atomic_int)));

    blobs->backend = shared ? &blobs_in_database : &blobs_in_directory;
    blobs->connections = shared ? blob_connections_new(shared) : NULL;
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
    blob_connections_free(blobs->connections);
    free(blobs->publishing);
    free(blobs->drafts);
    free(blobs->directory);
    free(blobs);
}

struct offload *blobs_pool(const struct blobs *blobs)
{
    return blobs->pool;
}

bool blobs_are_shared(const struct blobs *blobs)
{
    return blobs->backend == &blobs_in_database;
}

bool blobs_are_publishing(const struct blobs *blobs)
{
    return *blobs->publishing > 0;
}

struct blob_draft *blob_draft_new(const struct blobs *blobs)
{
    return xnew(struct blob_draft, .blobs = blobs, .fd = -1, .hash = sha256_new());
}

void blob_draft_expect(struct blob_draft *draft, int64_t size)
{
    draft->expected = size;
}

int blob_draft_cannot_write(const struct blob_draft *draft, struct error *err)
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
        blob_draft_cannot_write(draft, err);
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
    blob_draft_cannot_write(draft, err);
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
    if (draft->blobs && !blobs_are_shared(draft->blobs) && fsync(draft->fd) < 0)
        return blob_draft_cannot_write(draft, err);
    close_indirect(&draft->fd);
    draft->fd = -1;
    sha256_end(draft->hash, draft->blob.digest);
    *blob = draft->blob;
    return 0;
}

int blob_draft_publish_part(struct blob_draft *draft, struct error *err)
{
    *draft->blobs->publishing += !draft->counted;
    draft->counted = true;
    return draft->blobs->backend->publish(draft, err);
}

int blob_draft_publish(struct blob_draft *draft, struct error *err)
{
    int more = 1;

    while (more > 0)
        more = blob_draft_publish_part(draft, err);
    return more;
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

int blob_source_damaged(const struct blob_source *source, const char *problem, struct error *err)
{
    return error_set(err, ERR_CONFLICT, "blob_damaged", "the file %s %s", source->blob.digest,
                     problem);
}

int blob_source_read(struct blob_source *source, struct buf *out, struct error *err)
{
    size_t len = (size_t)MIN(source->blob.size - source->offset, (int64_t)BLOB_PIECE_BYTES);
    size_t start = out->len;
    char digest[DIGEST_SIZE];

    if (source->ended)
        return 0;
    if (!blob_digest_valid(source->blob.digest))
        return error_set(err, ERR_CONFLICT, "blob_damaged", "a file's digest is not a SHA-256");
    if (source->blobs->backend->read(source, len, out, err) < 0)
        return -1;
    sha256_add(source->hash, buf_str(out) + start, len);
    source->offset += (int64_t)len;
    if (source->offset < source->blob.size)
        return 1;
    source->ended = true;
    sha256_end(source->hash, digest);
    if (strcmp(digest, source->blob.digest) != 0)
        return blob_source_damaged(source, "does not match its digest, so it was changed", err);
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
