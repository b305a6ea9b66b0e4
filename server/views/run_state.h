/* A run's stored state, with what has changed around it since it was stored. */
#pragma once

#include "storage/tables/runs.h"

/* Adds the members of the row's state to the object being written. */
int run_state_put(struct db *db, const struct run_row *row, struct buf *out, struct error *err);
/* Adds "waiting". If its earlier write has `may_arrive_from`, that gains `sender_stopped`. */
int run_state_put_wait(struct db *db, struct json waiting, struct buf *out, struct error *err);
