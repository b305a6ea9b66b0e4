/* Offering a tool under a name and a schema that every provider accepts. Calls are still checked
 * against the tool's own schema. */
#pragma once

#include "server/model/provider.h"

/* Writes the member "name". One that a provider would refuse is shortened, and ends in a digest. */
void tool_put_name(struct buf *out, struct json name);
/* Writes a tool's name, description and, under `schema_key`, parameters. */
void tool_put_members(struct buf *out, struct json tool, const char *schema_key);
/* Gives the answer's calls their tools' own names again. */
void tool_restore_names(struct json tools, struct answer *answer);
