/* The totals of rules. The checks are those of server/policy/rules/rules.h. */
#pragma once

#include "server/journal/ledger.h"

struct db;

struct counted_call {
    const char *run, *family, *line;
    const char *subject; /* Its digest. */
    int64_t at;
    struct json event; /* The data of call.counted. */
};

/* Once the run has its own row. */
int totals_add(struct db *db, const struct counted_call *call, struct error *err);
/* Writes the question's checks, complete. */
int totals_complete_checks(struct db *db, const char *project,
                           const struct ledger_question *question, struct buf *out,
                           struct error *err);
