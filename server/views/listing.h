/*
 * A page of a run's steps, calls or events, of any size, a piece at a time. Each piece is read from
 * the index in a store_read() job of its own, so a later item may be newer than an earlier one.
 */
#pragma once

#include "server/views/view.h"

enum listing_kind {
    LIST_STEPS,
    LIST_CALLS,
    LIST_EVENTS,
};

struct list_page;
struct listing;

/* Takes the query's `run`, `cursor` and `limit`. Fails with `invalid_parameter`. */
struct listing *listing_new(enum listing_kind kind, const struct view_query *query,
                            struct error *err);
/* Not a page but one step, with its files as the journal has them. */
struct listing *listing_of_step(const char *run, int number);
/* Appends the next piece of `listing`. Returns whether another follows; or -1. */
int listing_read(struct db *db, void *listing, struct buf *piece, struct error *err);
void listing_free(void *listing);

/* Adds to the page the outlines of the events after its `last`, until it is full or holds a piece's
 * worth; a large event ends a piece. Returns whether it stopped for the piece's sake; or -1. */
int listing_add_events(struct db *db, const char *run, struct list_page *page, struct error *err);
