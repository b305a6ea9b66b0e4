/* A run's inputs, from what a request names to the list of files that the journal pins. */
#pragma once

#include "server/policy/catalog.h"

struct db;

/* Writes {"inputs", "corpora"} for a request's "inputs", which may be absent; only then may `db` be
 * NULL. Nothing but uploaded files, promoted artifacts and the catalog's corpora can be named. */
int inputs_resolve(struct db *db, const struct catalog *catalog, struct json request,
                   struct buf *out, struct error *err);
/* Likewise for a follow-up. `earlier` has the conversation's "inputs" and "corpora". Writes those
 * and then the request's, which are seen from `step` on, to `all`, and the request's alone to
 * `added`. */
int inputs_extend(struct db *db, const struct catalog *catalog, struct json request,
                  struct json earlier, int step, struct buf *all, struct buf *added,
                  struct error *err);
/* Writes the "inputs" and "corpora" of `files` that a step sees. */
void inputs_put_visible(struct buf *out, struct json files, int step);
/* Fails with `too_large` unless what each step sees fits a sandbox of the resolved agent. */
int inputs_check_fit(struct json files, struct json agent, struct error *err);
