/* Reading the arguments of a tools/call. tools.json describes them to the model. No I/O. */
#pragma once

#include "base/crypto.h"
#include "base/id.h"
#include "base/json/json.h"

/* With a stored agent's name, its tool's. So no agent can take the name of another tool. */
#define MCP_AGENT_PREFIX "agent_"

enum mcp_tool {
    MCP_RUN_PYTHON,
    MCP_GET_RESULT,
    MCP_STOP_RUN,
    MCP_AGENT,
};

struct mcp_file {
    struct json path;
    struct buf bytes;
};

/* Borrows the arguments' text. */
struct mcp_arguments {
    enum mcp_tool tool;
    char agent[NAME_SIZE];
    char run[ID_SIZE]; /* The session or the run that it names, or "". */
    int64_t step, wait_seconds;
    struct json code, task, variables, images, idempotency_key;
    struct mcp_file *files;
    int file_count;
    char digest[DIGEST_SIZE]; /* Of the tool, and of all the arguments that say what to do. */
};

/* Fails with ERR_NOT_FOUND if no tool could have that name. Free `out` even on failure. */
int mcp_arguments_read(const char *tool, struct json given, struct mcp_arguments *out,
                       struct error *err);
void mcp_arguments_free(struct mcp_arguments *arguments);
