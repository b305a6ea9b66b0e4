/*
 * DIR/reserve, a file that only holds space. Ordinary work stores nothing unless it is whole, and
 * urgent work borrows it, so that a full disk can still be dealt with. Safe on any thread; these
 * block.
 */
#pragma once

#include "base/error.h"

#include <stdbool.h>
#include <stdint.h>

struct reserve;

/* Does no I/O. The file is made by the first reserve_admit(). */
struct reserve *reserve_new(const char *directory);
/* Leaves the file. Accepts NULL. */
void reserve_free(struct reserve *reserve);

/* The size of the reserve for a database of that size, whose deletions it must pay for. */
int64_t reserve_size_for(int64_t database_bytes);
void reserve_resize(struct reserve *reserve, int64_t database_bytes);

/* Fails with `disk_full` unless ordinary work may go on, and store a file of `bytes`. */
int reserve_admit(struct reserve *reserve, int64_t bytes, struct error *err);
/* The most that reserve_admit() would allow, or -1 if it would allow nothing. */
int64_t reserve_room(struct reserve *reserve);
/* A commit found no room. Nothing is admitted until as much is free as the reserve holds. */
void reserve_note_full(struct reserve *reserve);
/* Does not block. */
bool reserve_disk_is_full(const struct reserve *reserve);

/* If the disk is full, or has less free than the reserve holds, frees the reserve's space and
 * returns true. Ordinary work then blocks until the same thread calls reserve_recall(). */
bool reserve_lend(struct reserve *reserve);
void reserve_recall(struct reserve *reserve);
