/* Browsers' sessions and sign-in links, by digest. Only a shared store has them. */
#pragma once

#include "base/error.h"

#include <stdint.h>

struct db;

struct ticket_row {
    bool is_link;
    const char *digest, *key;
    int64_t expires_at;
};

/* Changes when a row comes or goes, and is all zero while there is none. */
struct tickets_version {
    int64_t count, sum;
};

typedef void ticket_visitor(void *arg, const struct ticket_row *row);

/* Also removes those that have expired, and the oldest of its kind past `limit`. */
int tickets_add(struct db *db, const struct ticket_row *row, int64_t now, int64_t limit,
                struct error *err);
/* Returns whether it was there; or -1. */
int tickets_remove(struct db *db, bool is_link, const char *digest, struct error *err);
/* Oldest first. */
int tickets_all(struct db *db, ticket_visitor *visit, void *arg, struct error *err);
int tickets_version(struct db *db, struct tickets_version *version, struct error *err);
