#include "storage/transfer/files.h"

#include "base/mem.h"
#include "storage/blobs/pieces.h"
#include "storage/db.h"
#include "storage/directory/blob_files.h"

#include <string.h>

#define COMMIT_BYTES ((int64_t)(16 * MIB))
#define FILE_OVERHEAD_BYTES ((int64_t)(32 * KIB))

static int store(struct files_transfer *transfer, const char *folder, const char *digest,
                 struct error *err)
{
    int64_t size = blob_pieces_copy_file(transfer->target, folder, digest, err);

    if (size < 0)
        return -1;
    transfer->uncommitted_bytes += size + FILE_OVERHEAD_BYTES;
    return 0;
}

int files_copy(struct files_transfer *transfer, const char *digest, struct error *err)
{
    struct db *db = transfer->target;
    scoped_free char *folder = xprintf("%s/" BLOBS_FOLDER, transfer->source->path);
    int state = blob_file_verify(folder, digest, NULL, err);

    if (state < 0 || state == BLOB_MISSING)
        return state;
    if (!db_in_transaction(db) && db_run(db, err, "BEGIN", "") < 0)
        return -1;
    int64_t stored = blob_pieces_size(db, digest, err);
    if (stored == -1)
        return -1;
    /* A file that the disk cannot read has been found damaged. */
    if (stored == BLOB_ABSENT && store(transfer, folder, digest, err) < 0 &&
        (state == BLOB_SOUND || strcmp(err->code, "system_error") != 0))
        return -1;
    return transfer->uncommitted_bytes >= COMMIT_BYTES && files_commit(transfer, err) < 0 ? -1
                                                                                          : state;
}

int files_commit(struct files_transfer *transfer, struct error *err)
{
    transfer->uncommitted_bytes = 0;
    return db_in_transaction(transfer->target) ? db_run(transfer->target, err, "COMMIT", "") : 0;
}
