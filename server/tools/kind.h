/* What a kind of tool implements. Private to this folder. */
#pragma once

#include "server/tools/tools.h"

/* The fields that every tool has, for a kind's own fields_check(). */
#define TOOL_COMMON_FIELDS \
    "type", "description", "parameters", "effect", "idempotent", "approval", "timeout_seconds"

/* Borrowed until `start` returns. */
struct tool_request {
    struct json arguments;
    const char *effect_id; /* NULL for a read. */
    int64_t timeout_ms;
};

struct tool_kind {
    const char *type;
    /* Reads the fields of this kind, and refuses unknown ones. Returns the tool's state. */
    void *(*open)(struct http_client *client, const char *name, struct json config,
                  const char *path, struct error *err);
    void (*close)(void *tool);
    /* Returns the call's state. The contracts are those of tool_start() and tool_cancel(). */
    void *(*start)(void *tool, const struct tool_request *request, tool_done *done, void *arg);
    void (*cancel)(void *call);
};

extern const struct tool_kind http_tool_kind;
