/* The rule that ends a TZif file, and holds for all later years: a POSIX TZ string such as
 * "CET-1CEST,M3.5.0,M10.5.0/3". For zone.c alone. Times are Unix seconds. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct zone_rule_date {
    char form;       /* 'M' for a weekday, 'J' for a day from 1 that skips 29 February, or 0. */
    int month, week; /* Week 5 is the last. */
    int day;
    int seconds; /* After the local midnight. */
};

struct zone_rule {
    int standard, daylight; /* Offsets from UTC. */
    bool has_daylight;
    struct zone_rule_date start, end;
};

bool zone_rule_parse(const char *text, struct zone_rule *rule);
/* The offset at that time. `*until` becomes the time of the next change, or INT64_MAX. */
int zone_rule_offset(const struct zone_rule *rule, int64_t time, int64_t *until);
