/* libevent's timers, in milliseconds. */
#pragma once

#include "base/clock.h"

#include <event2/event.h>

/* Sets the timer, in place of any time that it had. A negative delay is none. */
static inline int timer_start(struct event *timer, int64_t delay_ms)
{
    struct timeval delay = clock_timeval(delay_ms);

    return evtimer_add(timer, &delay);
}
