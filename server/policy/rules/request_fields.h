/* A request to a host, as rules see it. No I/O. */
#pragma once

#include "server/policy/hosts.h"

/* Starts as `{0}`. */
struct request_fields {
    struct host_port to;
    char method[METHOD_SIZE + 1];
    struct buf path;   /* Decoded, with no slash at its end. */
    bool odd_path;     /* Servers differ on what it names. */
    struct buf fields; /* An object: those of the query, and of a JSON, form or multipart body. */
    const char *doubt; /* Why those may not be what the service reads; or NULL. */
};

#define scoped_request_fields __attribute__((cleanup(request_fields_free)))

/* False if the call is not a request that could be sent. Free it whatever the outcome. */
bool request_fields_read(struct json target, struct json arguments, struct request_fields *request);
void request_fields_free(struct request_fields *request);
/* In `pattern`, "*" and "{name}" stand for any text. Case is ignored. An odd path matches all. */
bool request_path_matches(const struct request_fields *request, const char *pattern);
/* Whether it could be the request of a tool with that {"method", "url"}. */
bool request_goes_to(const struct request_fields *request, struct json address);
