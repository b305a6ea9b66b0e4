/*
 * Carries orders from runs to their sub-agents' runs, and the outcomes back. Both can be repeated
 * harmlessly, and a parent repeats its order whenever it is read, so nothing here is durable.
 * For this folder alone.
 */
#pragma once

#include "server/runner/scheduler.h"

struct children;

struct children *children_new(struct event_base *base, struct store *store,
                              struct scheduler *scheduler);
/* The store must have been drained. */
void children_free(struct children *children);

/* On a later turn of the loop: makes the call's child unless it exists, perhaps cancels it, and
 * reports to the parent if it has ended. */
void children_order(struct children *children, const char *parent, const struct call *call,
                    bool cancel);
/* Reports a child whose end is durable. */
void children_ended(struct children *children, const char *parent, const char *child);
