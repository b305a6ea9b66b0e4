/*
 * The sweep of a shared store, where any server may be about to name a blob. For this folder alone.
 *
 * Each server keeps its horizon in the database: what it stored before then has been named, and
 * the runs that it began to make before then are committed. A pass dooms the unnamed blobs that
 * were stored well before the slowest horizon, so that no new run can name them. It waits until
 * every horizon has passed that moment, and removes those that are still unnamed. A server that is
 * frozen holds all this up until it is deposed, and can then name nothing.
 *
 * Each move is one statement that checks its own conditions under the blob's lock, so passes may
 * overlap or be cut off. Strays stay doomed, and readable, for TRASH_DAYS: that is the trash. Their
 * number stops nothing, since blobs that are in the database cannot be another one's.
 */
#pragma once

#include "server/archive/retention.h"

struct shared_sweep;

/* From now on, keeps this server's horizon up to date. */
struct shared_sweep *shared_sweep_new(const struct retention_parts *parts);
/* Goes through every blob, after the pass that is under way if there is one. */
void shared_sweep_request(struct shared_sweep *sweep);
/* Waits for the store and the blobs' threads. */
void shared_sweep_free(struct shared_sweep *sweep);
