/* What an operation returns, in the few words of a Python type. No I/O. */
#pragma once

#include "server/tools/openapi/document.h"

/* Appends a type such as `{"id": int, "tags": list[str]}`, as deep as fits a short doc. */
void result_shape_add(struct buf *out, struct document *document, struct json schema);
