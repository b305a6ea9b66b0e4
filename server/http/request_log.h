/* Request ids, and the line that the log gets for each request. For use within server/http/. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#define REQUEST_ID_SIZE 129

/* Takes the client's X-Request-Id, which may be NULL, if it is a plain token; else makes an id. */
void request_id_choose(const char *offered, char id[REQUEST_ID_SIZE]);

/* Nothing here is the client's own text but the id. Strings that are NULL or "" are left out. */
struct request_summary {
    const char *id;
    const char *method;
    const char *route; /* As the table has it, so with no value from the path or the query. */
    const char *key;   /* Its name. */
    const char *run;
    int status;
    int64_t started_ms; /* On the monotonic clock. */
    bool is_from_peer;  /* The server that the client reached counts it. */
    bool was_forwarded; /* The reply is another server's. */
};

void request_log(const struct request_summary *summary);
