/* An HTTP request from a sandbox, as a call: reading it and judging it. No I/O. */
#pragma once

#include "server/policy/hosts.h"

#define EXCHANGE_MAX_BODY ((size_t)10 << 20)

struct header {
    char *name, *value;
};

/* Starts as `{0}`. */
struct exchange {
    char method[METHOD_SIZE + 1];
    bool secure;
    struct host_port to; /* With the scheme's port if the URL has none. */
    char *address;       /* The URL up to its query. */
    char *query;         /* From the "?", or "". */
    struct header *headers;
    size_t header_count;
    struct buf body;
};

#define scoped_exchange __attribute__((cleanup(exchange_free)))

/* Whether a call's target is an origin, and so not the name of a tool. */
bool exchange_is_target(struct json target);
bool exchange_is_read(struct json arguments);
bool is_header_name(const char *name);
/* Whether a header belongs to one connection, so that it is not passed on. */
bool is_hop_header(const char *name);

/* Reads a call that a hostile worker made. Call exchange_free() whatever the outcome. */
int exchange_read(struct json target, struct json arguments, struct exchange *exchange,
                  struct error *err);
void exchange_free(struct exchange *exchange);

struct exchange_grants {
    struct json hosts;   /* The run's allow_hosts. */
    struct json ceiling; /* Today's. */
    struct json secrets; /* The names that the run was granted. */
    struct json vault;   /* From vault_describe(). */
};

/* Succeeds if the call may be sent. `write` is how it was journalled. */
int exchange_check(struct json target, struct json arguments, bool write,
                   const struct exchange_grants *grants, struct error *err);
