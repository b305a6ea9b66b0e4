/* Checking a whole data directory or shared store at one moment, which a server may be using.
 * Blocks. */
#pragma once

#include "server/archive/damage.h"

struct check_order {
    const char *directory;
    const char *mend_from; /* A backup, or any directory that may have a lost file; or NULL. */
    bool accepts_loss;     /* Let a server start though all the files are gone. */
    const char *url;       /* Of a shared store, which is then checked in place of a directory. */
    const struct key_secrets *secrets; /* For its keys; with NULL, its public key is trusted. */
};

/* Reports what is wrong after mending. Returns how many files it mended, or -1. */
int64_t check_directory(const struct check_order *order, struct damage_report *report,
                        struct error *err);
