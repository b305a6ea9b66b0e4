/* Replacing a key's file together with the database's record of it. For storage/ alone. */
#pragma once

#include "base/buf.h"
#include "storage/directory/directory.h"
#include "storage/store.h"

#define KEY_FILE_MAX_BYTES (16 * KIB)

/* Commits `record`, and then puts `text` in DIR/NAME. A file that was there is kept as
 * NAME.replaced-TIME. The directory is open alone, and its database is closed afterwards. */
int key_file_replace(struct directory *directory, const char *name, const struct buf *text,
                     store_job *record, void *arg, struct error *err);
