/*
 * Which server is to hold which project. Every server applies this rule to the same table, and acts
 * on its own part, so none has to lead.
 *
 * A free project goes to the server that suits it best, and among equals to the one that holds the
 * fewest. A held one moves only to a server that suits it better, or as well and holds at least two
 * fewer; and only while nothing else is moving. Each move so brings the servers closer to even, and
 * none is undone.
 */
#pragma once

#include "storage/leases.h"

enum lease_move {
    MOVE_NONE,
    MOVE_TAKE,
    MOVE_GIVE, /* One of the projects so marked is to be handed over. */
};

/* What the server `self` is to do about each of the table's leases. The caller frees it. */
enum lease_move *balance_plan(const struct lease_table *table, int64_t self);
/* Whether another server is there to take projects. */
bool balance_has_successor(const struct lease_table *table, int64_t self);
