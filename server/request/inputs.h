/* A run's inputs, from what a request names to the list of files that the journal pins. */
#pragma once

#include "server/policy/catalog.h"

struct db;

/* Writes {"inputs", "corpora"} for a request's "inputs", which may be absent; only then may `db` be
 * NULL. Nothing but uploaded files, promoted artifacts and the catalog's corpora can be named. */
int inputs_resolve(struct db *db, const struct catalog *catalog, struct json request,
                   struct buf *out, struct error *err);
/* Fails with `too_large` unless the files fit a sandbox of the resolved agent. */
int inputs_check_fit(struct json files, struct json agent, struct error *err);
