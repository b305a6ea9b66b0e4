/* One `openapi` entry of the configuration, which stands for a set of HTTP tools. */
#pragma once

#include "server/tools/kind.h"

struct openapi_entry;

/* Reads the document, and so blocks. `config` is borrowed. */
struct openapi_entry *openapi_entry_new(struct http_client *client, const char *name,
                                        struct json config, struct error *err);
/* After its tools are closed. */
void openapi_entry_free(struct openapi_entry *entry);
/* Adds its tools, and logs each operation that is left out. Call once. */
void openapi_entry_offer(struct openapi_entry *entry, struct tools *tools);
/* Writes its member of tools_servers(). */
void openapi_entry_summarize(const struct openapi_entry *entry, struct buf *summary);
