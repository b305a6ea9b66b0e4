/* Which run a callback URL reaches. */
#pragma once

#include "base/buf.h"
#include "base/error.h"
#include "base/id.h"

struct db;

struct callback_target {
    char run[ID_SIZE], project[NAME_SIZE];
    struct buf name; /* Of the signal, as JSON. The caller frees it. */
    bool keep_equal;
};

/* Of a run and its forks, which share their URLs, finds the newest that has not ended, or else the
 * newest. Fails with `not_found`. */
int callbacks_find(struct db *db, const char *digest, struct callback_target *target,
                   struct error *err);
