#include "server/sandbox/bubblewrap/memory_alarm.h"

#include "base/clock.h"
#include "base/mem.h"

#include <event2/event.h>
#include <sys/eventfd.h>
#include <sys/param.h>
#include <unistd.h>

#define JAILS_PER_ALARM 16
/* How long after the alarm the kernel is given to choose and count its victim. */
#define RECHECK_MS 100
#define RECHECKS 10

struct memory_alarm {
    struct memory_alarm **open;
    int fd;
    struct event *event;
    int joined, left;
    const struct jail *watched[JAILS_PER_ALARM];
    int watched_count;
    eventfd_t removals; /* The removal of a cgroup counts as a signal too. These are to come. */
    int rechecks_left;
};

static void on_alarm(evutil_socket_t fd, short what, void *arg)
{
    struct memory_alarm *alarm = arg;
    struct timeval delay = clock_timeval(RECHECK_MS);
    eventfd_t count = 0;

    eventfd_read(fd, &count);
    bool is_real = count > alarm->removals;
    alarm->removals -= MIN(count, alarm->removals);
    if (is_real)
        alarm->rechecks_left = RECHECKS;
    if (alarm->rechecks_left > 0) {
        for (int i = 0; i < alarm->watched_count; i++)
            if (cgroup_ran_out_of_memory(&alarm->watched[i]->cgroup))
                jail_kill(alarm->watched[i]);
        alarm->rechecks_left -= (what & EV_TIMEOUT) != 0;
    }
    event_add(alarm->event, alarm->rechecks_left > 0 ? &delay : NULL);
}

struct memory_alarm *memory_alarm_join(struct event_base *base, struct memory_alarm **open,
                                       struct jail *jail)
{
    struct memory_alarm *alarm = *open;

    jail->memory_alarm = alarm ? alarm->fd : eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (jail->memory_alarm < 0)
        return NULL;
    if (!alarm) {
        alarm = xnew(struct memory_alarm, .open = open, .fd = jail->memory_alarm);
        alarm->event = event_new(base, alarm->fd, EV_READ, on_alarm, alarm);
        event_add(alarm->event, NULL);
    }
    *open = ++alarm->joined < JAILS_PER_ALARM ? alarm : NULL;
    return alarm;
}

void memory_alarm_watch(struct memory_alarm *alarm, const struct jail *jail)
{
    if (alarm)
        alarm->watched[alarm->watched_count++] = jail;
}

void memory_alarm_unwatch(struct memory_alarm *alarm, const struct jail *jail)
{
    for (int i = 0; alarm && i < alarm->watched_count; i++) {
        if (alarm->watched[i] == jail) {
            alarm->watched[i] = alarm->watched[--alarm->watched_count];
            alarm->removals++;
        }
    }
}

void memory_alarm_leave(struct memory_alarm *alarm)
{
    if (!alarm || ++alarm->left < alarm->joined)
        return;
    if (*alarm->open == alarm)
        *alarm->open = NULL;
    event_free(alarm->event);
    close(alarm->fd);
    free(alarm);
}
