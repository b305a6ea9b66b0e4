/* Words as SQLite's full-text index reads them, so that a search finds the same on PostgreSQL. */
#pragma once

#include "base/buf.h"
#include "base/error.h"

/* Appends the stem of each word of `text`, each followed by `end`. A stem has no ASCII but letters
 * and digits, and is short enough for any index. Any thread may call this. */
int stems_add(struct buf *out, const char *text, size_t len, char end, struct error *err);
