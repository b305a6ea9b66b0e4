/* What a run's policy really grants, and what a step really used. No I/O. */
#pragma once

#include "server/journal/record.h"

/* {"tools", "hosts", "secrets", "mounts", "limits"} */
void grants_write(struct buf *out, const char *key, const struct record *record);
/* {"tools", "hosts", "denied"}: the distinct targets of the step's calls. */
void grants_write_used(struct buf *out, const char *key, const struct call *calls, int count);
