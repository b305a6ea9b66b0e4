/* What a model is told of a run, or of a step of a session. */
#pragma once

#include "base/json/json.h"

struct blobs;
struct db;

struct mcp_result_query {
    const struct blobs *blobs;
    const char *project, *run;
    int step;            /* Of a session; 0 for its latest. */
    const char *site;    /* What a page's path follows in a link. */
    bool is_repeat;      /* An earlier call began the work. */
    bool wants_end;      /* Only the run's end will do, even in a session. */
    bool is_patient;     /* Waits for a person too. */
    int64_t patience_ms; /* How much longer the caller can wait. */
};

enum mcp_standing {
    MCP_UNREADY, /* Worth waiting for. Nothing was written. */
    MCP_RUNNING, /* The result says that the work goes on. */
    MCP_WAITING, /* Likewise, once its wait is over. */
    MCP_FINAL,
};

/* For a store job. Adds the members of a tools/call result. Returns an mcp_standing; or -1. */
int mcp_put_result(struct db *db, const struct mcp_result_query *query, struct buf *out,
                   struct error *err);
/* The same for a call that was refused. */
void mcp_put_refusal(struct buf *out, const struct error *why);
