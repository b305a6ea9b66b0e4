/* Whole small files. These block, so a serving event loop does not call them. */
#pragma once

#include "base/buf.h"
#include "base/error.h"

#include <stdbool.h>

/* Appends the file. Fails with ERR_NOT_FOUND if it is missing, and ERR_TOO_LARGE past `limit`. */
int file_read(const char *path, size_t limit, struct buf *out, struct error *err);
/* Writes a file that only its owner can read, durably and whole or not at all. */
int file_publish(const char *path, const void *bytes, size_t len, struct error *err);
/* Makes the directory and its missing parents, durably, and for their owner alone. */
int file_make_directory(const char *path, struct error *err);
/* Makes a file's bytes, or a directory's entries, durable. */
int file_sync(const char *path, struct error *err);
/* Removes as much as it can, and follows no link. */
void file_remove_tree(const char *path);
/* Makes the directory entry of `path` durable. */
int file_sync_parent(const char *path, struct error *err);
/* Writes every byte, or fails with errno set. */
int file_write_all(int fd, const void *bytes, size_t len);
/* Whether a short write would return at once. Waits `ms` for that, or without end if -1. */
bool file_writable(int fd, int ms);
/* Replaces `part` with about `size` more bytes of the file, or what is left. */
int file_read_part(int fd, const char *path, size_t size, struct buf *part, struct error *err);
