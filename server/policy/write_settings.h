/* What the operator or the caller has declared about the writes of a tool or a host. */
#pragma once

#include "base/json/json.h"

/* For the fields_check() of whatever holds such settings. */
#define WRITE_SETTING_FIELDS                                                           \
    "identity", "identity_scope", "refusal_statuses", "errors_in_doubt", "idempotent", \
        "idempotency_window_seconds"

/* Borrows from the text that it was read from. */
struct write_settings {
    struct json identity; /* An array of names, or absent. */
    bool project_scope;
    bool idempotent;
    int64_t window_ms; /* For which the service remembers a key. */
    struct json refusal_statuses;
    bool errors_in_doubt;
};

/* Checks the settings among the members of `object`. `parameters` is the schema of the tool's
 * arguments; it is absent for a host, or if it is not known yet. */
int write_settings_check(struct json object, struct json parameters, const char *path,
                         struct error *err);
/* Copies those that `object` has into the definition being written. */
void write_settings_put(struct buf *out, struct json object);

/* Today's settings; but a tool is idempotent only if it also was when the run began. */
struct write_settings write_settings_of_tool(struct json pinned, struct json today);
/* For a call that exchange_check() has passed, from the run's allow_hosts and today's ceiling.
 * Each setting is the ceiling's, or else the run's. */
struct write_settings write_settings_of_host(struct json target, struct json arguments,
                                             struct json hosts, struct json ceiling);
