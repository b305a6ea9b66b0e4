/* The conversation that a model is sent. It is built from stored text alone. No I/O. */
#pragma once

#include "server/journal/record.h"

/* Writes the request of model_start() for the record's next step, or with `question` for a reply
 * in plain words to that. Returns a generous estimate of its tokens. */
int64_t context_write(struct buf *out, const struct record *record, const char *question);

/* How to make the conversation smaller than it now is. Returns false if nothing more can go. */
bool context_shrink(const struct record *record, int *shortened, int *dropped);
