/*
 * An event's outline is its data with a placeholder for each large value. A placeholder is a JSON
 * string: the value's head and tail, then a byte that valid JSON cannot hold, then where the value
 * is. So an outline can be walked and rendered as the event could, and whatever is made from it is
 * completed later, a piece at a time. No I/O.
 */
#pragma once

#include "base/mem.h"
#include "server/journal/record.h"

/* How much of a value its placeholder shows. */
#define OUTLINE_EXCERPT (8 * KIB)

struct large_value {
    struct json placeholder;
    size_t seq, offset, size; /* Its event, and its place in that event's data. */
    char digest[DIGEST_SIZE];
};

/* Appends the outline of a valid event. Returns false, and appends nothing, if it needs none. */
bool outline_write(struct buf *out, const struct stored_event *event);
/* Whether an outline from the database is an object that is safe to walk. */
bool outline_valid(struct json outline);
/* Finds the first placeholder in a text that was made from valid outlines. */
bool outline_find(struct json text, struct large_value *value);
/* As json_decode(). Of a placeholder it gives the head and tail, and returns false. */
bool outline_decode(struct json string, struct buf *out);
