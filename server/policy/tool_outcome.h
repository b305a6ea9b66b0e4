/* How a call to a tool or a host ended. */
#pragma once

#include "base/error.h"
#include "base/json/json.h"

#define TOOL_MAX_RESULT (16 * 1024 * 1024)

enum tool_status {
    TOOL_SUCCEEDED,
    TOOL_FAILED,  /* Definitely refused, or never sent. */
    TOOL_UNKNOWN, /* It may have taken place: a timeout, a reset, 502 or 504. Writes only. */
};

/* What became of a write, whatever the code is told. */
enum write_outcome {
    WRITE_UNKNOWN,
    WRITE_DONE,
    WRITE_REFUSED,
};

/* Borrowed until the callback returns. */
struct tool_outcome {
    enum tool_status status;
    struct json result;
    struct error error; /* Unless it succeeded. The code and message reach the agent's code. */
    /* This failure says nothing about an earlier attempt under the same key: the tool was not
     * reached, or answered 408, 409, 429 or 5xx. */
    bool transient;
    enum write_outcome write; /* As if this were its first send. */
};

/* The call is freed when this returns. */
typedef void tool_done(void *arg, const struct tool_outcome *outcome);
