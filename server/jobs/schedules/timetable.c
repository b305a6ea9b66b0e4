#include "server/jobs/schedules/internal.h"

#include "base/json/fields.h"
#include "base/mem.h"

#include <sys/param.h>

/* A time is missed once it is this late. */
#define GRACE_MS 60000
#define MAX_CAUGHT_UP 100

int timetable_load(struct json definition, struct timetable *timetable, struct error *err)
{
    scoped_free char *cron = NULL, *zone = xstrdup("UTC");
    struct error why;

    if (field_require(definition, "", "cron", err) < 0 ||
        field_str(definition, "", "cron", &cron, err) < 0 ||
        field_str(definition, "", "time_zone", &zone, err) < 0)
        return -1;
    if (cron_parse(cron, &timetable->cron, &why) < 0)
        return error_field(err, "invalid_field", "", "cron", "%s", why.message);
    timetable->zone = zone_load(zone, &why);
    if (timetable->zone)
        return 0;
    *err = why;
    return why.kind == ERR_NOT_FOUND
               ? error_field(err, "invalid_field", "", "time_zone", "%s", why.message)
               : -1;
}

int timetable_of(const struct schedule_row *row, struct timetable *timetable, struct error *err)
{
    return row->definition.text ? timetable_load(row->definition, timetable, err)
                                : error_set(err, ERR_INTERNAL, "storage_error",
                                            "the schedule is damaged; store it again");
}

void timetable_free(struct timetable *timetable)
{
    zone_free(timetable->zone);
}

int64_t timetable_next(const struct timetable *timetable, int64_t after)
{
    return cron_next(&timetable->cron, timetable->zone, MAX(after, 0) / 1000) * 1000;
}

/* The `back`th time from the end, where 1 is the last up to `now`; or 0 if that is not after
 * `since`. It looks back ever further, so the cost does not grow with the length of an outage. */
static int64_t count_back(const struct timetable *timetable, int64_t since, int64_t now, int back)
{
    int64_t ring[MAX_CAUGHT_UP + 1];

    for (int64_t reach = GRACE_MS;; reach *= 2) {
        int64_t from = MAX(since, now - reach), count = 0;
        for (int64_t at = from; (at = timetable_next(timetable, at)) && at <= now;)
            ring[count++ % back] = at;
        if (count >= back)
            return ring[count % back];
        if (from == since)
            return 0;
    }
}

struct due_times timetable_due(const struct timetable *timetable, struct json missed,
                               int64_t handled_at, int64_t now)
{
    int64_t first = timetable_next(timetable, handled_at);
    struct due_times due = {0};

    if (!first || first > now)
        return (struct due_times){.next = first};
    if (json_is(missed, "skip"))
        due.last_missed = count_back(timetable, handled_at, now - GRACE_MS, 1);
    else
        due.last_missed = count_back(timetable, handled_at, now,
                                     1 + (json_is(missed, "all") ? MAX_CAUGHT_UP : 1));
    due.first_missed = due.last_missed ? first : 0;
    due.next = due.last_missed ? timetable_next(timetable, due.last_missed) : first;
    if (due.next && due.next <= now) {
        due.to_run = due.next;
        due.next = timetable_next(timetable, due.to_run);
    }
    return due;
}
