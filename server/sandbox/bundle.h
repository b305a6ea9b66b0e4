/* What a worker's boot program is sent: the worker's modules. Compiling them would be half of a
 * sandbox's start, so the first worker hands back its bytecode, for those that follow. */
#pragma once

#include "server/sandbox/frame.h"

struct bundles {
    struct bundle *items;
    size_t count;
    struct pause *pauses;
    size_t pause_count;
};

/* What a worker is to do before it says hello. */
struct boot_order {
    const struct runtime *runtime;
    struct json preload; /* Names of modules, or absent. */
    bool is_template;
};

/* Answers a `boot` frame, or keeps a `compiled` one, and returns whether the frame was either.
 * Only for a worker that has not said hello, and so has been sent no code but ours. What one
 * runtime has compiled is never given to another. */
bool bundles_take_frame(struct bundles *bundles, const struct boot_order *order,
                        const struct frame *frame, struct evbuffer *output);
/* For after a failure of the spec's preloading, so that not every start has to find it again. */
void bundles_pause_preloading(struct bundles *bundles, const struct sandbox_spec *spec, int64_t ms);
bool bundles_may_preload(const struct bundles *bundles, const struct sandbox_spec *spec);
void bundles_free(struct bundles *bundles);
