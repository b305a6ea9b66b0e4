/* A build's context: a tar archive, made as it is read, whose files are root's and readable. */
#pragma once

#include "base/error.h"

#include <sys/types.h>

struct tar;

/* Holds `dockerfile` and, unless it is NULL, the directory `packages` with its files, folders and
 * links. No link is followed. */
struct tar *tar_open(const char *dockerfile, const char *packages, struct error *err);
/* As read(2). Blocks. */
ssize_t tar_read(void *tar, char *bytes, size_t size);
/* Frees it. Fails with the cause if a read did, and otherwise leaves `err` alone. */
int tar_close(struct tar *tar, struct error *err);
