/* The conversation that a model is sent. It is built from stored text alone. No I/O. */
#pragma once

#include "server/engine/record.h"

/* Writes the array of messages that asks for the record's next step. */
void context_write(struct buf *out, const struct record *record);
