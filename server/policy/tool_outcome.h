/* How a call to a tool or a host ended. */
#pragma once

#include "base/error.h"
#include "server/policy/write_settings.h"

#define TOOL_MAX_RESULT (16 * 1024 * 1024)

/* What the code is told. */
enum tool_status {
    TOOL_SUCCEEDED,
    TOOL_FAILED,  /* An error is raised. */
    TOOL_UNKNOWN, /* Nothing: a timeout, a reset, 502 or 504. Writes only. */
};

/* What became of a write, whatever the code is told. */
enum write_outcome {
    WRITE_UNKNOWN,
    WRITE_DONE,
    WRITE_REFUSED,
};

/* With a space between them. `{0}` is none. */
struct credential_names {
    char text[200];
};

/* Unless it is there, or there is no room. */
void credential_names_add(struct credential_names *names, const char *name);

/* Borrowed until the callback returns. */
struct tool_outcome {
    enum tool_status status;
    struct json result;
    struct error error; /* Unless it succeeded. The code and message reach the agent's code. */
    enum write_outcome write; /* As if this were its first send, and nothing were declared. */
    int http_status;          /* 0 if none came. */
    bool own_error;           /* The tool itself reported the failure, as an MCP tool does. */
    /* The request was not sent for want of these, or had them and got a 401. */
    struct credential_names credentials;
    bool renewed; /* The run has been given new credentials since the request left. */
};

/* What a whole reply with this status says of a first send. */
enum write_outcome write_outcome_of_status(int http_status, bool through_egress);
/* `write` and `status`, once `refusal_statuses` and `errors_in_doubt` are applied. Both are for a
 * first send. A host's 502 that is declared a refusal succeeds, with the response as `result`. */
enum write_outcome write_outcome_of(const struct tool_outcome *outcome,
                                    const struct write_settings *settings);
enum tool_status tool_status_of(const struct tool_outcome *outcome,
                                const struct write_settings *settings);

/* The call is freed when this returns. */
typedef void tool_done(void *arg, const struct tool_outcome *outcome);
