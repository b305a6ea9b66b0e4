/* Backing up a data directory, which a server may be using. Blocks. */
#pragma once

#include "server/archive/damage.h"

struct backup {
    const char *directory;
    /* Absent, empty, or an earlier backup of the directory, which this one takes the place of. */
    const char *target;
    const char *base; /* Another backup to share files with, or NULL. */

    /* Filled in. */
    int64_t copied_files;
    char *
        kept; /* Where the earlier backup is, if it has what this one lacks. The caller frees it. */
};

/* The backup appears whole and durable, or not at all. */
int backup_take(struct backup *backup, struct damage_report *report, struct error *err);
