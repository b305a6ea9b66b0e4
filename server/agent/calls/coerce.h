/* Giving a value that a model quoted the type that its schema asks for. Private to this folder. */
#pragma once

#include "base/json/json.h"

/* Writes `value`. If it does not fit `schema`, each string in it that stands where no string may,
 * and spells a value that may, is replaced by that value. */
void coerce_put(struct buf *out, struct json schema, struct json value);

/* Writes the argument `name`, which was given as text with nothing to say whether it is a string.
 * It is one if `schema`, the tool's, allows one, and otherwise the value that it spells. */
void coerce_put_text(struct buf *out, struct json schema, const char *name, const struct buf *text);
