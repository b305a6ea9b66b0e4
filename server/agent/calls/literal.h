/*
 * Values as models write them: JSON, or a Python literal. What could mean two things is not mended,
 * so no bracket or string is ever closed for the model. Private to this folder.
 */
#pragma once

#include "base/json/json.h"

/* Reads the value at `*at`, in text that ends with a NUL, and appends it as JSON. Moves `*at` past
 * it, or on failure to the fault; `out` is then as it was. With `bare_keys`, as in Gemma's calls,
 * a member's name needs no quotes. */
bool literal_read(const char **at, bool bare_keys, struct buf *out);
/* The same for a value that is all of `text`, but for white space. */
bool literal_read_whole(const struct buf *text, struct buf *out);
/* Appends the text in quotes, with no comma before it. Our spelling is both JSON and Python. */
void literal_add_string(struct buf *out, const char *text, size_t len);
