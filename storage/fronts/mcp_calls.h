/* What each MCP call began, kept until its reply is delivered; or, if it has an idempotency key,
 * for as long as its run. */
#pragma once

#include "base/crypto.h"
#include "base/error.h"
#include "base/id.h"

struct db;

struct mcp_call_row {
    char identity[DIGEST_SIZE], arguments[DIGEST_SIZE];
    char run[ID_SIZE];
    int step;
    int64_t after;
};

/* Returns whether there is one; or -1. */
int mcp_calls_find(struct db *db, const char *identity, struct mcp_call_row *row,
                   struct error *err);
/* Replaces any row with that identity. */
int mcp_calls_put(struct db *db, const struct mcp_call_row *row, struct error *err);
/* Leaves a row that a later call has put in its place. */
int mcp_calls_delete(struct db *db, const struct mcp_call_row *row, struct error *err);
