/* Which runs came from another server. */
#pragma once

#include "base/json/json.h"
#include "storage/tables/journal.h"

struct import_row {
    const char *run;
    const char *author;
    int64_t at;
    const char *public_key;
};

/* Call before the run is stored, so that it is not counted among this server's. */
int imports_add(struct db *db, const struct import_row *row, struct error *err);
/* Replaces the run's head in the index. */
int imports_set_head(struct db *db, const char *run, struct json head, struct error *err);
/* Gives the key that first sealed the run, or "" if the run was made here. */
int imports_origin(struct db *db, const char *run, struct seal *origin, struct error *err);

struct family_census {
    bool made_here; /* A member that can write, so not a replay, was made on this server. */
    bool under_way; /* A member has not ended. */
};

int imports_census(struct db *db, const char *family, struct family_census *census,
                   struct error *err);
