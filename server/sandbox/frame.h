/* The framing of docs/contributing/worker-protocol.md. No I/O. */
#pragma once

#include "server/sandbox/sandbox.h"

struct evbuffer;

/* Borrows from the buffer that it was read from, until that buffer next changes. */
struct frame {
    struct json header;
    const char *body;
    size_t body_len;
    size_t size; /* On the wire: what to drain once the frame has been used. */
};

/* Looks at the first frame of `input`. Returns 1 if it is whole, and 0, in constant time, if more
 * bytes are needed. Fails with `worker_protocol`; for a frame that is too large, as soon as its
 * lengths have come. */
int frame_peek(struct evbuffer *input, struct frame *frame, struct error *err);
/* Appends a frame. Fails with `worker_protocol`, and appends nothing, if it is too large. */
int frame_write(struct evbuffer *output, struct json header, const char *body, size_t body_len,
                struct error *err);
