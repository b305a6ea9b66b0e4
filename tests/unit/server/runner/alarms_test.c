/* Seeded use of some alarms, on a calendar that jumps and a clock that moves between readings. */
#include "server/runner/timers/alarms.h"

#include "server/runner/environment.h"
#include "tests/unit/check.h"

#include <sys/param.h>

#define ALARMS 4
#define NEVER INT64_MAX
#define SLACK_MS 60 /* For the readings of the clock. */

static uint64_t seed = 1;
static int64_t time_ms = 1000, calendar_offset = 1000000, timer_due = NEVER;
static void (*timer_fire)(void *arg);
static void *timer_arg;
static int rings;

static struct user {
    struct alarm *alarm;
    int64_t earliest, latest; /* For its next ring. */
    bool ringing;
} users[ALARMS];

static int64_t monotonic_ms(void *arg)
{
    return time_ms += draw(&seed, 4) == 0;
}

static int64_t unix_ms(void *arg)
{
    return monotonic_ms(arg) + calendar_offset;
}

static void *timer_new(void *arg, void (*fire)(void *fire_arg), void *fire_arg)
{
    timer_fire = fire;
    return timer_arg = fire_arg;
}

static void timer_set(void *timer, int64_t delay_ms)
{
    timer_due = delay_ms < 0 ? NEVER : time_ms + delay_ms;
}

static void timer_free(void *timer)
{
    timer_due = NEVER;
}

static void on_ring(void *arg)
{
    struct user *user = arg;

    CHECK(!user->ringing && time_ms >= user->earliest && time_ms - SLACK_MS <= user->latest);
    *user = (struct user){user->alarm, NEVER, NEVER, .ringing = true};
    rings++;
}

static void expect(struct user *user, int64_t earliest, int64_t latest)
{
    user->earliest = MIN(user->earliest, earliest);
    user->latest = MIN(user->latest, latest);
}

static void fire_timer(void)
{
    CHECK(timer_due != NEVER);
    time_ms = MAX(time_ms, timer_due);
    timer_due = NEVER;
    timer_fire(timer_arg);
}

static void jump(void)
{
    calendar_offset += draw(&seed, 2) ? 86400000 : -5000;
    for (int i = 0; i < ALARMS; i++)
        expect(&users[i], time_ms, time_ms + CALENDAR_CHECK_MS);
    fire_timer();
}

static void act(struct user *user)
{
    int64_t delay_ms = draw(&seed, draw(&seed, 2) ? 3 : 2000);

    if (draw(&seed, 50) == 0) {
        jump();
    } else if (timer_due <= time_ms || draw(&seed, 2)) {
        fire_timer();
    } else if (user->ringing && draw(&seed, 2)) {
        user->ringing = false;
        user->latest = MAX(user->latest, time_ms);
        alarm_done(user->alarm);
    } else {
        expect(user, time_ms + delay_ms, time_ms + delay_ms);
        alarm_set(user->alarm, delay_ms);
    }
    CHECK(user->ringing || time_ms - SLACK_MS <= user->latest);
}

int main(void)
{
    const struct runner_clock clock = {unix_ms, monotonic_ms, timer_new, timer_set, timer_free};
    const struct environment env = {.clock = &clock};
    struct alarms *alarms = alarms_new(&env);

    for (int i = 0; i < ALARMS; i++)
        users[i] = (struct user){alarm_new(alarms, on_ring, &users[i]), 0, time_ms};
    for (int i = 0; i < 100000; i++)
        act(&users[draw(&seed, ALARMS)]);
    CHECK(rings > 5000);
    alarms_free(alarms);
    return 0;
}
