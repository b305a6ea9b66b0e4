/* Which releases may share a database, and which format they write. Both block. */
#pragma once

#include "base/error.h"

#include <stdint.h>

struct db;

/* Adds a row to `servers`, returns its epoch, and sets format_in_use(). Fails with `data_too_new`
 * if this release must not run there, and with `data_damaged` while `reprise migrate` is not done.
 */
int64_t versions_register(struct db *db, const char *node, struct error *err);
/* On a server's connection: raises format_in_use() once every server reads a newer one. */
int versions_refresh(struct db *db, struct error *err);
