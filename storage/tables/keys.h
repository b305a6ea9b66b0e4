/* API keys, by digest. A row is never removed, so a name stands for one key for ever. */
#pragma once

#include "base/crypto.h"
#include "base/error.h"
#include "base/id.h"

#include <stdint.h>

struct db;

struct key_row {
    char project[NAME_SIZE], name[NAME_SIZE];
    char digest[DIGEST_SIZE];
    unsigned scopes;
    char author[NAME_SIZE], revoked_by[NAME_SIZE];
    int64_t at, revoked_at; /* The latter is 0 while the key works. */
};

/* Returns 0 to go on, or 1 to stop. */
typedef int key_visitor(void *arg, const struct key_row *row);

/* Fails with `key_exists` if the project has, or ever had, a key of that name. */
int keys_add(struct db *db, const struct key_row *row, struct error *err);
/* Of every project, revoked or not. */
int keys_all(struct db *db, key_visitor *visit, void *arg, struct error *err);
/* A number that grows whenever a key is made or revoked, from 0; or -1. */
int64_t keys_version(struct db *db, struct error *err);
/* By name, after `after`, which may be NULL. */
int keys_list(struct db *db, const char *project, const char *after, key_visitor *visit, void *arg,
              struct error *err);
/* Takes the row's `project`, `name`, `revoked_by` and `revoked_at`, and gives the row as it then
 * stands. Revoking again changes nothing. Fails with `not_found`. */
int keys_revoke(struct db *db, struct key_row *row, struct error *err);
