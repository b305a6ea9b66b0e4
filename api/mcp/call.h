/* One tools/call, from its arrival until it is known whether its reply was delivered. For use
 * within api/mcp/. */
#pragma once

#include "api/api.h"
#include "api/mcp/arguments.h"
#include "api/mcp/message.h"
#include "api/mcp/results.h"
#include "storage/fronts/mcp_calls.h"

/* A request's body, and what was read from it. */
struct mcp_request {
    struct buf text;
    struct mcp_message message;
    struct mcp_arguments arguments; /* Of a tools/call. */
};

void mcp_request_free(struct mcp_request *asked);

/* Takes the request, and all that `asked` holds. */
void mcp_call_start(struct api *api, struct request *request, struct mcp_request *asked);
/* Cancels the call that has this id, if it came with the same key and in the same MCP session. */
void mcp_call_cancel(struct api *api, const struct request *request, struct json id);

/* What a call must do next to have its work begun. */
enum mcp_action {
    MCP_CREATE,
    MCP_SEND_STEP, /* Once the row is stored. */
    MCP_FINISH_SESSION,
    MCP_CANCEL_RUN,
    MCP_AWAIT_SESSION,
    MCP_FOLLOW,
};

struct mcp_plan {
    /* Borrowed. */
    const struct mcp_arguments *arguments;
    const struct caller *caller;
    const struct catalog *catalog;
    const char *python_agent; /* Or NULL. */

    struct mcp_call_row row; /* Its two digests are "" unless the tool begins work. */
    bool has_row;            /* It is stored. */
    enum mcp_action action;
    struct buf body; /* Of the runner's command. */
};

/* Sets the row's digests, by which a call is known when it is sent again. */
void mcp_plan_identify(struct mcp_plan *plan);
/* Fails with `idempotency_key_reused` unless that row is of a call with the plan's arguments. */
int mcp_plan_adopt(struct mcp_plan *plan, const struct mcp_call_row *row, struct error *err);
/* For a store job. Sets the action, its body and the row. The call's files must have been stored
 * before MCP_CREATE is carried out. */
int mcp_plan_next(struct db *db, struct mcp_plan *plan, struct error *err);

/* Stores a call's files as uploads of its project. `done` may run before this returns. */
void mcp_store_files(struct api *api, const struct mcp_plan *plan, offload_done *done, void *arg);
