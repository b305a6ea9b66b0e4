#include "storage/blobs/pieces.h"

#include "storage/db.h"
#include "storage/directory/blob_files.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <unistd.h>

#define PIECE ((int64_t)BLOB_PIECE_BYTES)
/* What one statement stores. Others' commits wait for no more of the log than this. */
#define PART (8 * PIECE)

static int read_part(int fd, int64_t offset, size_t len, char *out, struct error *err)
{
    for (size_t done = 0; done < len;) {
        ssize_t got = TEMP_FAILURE_RETRY(pread(fd, out + done, len - done, offset + (off_t)done));
        if (got <= 0) {
            errno = got ? errno : EIO;
            return error_errno(err, "cannot read a file that is to be stored");
        }
        done += (size_t)got;
    }
    return 0;
}

int blob_pieces_store_part(struct db *db, const struct blob *blob, int fd, int64_t *offset,
                           struct error *err)
{
    size_t len = (size_t)MIN(blob->size - *offset, PART);
    scoped_free char *part = xalloc(len + 1);

    if (read_part(fd, *offset, len, part, err) < 0)
        return -1;
    scoped_stmt struct stmt *stmt =
        db_query(db, err, "SELECT store_blob_part(?, ?, ?, ?, ?)", "siiib", blob->digest,
                 blob->size, PIECE, *offset, part, len);
    if (db_step(db, stmt, err) < 0)
        return -1;
    /* After a long pause, the sweep may have taken the earlier parts. */
    *offset = db_int(stmt, 0) ? *offset + (int64_t)len : 0;
    return *offset < blob->size;
}

int64_t blob_pieces_copy_file(struct db *db, const char *folder, const char *digest,
                              struct error *err)
{
    struct stat status;
    int more = 1;

    scoped_free char *path = xprintf("%s/%s", folder, digest);
    scoped_fd int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0 || fstat(fd, &status) < 0)
        return error_errno(err, "cannot read %s", path);
    struct blob blob = {.size = status.st_size};
    snprintf(blob.digest, sizeof(blob.digest), "%s", digest);
    for (int64_t offset = 0; more > 0;)
        more = blob_pieces_store_part(db, &blob, fd, &offset, err);
    return more < 0 ? -1 : blob.size;
}

int blob_pieces_store_file(struct db *db, const char *folder, const char *digest, struct error *err)
{
    int state = blob_file_verify(folder, digest, NULL, err);

    return state == BLOB_SOUND && blob_pieces_copy_file(db, folder, digest, err) < 0 ? -1 : state;
}

int64_t blob_pieces_read(struct db *db, const char *digest, int64_t offset, struct buf *out,
                         struct error *err)
{
    scoped_stmt struct stmt *stmt =
        db_query(db, err,
                 RAW_COLUMNS "SELECT greatest(size, 0), (SELECT bytes FROM blob_pieces "
                             "WHERE digest = ?1 AND number = ?2 AND length(bytes) <= ?3) "
                             "FROM blobs WHERE digest = ?1 AND whole",
                 "sii", digest, offset / PIECE, PIECE);
    int found = db_step(db, stmt, err);

    if (found <= 0)
        return found < 0 ? -1 : BLOB_ABSENT;
    if (!db_is_null(stmt, 1))
        buf_add(out, db_bytes(stmt, 1), db_size(stmt, 1));
    return db_int64(stmt, 0);
}

int64_t blob_pieces_size(struct db *db, const char *digest, struct error *err)
{
    scoped_stmt struct stmt *stmt = db_query(
        db, err, "SELECT greatest(size, 0) FROM blobs WHERE digest = ? AND whole", "s", digest);
    int found = db_step(db, stmt, err);

    return found < 0 ? -1 : found ? db_int64(stmt, 0) : BLOB_ABSENT;
}

static int hash_pieces(struct db *db, const char *digest, struct sha256 *hash, struct error *err)
{
    scoped_buf struct buf piece = {0};

    for (int64_t offset = 0, size = 1; offset < size; offset += PIECE) {
        buf_truncate(&piece, 0);
        size = blob_pieces_read(db, digest, offset, &piece, err);
        if (size < 0)
            return size == BLOB_ABSENT ? BLOB_MISSING : -1;
        if ((int64_t)piece.len != MIN(size - offset, PIECE))
            return BLOB_CHANGED;
        sha256_add(hash, buf_str(&piece), piece.len);
    }
    return BLOB_SOUND;
}

int blob_pieces_verify(struct db *db, const char *digest, struct error *err)
{
    struct sha256 *hash = sha256_new();
    char found[DIGEST_SIZE];
    int state = hash_pieces(db, digest, hash, err);

    sha256_end(hash, found);
    sha256_free(hash);
    return state == BLOB_SOUND && strcmp(found, digest) != 0 ? BLOB_CHANGED : state;
}
