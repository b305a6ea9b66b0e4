/* What a worker's boot program is sent: the worker's modules. Compiling them would be half of a
 * sandbox's start, so the first worker hands back its bytecode, for those that follow. */
#pragma once

#include "server/sandbox/frame.h"

struct bundles {
    struct bundle *items;
    size_t count;
};

/* Answers a `boot` frame, or keeps a `compiled` one, and returns whether the frame was either.
 * Only for a worker that has not said hello, and so has been sent no code but ours. What one
 * runtime has compiled is never given to another. */
bool bundles_take_frame(struct bundles *bundles, const struct runtime *runtime,
                        const struct frame *frame, struct evbuffer *output);
void bundles_free(struct bundles *bundles);
