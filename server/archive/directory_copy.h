/* A checked copy of a data directory at one moment, for a backup or a restore. Blocks. */
#pragma once

#include "server/archive/damage.h"

struct directory_copy {
    const char *to;   /* An empty directory. */
    const char *base; /* An earlier backup, whose files are linked and not read; or NULL. */
    struct identity_waivers waivers;
    int64_t copied_files; /* Filled in: those that were not linked. */
};

/* Leaves the copy durable and marked as a backup. A damaged file is reported, and left out. */
int directory_copy(const struct directory *source, struct directory_copy *copy,
                   struct damage_report *report, struct error *err);
