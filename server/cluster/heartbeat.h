/*
 * The thread that keeps this server's leases, on a connection of its own, so that no commit and no
 * query holds a renewal up. In each round it renews, opens the write gate for as long as that
 * allows, deposes the servers that have expired, carries out its orders, and reads the leases.
 * Call everything here on the event loop.
 */
#pragma once

#include "storage/leases.h"

struct event_base;
struct heartbeat;
struct store;

/* Gets what a round read, and may take it. The round began after the order numbered `serial`. */
typedef void heartbeat_report(void *arg, struct lease_table *table, int64_t serial);

struct heartbeat *heartbeat_start(struct event_base *base, struct store *store,
                                  heartbeat_report *report, void *arg, struct error *err);
/* Records that this server has stopped, which frees its projects. So no write of its may still be
 * on its way. Accepts NULL. */
void heartbeat_stop(struct heartbeat *heartbeat);

/* Each of these three starts a round at once, and returns its serial. They copy what they get. */
int64_t heartbeat_describe(struct heartbeat *heartbeat, const struct server_profile *profile);
/* The names of projects, with spaces between them. They are tried once. */
int64_t heartbeat_order(struct heartbeat *heartbeat, const char *to_take, const char *leaving);
int64_t heartbeat_hurry(struct heartbeat *heartbeat);

/* Fails, with the cause, if rounds have been failing or hanging for a while. */
int heartbeat_check(struct heartbeat *heartbeat, struct error *err);
