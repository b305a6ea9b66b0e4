/*
 * Removes the blobs that nothing names, in the background. For this folder alone.
 *
 * A blob is stored before the row that names it, so a young one is left alone. An old one goes in
 * three moves: no new run may name it; the runs that were being made meanwhile are committed; and
 * it is removed if it is still unnamed, under a lock that keeps out backups and new copies of it.
 */
#pragma once

#include "server/archive/retention.h"

struct sweep;

struct sweep *sweep_new(const struct retention_parts *parts);
/* Goes through every blob, after the pass that is under way if there is one. */
void sweep_request(struct sweep *sweep);
/* Waits for the store. */
void sweep_free(struct sweep *sweep);
