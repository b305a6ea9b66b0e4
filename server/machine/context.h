/* The conversation that a model is sent. It is built from stored text alone. No I/O. */
#pragma once

#include "server/journal/record.h"

/* The start of a record's requests, as far as it cannot change, from which the next is built.
 * Starts zeroed. */
struct context {
    struct buf request;
    /* All that is said between two replies is one message, since some models insist that roles
     * alternate. Its text is gathered as it is escaped in the journal, which saves decoding it. */
    struct buf text, images;
    int64_t image_count, image_bytes;
    int steps;
    int shortened, dropped; /* As the record had them. */
    bool has_native_tools, has_vision;
};

/* Leaves it zeroed. */
void context_free(struct context *context);

/* Fills the empty `out` with the request of model_start() for the record's next step, or with
 * `question` for a reply in plain words to that. Returns a generous estimate of its tokens. */
int64_t context_write(struct context *context, struct buf *out, const struct record *record,
                      const char *question);

/* How to make the conversation smaller than it now is. Returns false if nothing more can go. */
bool context_shrink(const struct record *record, int *shortened, int *dropped);
