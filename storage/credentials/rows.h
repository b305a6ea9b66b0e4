/* Runs' credentials, which are encrypted before they come here. A row is that of a line: a run that
 * is no sub-agent's. Times are Unix milliseconds. */
#pragma once

#include "base/buf.h"
#include "base/error.h"

#include <stdint.h>

struct db;

int credentials_store(struct db *db, const char *line, const char *encrypted, int64_t now,
                      struct error *err);
/* Appends those of the run's line, unless that had ended by `horizon`. An imported run has none,
 * whatever line its journal claims. */
int credentials_find(struct db *db, const char *run, const char *line, int64_t horizon,
                     struct buf *encrypted, struct error *err);
/* A row that is no run's: a schedule's, or a retry's that has yet to start. It is erased as if a
 * run ended then; with 0, never. */
int credentials_set_aside(struct db *db, const char *name, const char *encrypted, int64_t ends_at,
                          struct error *err);
int credentials_remove(struct db *db, const char *name, struct error *err);
int credentials_note_end(struct db *db, const char *run, int64_t now, struct error *err);
/* The earliest end of a run that has any, or INT64_MAX. */
int credentials_first_end(struct db *db, int64_t *ended_at, struct error *err);
/* Erases a batch of those whose runs had ended by `horizon`. */
int credentials_erase(struct db *db, int64_t horizon, struct error *err);
