/* Replies that wait for their readers. Past a total in memory, the large ones wait in files. */
#pragma once

#include "base/buf.h"

struct evbuffer;

/* Moves `bytes` to the end of `out`. The files go in `directory`, have no name and hold no
 * descriptor. Without a directory or room on its disk, the bytes stay in memory. On the loop. */
void spool_add(struct evbuffer *out, struct buf *bytes, const char *directory);
