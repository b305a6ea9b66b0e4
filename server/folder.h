/* The regular files under a folder of this machine, for a corpus or an upload. */
#pragma once

#include "base/error.h"

#include <stddef.h>

/* `{0}` is empty. */
struct folder {
    char **files; /* Relative to the folder, in byte order. */
    size_t count;
    char **skipped; /* Links, devices and the like, which are never followed. */
    size_t skipped_count;
};

#define scoped_folder __attribute__((cleanup(folder_free)))

/* `path` itself may be a link. Fails if a name could not be an input's, or there are more files
 * than a run may have. Call folder_free() whatever the outcome. */
int folder_read(const char *path, struct folder *folder, struct error *err);
void folder_free(struct folder *folder);
