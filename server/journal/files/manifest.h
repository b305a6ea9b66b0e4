/* Lists of files, as the journal holds a run's inputs and a step's artifacts: arrays of
 * {"path", "digest", "size"}. An input that came with a follow-up also has "step", the first that
 * sees it, and from there on it replaces any earlier entry with its path. No I/O. */
#pragma once

#include "base/crypto.h"
#include "base/json/json.h"

#define MANIFEST_MAX_FILES 10000
#define MANIFEST_MAX_PATH 1024
#define CHECKPOINT_MAX_PARTS 2048
#define BLOB_MAX_BYTES ((int64_t)1 << 30)

/* A file's content, by its SHA-256. */
struct blob {
    char digest[DIGEST_SIZE];
    int64_t size;
};

/* Whether it is 64 lower-case hexadecimal digits. */
bool blob_digest_valid(const char *digest);

/* Why the path cannot name a file inside a folder, as the end of a sentence; NULL if it can. */
const char *manifest_path_fault(const char *path, size_t len);

/* Appends an entry to the array being written. */
void manifest_put(struct buf *out, const char *path, const struct blob *blob);
struct blob manifest_blob(struct json entry);
/* Writes the entries that a step sees, without their "step". It suits a list of corpora too. */
void manifest_put_visible(struct buf *out, const char *key, struct json list, int step);
/* Whether a list from outside has sound entries, and not too many. An absent list has. */
bool manifest_valid(struct json list);
/* The same for inputs, which are in the order of their steps, and counted step by step. */
bool manifest_inputs_valid(struct json list);
