#include "server/runner/timers/alarms.h"

#include "base/mem.h"
#include "server/runner/environment.h"

#include <sys/param.h>
#include <sys/queue.h>

#define NEVER INT64_MAX
/* Less than this is the noise of reading two clocks. */
#define JUMP_MS 20

/* Times in this file are monotonic. */
struct alarm {
    TAILQ_ENTRY(alarm) link;
    struct alarms *alarms;
    void (*ring)(void *arg);
    void *arg;
    int64_t due;
    bool ringing;
};

struct alarms {
    const struct environment *env;
    TAILQ_HEAD(, alarm) all;
    void *timer;
    int64_t timer_due;
    int64_t calendar_offset; /* As of the last jump. */
};

static int64_t now(const struct alarms *alarms)
{
    return alarms->env->clock->monotonic_ms(alarms->env->arg);
}

static int64_t calendar(const struct alarms *alarms)
{
    return alarms->env->clock->unix_ms(alarms->env->arg);
}

static void fire_by(struct alarms *alarms, int64_t due)
{
    if (due >= alarms->timer_due)
        return;
    alarms->timer_due = due;
    int64_t delay_ms = due - now(alarms); /* Not within MAX(), which would read the clock twice. */
    alarms->env->clock->timer_set(alarms->timer, MAX(0, delay_ms));
}

static void on_timer(void *arg)
{
    struct alarms *alarms = arg;
    int64_t time = now(alarms), offset = calendar(alarms) - time;
    bool has_jumped = llabs(offset - alarms->calendar_offset) > JUMP_MS;
    struct alarm *alarm;

    if (has_jumped)
        alarms->calendar_offset = offset;
    alarms->timer_due = NEVER;
    fire_by(alarms, time + CALENDAR_CHECK_MS);
    TAILQ_FOREACH (alarm, &alarms->all, link) {
        if (has_jumped)
            alarm->due = time;
        if (alarm->ringing)
            continue;
        if (alarm->due > time) {
            fire_by(alarms, alarm->due);
            continue;
        }
        alarm->due = NEVER;
        alarm->ringing = true;
        alarm->ring(alarm->arg);
    }
}

struct alarms *alarms_new(const struct environment *env)
{
    struct alarms *alarms = xnew(struct alarms, env, .timer_due = NEVER);

    TAILQ_INIT(&alarms->all);
    alarms->timer = env->clock->timer_new(env->arg, on_timer, alarms);
    alarms->calendar_offset = calendar(alarms) - now(alarms);
    return alarms;
}

void alarms_free(struct alarms *alarms)
{
    for (struct alarm *alarm = TAILQ_FIRST(&alarms->all), *next; alarm; alarm = next) {
        next = TAILQ_NEXT(alarm, link);
        free(alarm);
    }
    alarms->env->clock->timer_free(alarms->timer);
    free(alarms);
}

void alarms_ring_all(struct alarms *alarms)
{
    struct alarm *alarm;

    TAILQ_FOREACH (alarm, &alarms->all, link)
        alarm_set(alarm, 0);
}

struct alarm *alarm_new(struct alarms *alarms, void (*ring)(void *arg), void *arg)
{
    struct alarm *alarm =
        xnew(struct alarm, .alarms = alarms, .ring = ring, .arg = arg, .due = NEVER);

    TAILQ_INSERT_TAIL(&alarms->all, alarm, link);
    alarm_set(alarm, 0);
    return alarm;
}

void alarm_free(struct alarm *alarm)
{
    TAILQ_REMOVE(&alarm->alarms->all, alarm, link);
    free(alarm);
}

void alarm_set(struct alarm *alarm, int64_t delay_ms)
{
    int64_t due = now(alarm->alarms) + MAX(0, delay_ms);

    alarm->due = MIN(alarm->due, due);
    if (!alarm->ringing)
        fire_by(alarm->alarms, alarm->due);
}

void alarm_set_at(struct alarm *alarm, int64_t unix_ms)
{
    alarm_set(alarm, unix_ms - calendar(alarm->alarms));
}

void alarm_done(struct alarm *alarm)
{
    alarm->ringing = false;
    fire_by(alarm->alarms, alarm->due);
}
