/*
 * What ties a data directory's parts together. The database has a random name, which the blobs and
 * last-commit repeat, and it records which keys are its own. A directory from before there were
 * such ties is judged by its contents, and gains them at its first start.
 */
#pragma once

#include "storage/directory/directory.h"

/* What identity_check() is to let pass. */
struct identity_waivers {
    bool older_database; /* The operator has said that it is a copy. */
    bool signing_key, admin_key;
};

/* Only reads. Fails with `data_damaged`. Call outside a transaction. */
int identity_check(const struct directory *directory, struct identity_waivers waivers,
                   struct error *err);
/* After that check. Makes the signing key of a new directory, and whatever ties are missing. */
int identity_establish(struct db *db, const char *path, const char *instance, struct error *err);
