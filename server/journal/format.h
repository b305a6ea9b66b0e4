/*
 * Formats of what is stored. Each release that stores something which the one before would misread
 * brings a new format, and still writes the older ones: servers that share a database write only
 * what all of them read. See docs/contributing/upgrades.md. Safe on any thread.
 */
#pragma once

#include "base/json/json.h"

/*
 * The newest that this version reads, and what each brought:
 *   1  the events and fields so marked in event_table.h; outlines, seals, checkpoints and encrypted
 *      credentials
 */
#define NEWEST_FORMAT 1

/* The newest that this process may write. It is NEWEST_FORMAT unless the store is shared. */
int format_in_use(void);
void format_use(int format);

/* What an event's data says of itself: its first member, if that is `format`, and otherwise 1. */
int64_t format_stated(struct json data);

#define JOURNAL_TOO_NEW "journal_too_new"
/* Fails with `journal_too_new`. That is no damage: the run is to be left as it is. */
int format_too_new(const char *run, int64_t seq, struct error *err);
bool error_is_too_new(const struct error *err);
