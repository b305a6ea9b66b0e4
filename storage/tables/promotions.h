/* Which artifacts may be inputs, and who said so. Kept apart from the journal, which is sealed
 * when its run ends. */
#pragma once

#include "storage/blobs.h"

struct db;

struct promotion {
    int64_t at; /* 0 if there has been none. */
    char author[128];
    struct blob blob;
};

/* The first promotion of an artifact stands. */
int promotions_add(struct db *db, const char *run, const char *artifact, const struct blob *blob,
                   const char *author, int64_t at, struct error *err);
int promotions_get(struct db *db, const char *run, const char *artifact,
                   struct promotion *promotion, struct error *err);
