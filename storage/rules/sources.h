/* Where a family has seen a value, for the rules that have `unless_from`. */
#pragma once

#include "base/json/json.h"

struct db;

/* Writes the member "unseen" if one of the check's `values` is in none of its sources. Only what
 * was stored before the event whose rowid is `before` counts. */
int sources_put_unseen(struct db *db, const char *family, int64_t before, struct json check,
                       struct buf *out, struct error *err);
