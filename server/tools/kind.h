/* What a kind of tool implements. Private to this folder. */
#pragma once

#include "server/egress/credentials.h"
#include "server/tools/tools.h"

/* The fields that every tool has, for a kind's own fields_check(). */
#define TOOL_COMMON_FIELDS                                                        \
    "type", "description", "parameters", "effect", "approval", "timeout_seconds", \
        WRITE_SETTING_FIELDS

/* Ends inside a step of the default length. */
#define TOOL_DEFAULT_SECONDS 25

/* Borrowed until `start` returns. */
struct tool_request {
    struct json arguments;
    const char *effect_id; /* NULL for a read. */
    int64_t timeout_ms;
    const struct credentials *credentials; /* Until the call ends. */
};

/* Gets the `reply` that holds a result, whose bytes it takes; or else NULL, and the `failure`. */
typedef void tool_replied(void *arg, struct buf *reply, const struct tool_outcome *failure);

struct tool_kind {
    const char *type;
    /* Reads the fields of this kind, and refuses unknown ones. Returns the tool's state. */
    void *(*open)(struct http_client *client, const char *name, struct json config,
                  const char *path, struct error *err);
    /* May be NULL. Writes the members of the definition that the configuration need not give. */
    int (*derive)(void *tool, const struct tool_inspector *inspector, struct buf *out,
                  struct error *err);
    void (*close)(void *tool);
    /* Returns the call's state. The contracts are those of tool_start() and tool_cancel().
     * These three are NULL for a kind that runs in the sandbox. */
    void *(*start)(void *tool, const struct tool_request *request, tool_replied *done, void *arg);
    void (*cancel)(void *call);
    /* Writes the reply's value, without secrets, or fails the call: with ERR_UNPROCESSABLE if the
     * reply is the tool's own report of a failure. May run off the loop. */
    int (*read_result)(const void *tool, struct buf *reply, struct buf *result, struct error *err);
    /* May be NULL. Writes the members "method" and "url", if the tool has them. */
    void (*put_address)(const void *tool, struct buf *out);
};

extern const struct tool_kind http_tool_kind, python_tool_kind, search_tool_kind;

/* A tool that the configuration's "tools" does not list. */
struct tool_offer {
    const char *name;
    const struct tool_kind *kind;
    void *state; /* Taken, even after a failure. NULL for a kind that has nothing to send. */
    struct json derived; /* An object, as `derive` fills. */
    struct json config;  /* The operator's settings, which win. May be absent. */
    double seconds;      /* Unless those say otherwise. */
};

int tools_offer(struct tools *tools, const struct tool_offer *offer, struct error *err);
/* Makes known what has been offered since tools_discover() began. */
void tools_announce(struct tools *tools);
/* Checks the values of TOOL_COMMON_FIELDS. */
int tools_check_settings(struct json config, const char *path, struct error *err);

/* Writes the `derived` of the built-in tool. */
void python_tool_write_visit_webpage(struct buf *out);
