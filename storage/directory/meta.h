/* Single facts about the database, by name. Every version of the schema has this table. */
#pragma once

#include "base/crypto.h"
#include "base/error.h"

#include <stdint.h>

struct db;

/* A random name that the database was given when it was made. It is the directory's identity. */
#define META_INSTANCE "instance"
/* The public half of signing.key, and a digest of admin.key. */
#define META_SIGNING_KEY "signing_key"
#define META_ADMIN_KEY "admin_key"
/* In a backup that has not been served. It holds the fingerprint of the backup's damage, if any. */
#define META_BACKUP "backup"

/* Returns whether there is a value, which is otherwise ""; or -1. */
int meta_get(struct db *db, const char *name, char value[DIGEST_SIZE], struct error *err);
/* A NULL value removes it. Writes nothing if nothing changes. */
int meta_set(struct db *db, const char *name, const char *value, struct error *err);

/* How often a run that had ended has changed; triggers count that. Returns -1 on failure. */
int64_t meta_revisions(struct db *db, struct error *err);
/* How many commits a server has made. Returns -1 on failure. */
int64_t meta_commits(struct db *db, struct error *err);
/* Counts the transaction that is under way. */
int meta_count_commit(struct db *db, struct error *err);
