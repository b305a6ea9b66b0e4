/* What an MCP server says, in the shapes that Reprise uses. No I/O. */
#pragma once

#include "base/json/json.h"

/* A Python name that does not hide `final_answer`. The caller frees it. */
char *mcp_python_name(const char *prefix, const char *name);
/* The same for a name that would not be told from others by that: it ends in a digest. */
char *mcp_distinct_name(const char *prefix, const char *name);
/* Whether mcp_python_name() loses more of the name than its punctuation. */
bool mcp_name_is_lossy(const char *prefix, const char *name);
/* Writes a schema that passes schema_check(). If `schema` does not, writes its outline instead,
 * and returns -1 with the reason. */
int mcp_put_parameters(struct buf *out, const char *key, struct json schema, struct error *err);
/* Writes the value of a `tools/call` result. */
void mcp_put_value(struct buf *out, struct json result);
/* Appends the text parts of a `tools/call` result, one a line; or else its structured content. */
void mcp_add_text(struct buf *out, struct json result);
