/* A PostgreSQL database as the target of a transfer. Between these two calls no server can join it,
 * and its triggers are off, since what they would write is copied too. Both block. */
#pragma once

#include "storage/directory/directory.h"

struct key_secrets;

enum target_state {
    TARGET_NEW,
    TARGET_BEGUN, /* By an earlier try with the same source. */
    TARGET_FINISHED,
};

/* Gives an empty database its schema, and the directory's identity and keys. Returns the state in
 * which it was found; or -1, with `data_foreign` if it holds anything else. After a failure, close
 * the connection. */
int target_begin(struct db *target, const struct directory *source, const char *fingerprint,
                 const struct key_secrets *secrets, struct error *err);
int target_finish(struct db *target, struct error *err);
