/*
 * Removes the blobs of a data directory that nothing names, in the background. For this folder
 * alone.
 *
 * A blob is stored before the row that names it, so a young one is left alone. An old one goes in
 * three moves: no new run may name it; the runs that were being made meanwhile are committed; and
 * it is removed if it is still unnamed, under a lock that keeps out backups and new copies of it.
 *
 * On a disk that is low, a released blob is old as soon as no commit that could name it is to come.
 *
 * Removing needs evidence: the database must say that what named the blob was deleted. Any other
 * blob is a stray, and may only show that the database is not the right one. Strays are counted
 * first. If they are few, a second round moves them to the trash, in the same three moves.
 */
#pragma once

#include "server/archive/retention.h"

struct sweep;

struct sweep *sweep_new(const struct retention_parts *parts);
/* Goes through every blob, after the pass that is under way if there is one. */
void sweep_request(struct sweep *sweep);
/* Waits for the store. */
void sweep_free(struct sweep *sweep);
