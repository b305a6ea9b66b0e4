/* What a sub-agent's run and its parent tell each other of their writes. No I/O. */
#pragma once

#include "server/journal/record.h"

/* Writes the members of a sub-agent's "parent" by which the guard treats it as its parent. */
void sub_agent_put_inheritance(struct buf *out, const struct record *parent);
/* Writes the members of an ended sub-agent's report that say what it and those below it wrote,
 * and what went wrong. */
void sub_agent_put_writes(struct buf *out, const struct record *record);
/* Appends a sentence that names the targets it wrote to, if there are any. */
void sub_agent_describe_writes(struct buf *out, const struct record *record);
