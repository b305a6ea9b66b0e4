/* What a run has spent on models, its sub-agents' spending included. */
#pragma once

#include "base/json/json.h"

struct usage {
    int64_t input_tokens, output_tokens;
    int64_t
        charged_tokens; /* What a budget counts: both, or an estimate where there was no count. */
    double cost_usd;
    bool priced;
};

/* Adds an event's "usage", which may be absent or from outside. */
void usage_add(struct usage *total, struct json usage);
void usage_write(struct buf *out, const char *key, const struct usage *usage);
