/* One stream of a step's output, of which only the head and the tail are kept. */
#pragma once

#include "base/buf.h"

#include <stdint.h>

struct capture {
    size_t limit; /* Of the head and the tail together. */
    struct buf head, tail;
    uint64_t total;
};

/* `skipped` bytes, which the worker dropped, came before these. */
void capture_add(struct capture *capture, uint64_t skipped, const char *bytes, size_t len);
/* Writes a JSON string that does not depend on how the output was cut into pieces. */
void capture_write(const struct capture *capture, struct buf *out, const char *key);
void capture_free(struct capture *capture);
