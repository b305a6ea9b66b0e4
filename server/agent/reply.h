/* Finding the code in a model's reply. No I/O. */
#pragma once

#include "base/buf.h"

#include <stdbool.h>

struct reply {
    struct buf code; /* Every block to run, joined in order. Empty if there is none. */
    /* The reply as later prompts repeat it: without reasoning sections and invented
     * observations. Never empty, since providers refuse an empty message. */
    struct buf said;
    struct buf reasoning; /* The reasoning sections. */
    struct buf
        words; /* All of the text but reasoning and control tokens. Empty if that is blank. */
};

/* `cut_short` says that the reply hit its token limit. `reply` starts zeroed. Takes linear time. */
void reply_parse(const char *text, size_t len, bool cut_short, struct reply *reply);
/* Appends `code` as a model would have written it, for a step that a person supplied. */
void reply_render_code(struct buf *out, const char *code, size_t len);
void reply_free(struct reply *reply);

#define scoped_reply __attribute__((cleanup(reply_free)))
