/* Reading an event stream as it arrives, in pieces of any size, in linear time. */
#pragma once

#include "base/buf.h"

#include <stdbool.h>

/* Borrowed until the handler returns. */
struct sse_event {
    const char *type; /* "message" unless the stream names another. */
    const char *data; /* Followed by a NUL. */
    size_t len;
};

/* Returns false to stop reading. */
typedef bool sse_handler(void *arg, const struct sse_event *event);

enum sse_status {
    SSE_MORE,
    SSE_STOPPED,
    SSE_TOO_LARGE,
};

/* Set `limit`, and leave the rest zero. */
struct sse {
    size_t limit; /* Bytes that one unfinished event may hold. */
    struct buf line, type, data;
    bool past_first_line, after_cr;
};

/* Calls `handler` for each event that these bytes complete. Beyond the standard, an `error:` line,
 * which some model servers send, is the data of an event of type "error".
 * Once the result is not SSE_MORE, the parser can only be freed. */
enum sse_status sse_feed(struct sse *sse, const char *bytes, size_t len, sse_handler *handler,
                         void *arg);
void sse_free(struct sse *sse);
