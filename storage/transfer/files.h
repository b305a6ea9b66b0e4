/* Copying the blobs of a data directory to PostgreSQL, several in each commit. Blocks. */
#pragma once

#include "storage/directory/directory.h"

#include <stdint.h>

struct files_transfer {
    const struct directory *source;
    struct db *target;
    int64_t uncommitted_bytes;
};

/* Returns the file's `enum blob_state`, or -1. One that does not match its digest is copied as it
 * is, and so stays damaged. One that an earlier try stored is only checked. */
int files_copy(struct files_transfer *transfer, const char *digest, struct error *err);
int files_commit(struct files_transfer *transfer, struct error *err);
