/* What a model answered, whatever its provider. */
#pragma once

#include "base/buf.h"

#include <stdint.h>

/* What requests have cost. */
struct model_spending {
    int64_t input_tokens, output_tokens; /* As far as the provider said. */
    int64_t charged_tokens;              /* Both, with estimates where it did not. */
    double cost_usd;                     /* Counts only if the model is priced. */
};

/* Borrowed until the callback returns. */
struct model_reply {
    struct buf text;
    struct buf reasoning; /* What the provider sent apart from the text. */
    /* "stop", "length" or "other"; or "unfinished" if the turn was paused, or was said to end in a
     * call that did not come. */
    const char *finish_reason;
    int64_t input_tokens; /* -1 where the provider did not say. */
    int64_t output_tokens;
    int attempts;
    struct model_spending discarded; /* By the attempts before the last. */
    bool streamed;
    /* Native calls: an array of {"id", "name", "arguments"}, or empty. Ids are present and
     * distinct. `arguments` is a string with the text that the model wrote, which may be anything.
     */
    struct buf tool_calls;
    /* JSON that the provider needs back with this message, such as signed thinking; or empty. */
    struct buf echo;
    int64_t cached_tokens; /* Of the input tokens. */
    double cost_usd;       /* Counts only if the model is priced. */
    const char *model;     /* The configured name of the model that answered. */
};
