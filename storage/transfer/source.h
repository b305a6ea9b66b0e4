/* A data directory as the source of a transfer to PostgreSQL. Nothing here changes it. Blocks. */
#pragma once

#include "storage/directory/identity.h"

/* Takes the directory's lock, and fails as a server's start would. `fingerprint` differs once its
 * database has changed, or for a version of Reprise that would give it other rows. */
int source_open(struct directory *source, const char *path, struct identity_waivers waivers,
                char fingerprint[DIGEST_SIZE], struct error *err);
/* Returns whether its schema or its index is behind; or -1. */
int source_is_behind(const struct directory *source, struct error *err);
/* Gives it, in place of its own database, an upgraded copy: a nameless file in `scratch`. */
int source_upgrade(struct directory *source, const char *scratch, struct error *err);
