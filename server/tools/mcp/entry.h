/* A server's entry in the configuration, which may be spelt as another MCP client spells it. */
#pragma once

#include "base/io/secrets.h"

bool mcp_entry_is_disabled(struct json entry);
/* Writes the entry under Reprise's own field names, with each ${VARIABLE} filled in. Adds the
 * values of variables that are named like secrets to `secrets`. Unknown fields are left for the
 * caller to refuse. */
int mcp_entry_translate(struct buf *out, struct json entry, const char *path,
                        struct secrets *secrets, struct error *err);
