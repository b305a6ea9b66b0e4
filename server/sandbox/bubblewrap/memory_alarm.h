/*
 * Ends a whole sandbox when one of its processes is killed for memory, as version 2 of cgroups does
 * by itself. A pool that lost one process would otherwise wait for it for ever.
 *
 * A few sandboxes share an alarm, so that it takes none of them a descriptor of its own. Call
 * everything here on the loop.
 */
#pragma once

#include "server/sandbox/bubblewrap/jail.h"

struct event_base;
struct memory_alarm;

/* Gives a jail that is yet to be created its `memory_alarm`, which is -1 if no descriptor is left.
 * `*open` is the alarm that has room, or NULL, and is kept so until every jail has left. */
struct memory_alarm *memory_alarm_join(struct event_base *base, struct memory_alarm **open,
                                       struct jail *jail);
/* The rest accept a NULL alarm. The first is for a jail that has been created, and the second for
 * one that is about to be destroyed. */
void memory_alarm_watch(struct memory_alarm *alarm, const struct jail *jail);
void memory_alarm_unwatch(struct memory_alarm *alarm, const struct jail *jail);
/* Once for each join, when that jail has been destroyed. */
void memory_alarm_leave(struct memory_alarm *alarm);
