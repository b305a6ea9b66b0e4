/* Lists of files, as the journal holds a run's inputs and a step's artifacts: arrays of
 * {"path", "digest", "size"}. No I/O. */
#pragma once

#include "base/json/json.h"
#include "storage/blobs.h"

#define MANIFEST_MAX_FILES 10000
#define MANIFEST_MAX_PATH 1024

/* Why the path cannot name a file inside a folder, as the end of a sentence; NULL if it can. */
const char *manifest_path_fault(const char *path, size_t len);

/* Appends an entry to the array being written. */
void manifest_put(struct buf *out, const char *path, const struct blob *blob);
struct blob manifest_blob(struct json entry);
/* Whether a list from outside has sound entries, and not too many. An absent list has. */
bool manifest_valid(struct json list);
