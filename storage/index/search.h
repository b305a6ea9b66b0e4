/* Full-text search: the words of each run, and how a person's query is read. */
#pragma once

#include "base/error.h"

struct db;

/* Each replaces one part of the text that a run is found by. The run must be in the index. */
int search_set_request(struct db *db, const char *run, const char *text, struct error *err);
int search_set_outcome(struct db *db, const char *run, const char *text, struct error *err);
/* Brings in the run's findings. */
int search_refresh_findings(struct db *db, const char *run, struct error *err);

/* An FTS5 query for text that has every word and every "quoted phrase". Nothing else in `words`
 * is syntax. The caller frees it. Fails if the query is too long. */
char *search_query(const char *words, struct error *err);
