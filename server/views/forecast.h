/* What a retry would do about writes, if its code makes the calls that it made before. */
#pragma once

#include "base/map.h"
#include "server/journal/record.h"
#include "server/policy/catalog.h"

struct db;

enum write_fate {
    FATE_REUSED, /* Kept from an earlier step, or answered from its record. */
    FATE_SENT,
    FATE_ASKED,
    FATE_DENIED, /* By a rule. */
    FATE_COUNT,
};

typedef void fate_visitor(void *arg, struct json target, enum write_fate fate);

/* Visits the writes of `source` and its sub-agents. `retry` is origin_retry()'s, and not stored.
 * `amounts` gathers what a batch's writes would add to rules' totals: the caller starts it empty,
 * and frees it with its values. */
int forecast_retry(struct db *db, const struct catalog *catalog, const struct record *source,
                   const struct record *retry, struct map *amounts, fate_visitor *visit, void *arg,
                   struct error *err);
