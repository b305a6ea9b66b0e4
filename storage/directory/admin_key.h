/* DIR/admin.key, for a server that is given no key. The database records a digest of it. */
#pragma once

#include "storage/directory/directory.h"

/* Fails with `data_damaged` if the database records a key, and the file does not hold it. */
int admin_key_check(const struct directory *directory, struct error *err);
/* Writes a new key to the file. */
int admin_key_create(const char *directory, struct error *err);
/* Records the file's key if there is no record. With no file, drops the record. */
int admin_key_adopt(struct db *db, const char *directory, struct error *err);
/* The directory is open alone. After a crash, do it again. */
int admin_key_replace(struct directory *directory, struct error *err);
