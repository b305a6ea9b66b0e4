/*
 * DIR/last-commit: how many commits the database had when a server last wrote to it. SQLite opens a
 * database whose log was lost, or an older copy, without complaint; the runs in it would then
 * repeat their writes. The file is written after each commit and is not synced, so it may lag, but
 * it is never ahead of the right database.
 */
#pragma once

#include "base/crypto.h"
#include "base/error.h"

#include <stdbool.h>
#include <stdint.h>

#define LAST_COMMIT_FILE "last-commit"

struct last_commit {
    char instance[DIGEST_SIZE];
    int64_t number;
};

/* False if the file is missing or unreadable, which proves nothing. */
bool last_commit_read(const char *directory, struct last_commit *last);
/* Returns the descriptor for last_commit_write(), or -1 with a warning in the log. */
int last_commit_open(const char *directory);
/* Once that commit is durable. A failure leaves the file behind, which is allowed. */
void last_commit_write(int fd, const char *instance, int64_t number);
