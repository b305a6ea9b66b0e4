/*
 * Time zones, from the system's database of TZif files (RFC 9636). The C library has only one zone
 * for a whole process. A zone never changes, so any thread may read one. Times are Unix seconds.
 */
#pragma once

#include "base/clock.h"
#include "base/error.h"

#include <stddef.h>

#define DAY_SECONDS ((int64_t)86400)

/* To all that read one, NULL is UTC. */
struct zone;

/* Reads a zone such as "Europe/Paris" from $TZDIR or /usr/share/zoneinfo, and so blocks. "UTC"
 * needs no file. Fails with ERR_NOT_FOUND for any name that is not a zone's, whatever is there. */
struct zone *zone_load(const char *name, struct error *err);
/* NULL if this is not a TZif file of version 2 or later, or if it counts leap seconds. */
struct zone *zone_parse(const void *bytes, size_t size);
/* Accepts NULL. */
void zone_free(struct zone *zone);

/* How many seconds its clocks are ahead of UTC. Always less than two days, either way. */
int64_t zone_offset(const struct zone *zone, int64_t time);
/* The first later time at which that may change, or INT64_MAX. */
int64_t zone_next_change(const struct zone *zone, int64_t time);
/* RFC 3339, with the zone's offset. Returns `out`. */
char *zone_format(const struct zone *zone, int64_t time, char out[TIME_TEXT_SIZE]);
