/* Where an API's document comes from, and where its calls go. For entry.c. */
#pragma once

#include "base/io/endpoint.h"
#include "server/tools/openapi/document.h"

/* Reads "spec", "base_url" and "headers" into the document and the endpoint. Blocks. */
int source_read(struct document *document, struct endpoint *endpoint, struct json config,
                const char *path, struct error *err);
