/* Opening a data directory to look at it. Nothing here changes what it holds. All of it blocks. */
#pragma once

#include "base/crypto.h"
#include "base/error.h"

#include <stdbool.h>

#define DATABASE_FILE "reprise.db"
#define DATABASE_LOG DATABASE_FILE "-wal"
#define SIGNING_KEY_FILE "signing.key"
#define ADMIN_KEY_FILE "admin.key"
#define CREDENTIAL_KEY_FILE "credentials.key"
#define BLOBS_FOLDER "blobs"
/* Where `reprise restore` works, until the copy is whole. */
#define RESTORE_FOLDER "restore.partial"

/* A part is missing, damaged or another directory's. The message says how to go on. */
#define directory_fault(err, ...) error_set(err, ERR_CONFLICT, "data_damaged", __VA_ARGS__)

struct db;

/* `{0}` before use, and directory_close() whatever the outcome. */
struct directory {
    char *path;
    int lock;      /* Or -1. */
    struct db *db; /* Read-only, and of any version that this one can migrate. */
    char instance[DIGEST_SIZE];
};

#define scoped_directory __attribute__((cleanup(directory_close)))

enum directory_access {
    DIRECTORY_SHARED, /* A server may be using it. */
    DIRECTORY_ALONE,  /* Takes its lock, or fails with `data_locked`. */
};

/* Fails with ERR_NOT_FOUND if the directory is new, but then has the lock. Fails with
 * `data_damaged`, `data_too_new` or `data_foreign` for a database that must not be used. */
int directory_open(struct directory *directory, const char *path, enum directory_access access,
                   struct error *err);
/* Opens a shared store's database in place of a directory, whose path is then "". It can be
 * written to. Fails with ERR_NOT_FOUND if it is new. */
int directory_connect(struct directory *directory, const char *url, struct error *err);
/* Keeps the lock. */
void directory_close_database(struct directory *directory);
void directory_close(struct directory *directory);

/* Returns the descriptor that holds the lock, or -1. */
int directory_lock(const char *path, struct error *err);
/* The name of a part that only a database could have left there, or NULL. */
const char *directory_remains(const char *path);
/* Fails unless this user owns the database. The server could not read what another one wrote. */
int directory_require_owner(const struct directory *directory, struct error *err);
