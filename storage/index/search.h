/* Full-text search: the words of each run, and how a person's query is read. */
#pragma once

#include "base/error.h"

struct db;

/* Each replaces one part of the text that a run is found by. The run must be in the index. */
int search_set_request(struct db *db, const char *run, const char *text, struct error *err);
int search_set_outcome(struct db *db, const char *run, const char *text, struct error *err);
/* Of a finding that has just been stored. */
int search_add_finding(struct db *db, const char *id, const char *text, struct error *err);
/* Brings in the run's findings. */
int search_refresh_findings(struct db *db, const char *run, struct error *err);

/* A query for text that has every word and every "quoted phrase". Nothing else in `words`
 * is syntax. The caller frees it. Fails if the query is too long. */
char *search_query(struct db *db, const char *words, struct error *err);

/* SQL: a table `found`, whose `rowid` is the number of each row that the query ?2 matches. */
#define MATCHING(table, text)                                                           \
    DIALECT("(SELECT rowid AS rowid FROM " table " WHERE " table " MATCH ?2) AS found", \
            "(SELECT * FROM (SELECT rowid FROM " table " WHERE ?2 != '' AND "           \
            "stems(" text ") @> stems(replace(?2, '+', ' ')) AND "                      \
            "(strpos(?2, '+') = 0 OR " text                                             \
            " LIKE ALL ((SELECT phrases(?2))::text[])) OFFSET 0) AS matches "           \
            "ORDER BY rowid DESC) AS found")
#define MATCHING_RUNS MATCHING("run_search", "request || outcome || findings")
#define MATCHING_FINDINGS MATCHING("finding_search", "text")
/* SQL: the number of the row that a page ends before, or if there is none, one above all. */
#define NUMBER_OF(row) "coalesce((SELECT number FROM " row "), 9223372036854775807)"
