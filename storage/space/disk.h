/* The disk that holds a path. */
#pragma once

#include "base/error.h"

#include <stdint.h>

struct db;

/* In bytes. `free` is what this user may take. */
struct disk {
    int64_t free, size;
};

int disk_measure(const char *path, struct disk *disk, struct error *err);
/* How much a shared store's database takes of its own disk, whose size cannot be asked; or -1. */
int64_t disk_used_by_database(struct db *db, struct error *err);
/* Less than a tenth of it is free, and less than 10 GiB. */
bool disk_is_low(const struct disk *disk);
/* Returns -1 with `disk_full`, and a message that names the directory and its mount point. */
int disk_full(const char *directory, struct error *err);
