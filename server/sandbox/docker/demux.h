/* Takes apart an attached container's stream. Each piece has a byte that names its stream, three
 * zeros, and four bytes of length. No I/O. */
#pragma once

#include "base/buf.h"

#include <stdbool.h>
#include <stdint.h>

#define DEMUX_MAX_ERRORS 8192

struct evbuffer;

/* `{0}` is the start of a stream. */
struct demux {
    uint32_t left; /* Of the current piece. */
    bool is_output;
    struct buf errors; /* The first DEMUX_MAX_ERRORS bytes of standard error. The owner frees it. */
};

/* Uses up `input`, but for part of a header, and moves standard output to `output`. Returns false
 * at a header that is not one. */
bool demux_feed(struct demux *demux, struct evbuffer *input, struct evbuffer *output);
