/* A tool as a model reads it: a typed Python function with a docstring. Private to this folder. */
#pragma once

#include "base/json/json.h"

/* `tool` is one entry of tools_describe(). */
void signature_write(struct buf *out, struct json tool);
