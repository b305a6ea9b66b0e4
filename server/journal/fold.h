/* What each event changes in a record. Private to record.c. */
#pragma once

#include "server/journal/record.h"

/* Applies an event that is about to join the record's list. Returns false, having changed nothing,
 * if it cannot follow the events before it. Trusts no field to be there or to have its type. */
bool fold_event(struct record *record, struct journal_event *event);
/* A call's key in `calls_by_match`, for the caller to free. */
char *fold_match_key(int step, const char *match, int64_t occurrence);
