/* A data directory's blobs as plain files, for whoever checks or copies a whole directory. Each
 * path is that of a data directory, unless it is called a folder. All of it blocks. */
#pragma once

#include "base/crypto.h"
#include "base/error.h"

#include <stdbool.h>
#include <stdint.h>

/* Whether it holds a blob, or has been claimed. */
bool blob_files_used(const char *path);
/* blobs/identity holds an empty file, named after the database whose blobs these are. Gives
 * `instance` if that is there, else another name, else "". */
int blob_files_owner(const char *path, const char *instance, char owner[DIGEST_SIZE],
                     struct error *err);
/* Makes the folder if it is missing, and writes that file durably. */
int blob_files_claim(const char *path, const char *instance, struct error *err);

/* -1 if it is missing. */
int64_t blob_file_size(const char *path, const char *digest);

enum blob_state {
    BLOB_SOUND,
    BLOB_MISSING,
    BLOB_CHANGED, /* Or the disk cannot read it. */
};

/* Reads all of FOLDER/DIGEST, and returns its `enum blob_state`; or -1. If it is sound and `to` is
 * not NULL, it is then in that directory too, and durable after blob_files_sync(). */
int blob_file_verify(const char *folder, const char *digest, const char *to, struct error *err);
/* Makes it a hard link in `to`, and returns whether the file system allowed that. */
bool blob_file_link(const char *from, const char *digest, const char *to);
int blob_files_sync(const char *path, struct error *err);
