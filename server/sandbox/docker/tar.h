/* Writes a build's context, as a GNU tar archive that belongs to root and that anyone may read. */
#pragma once

#include "base/error.h"

#include <stddef.h>

/* A request states its length first, so an archive is written twice: with no `fd`, to measure it.
 */
struct tar {
    int fd; /* A socket, or -1. */
    size_t size;
};

/* These block. */
int tar_add_text(struct tar *tar, const char *name, const char *text, struct error *err);
/* Adds `directory` as `name`, with its files, folders and links. No link is followed. */
int tar_add_tree(struct tar *tar, const char *name, const char *directory, struct error *err);
int tar_end(struct tar *tar, struct error *err);
