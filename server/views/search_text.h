/* The text that a run is found by. Bounded, so that indexing a run costs about the same whatever
 * it printed. No I/O. */
#pragma once

#include "server/journal/record.h"

/* Its id, task and metadata. */
void search_text_of_request(struct buf *out, const struct record *record);
/* Its answer or error, and each step's code, error and output. */
void search_text_of_outcome(struct buf *out, const struct record *record);
