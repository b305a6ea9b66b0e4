/* The blobs that callers may name by digest. Any other blob is reached only through its run. */
#pragma once

#include "storage/blobs.h"

/* How long a blob is kept that nothing has named yet. */
#define BLOB_GRACE_SECONDS ((int64_t)3600)
/* How long an upload that no run names is kept. */
#define UPLOAD_GRACE_SECONDS ((int64_t)24 * 3600)

struct db;

/* Adding a file again changes nothing. */
int files_add(struct db *db, const char *project, const struct blob *blob, const char *author,
              int64_t at, struct error *err);
/* Fails with `not_found`. */
int files_get(struct db *db, const char *project, const char *digest, struct blob *blob,
              struct error *err);
