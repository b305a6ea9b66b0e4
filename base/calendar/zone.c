#include "base/calendar/zone.h"

#include "base/calendar/zone_rule.h"
#include "base/file.h"
#include "base/mem.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

#define USUAL_DIRECTORY "/usr/share/zoneinfo"
#define MAX_NAME 64
#define MAX_FILE (256 * KIB)
#define HEADER_SIZE 44
#define TYPE_SIZE 6
#define MAX_OFFSET (26 * 3600)

struct zone {
    int first_offset;
    bool has_rule; /* It holds from the last change on. */
    struct zone_rule rule;
    size_t count;
    struct change {
        int64_t time;
        int offset;
    } changes[];
};

/* One of a file's two parts, which differ in the size of a time. */
struct block {
    size_t time_count, type_count, leap_count;
    const uint8_t *times, *indexes, *types, *end;
};

static uint64_t big_endian(const uint8_t *bytes, size_t size)
{
    uint64_t value = 0;

    for (size_t i = 0; i < size; i++)
        value = value << 8 | bytes[i];
    return value;
}

static bool read_block(const uint8_t *at, const uint8_t *end, size_t time_size, struct block *block)
{
    enum {
        UT_FLAGS,
        STANDARD_FLAGS,
        LEAPS,
        TIMES,
        TYPES,
        LETTERS,
        COUNTS
    };
    uint64_t counts[COUNTS];

    if (end - at < HEADER_SIZE || memcmp(at, "TZif", 4) != 0 || at[4] < '2')
        return false;
    for (size_t i = 0; i < COUNTS; i++)
        counts[i] = big_endian(at + HEADER_SIZE - 4 * (COUNTS - i), 4);
    at += HEADER_SIZE;
    uint64_t size = counts[TIMES] * (time_size + 1) + counts[TYPES] * TYPE_SIZE + counts[LETTERS] +
                    counts[LEAPS] * (time_size + 4) + counts[STANDARD_FLAGS] + counts[UT_FLAGS];
    if (size > (uint64_t)(end - at))
        return false;
    *block = (struct block){counts[TIMES],
                            counts[TYPES],
                            counts[LEAPS],
                            .times = at,
                            .indexes = at + counts[TIMES] * time_size,
                            .types = at + counts[TIMES] * (time_size + 1),
                            .end = at + size};
    return true;
}

static bool read_offset(const struct block *block, size_t type, int *offset)
{
    if (type >= block->type_count)
        return false;
    *offset = (int32_t)big_endian(block->types + type * TYPE_SIZE, 4);
    return *offset > -MAX_OFFSET && *offset < MAX_OFFSET;
}

static bool read_changes(const struct block *block, struct zone *zone)
{
    for (; zone->count < block->time_count; zone->count++) {
        struct change *change = &zone->changes[zone->count];
        change->time = (int64_t)big_endian(block->times + 8 * zone->count, 8);
        if (!read_offset(block, block->indexes[zone->count], &change->offset) ||
            (zone->count && change->time <= change[-1].time))
            return false;
    }
    return read_offset(block, 0, &zone->first_offset);
}

static bool read_footer(const uint8_t *at, const uint8_t *end, struct zone *zone)
{
    if (end - at < 2 || at[0] != '\n' || end[-1] != '\n')
        return false;
    scoped_free char *text = xmemdup(at + 1, (size_t)(end - at) - 2);
    zone->has_rule = *text;
    return !zone->has_rule || zone_rule_parse(text, &zone->rule);
}

struct zone *zone_parse(const void *bytes, size_t size)
{
    const uint8_t *end = (const uint8_t *)bytes + size;
    struct block block;

    if (!read_block(bytes, end, 4, &block) || !read_block(block.end, end, 8, &block) ||
        block.leap_count)
        return NULL;
    struct zone *zone = xalloc(sizeof(*zone) + block.time_count * sizeof(zone->changes[0]));
    if (read_changes(&block, zone) && read_footer(block.end, end, zone))
        return zone;
    free(zone);
    return NULL;
}

/* With no dot, it cannot leave the database. What else is there, such as "localtime", is in lower
 * case. */
static bool is_zone_name(const char *name)
{
    for (const char *at = name; *at; at++)
        if (!isalnum((unsigned char)*at) && !strchr("/_+-", *at))
            return false;
    return isupper((unsigned char)*name) && strlen(name) <= MAX_NAME;
}

struct zone *zone_load(const char *name, struct error *err)
{
    const char *directory = getenv("TZDIR");
    scoped_buf struct buf file = {0};
    struct zone *zone = NULL;

    if (strcmp(name, "UTC") == 0)
        return xalloc(sizeof(*zone));
    if (is_zone_name(name)) {
        scoped_free char *path =
            xprintf("%s/%s", directory && *directory ? directory : USUAL_DIRECTORY, name);
        if (file_read(path, MAX_FILE, &file, err) == 0)
            zone = zone_parse(buf_str(&file), file.len);
        else if (err->kind == ERR_EXHAUSTED)
            return NULL;
    }
    if (!zone)
        error_set(err, ERR_NOT_FOUND, "not_found",
                  "the server's time zone database (tzdata) has no \"%.80s\"; expected a name such "
                  "as Europe/Paris or UTC",
                  name);
    return zone;
}

void zone_free(struct zone *zone)
{
    free(zone);
}

static int find_offset(const struct zone *zone, int64_t time, int64_t *until)
{
    size_t passed = 0;

    *until = INT64_MAX;
    if (!zone)
        return 0;
    for (size_t high = zone->count; passed < high;) {
        size_t middle = (passed + high) / 2;
        if (zone->changes[middle].time <= time)
            passed = middle + 1;
        else
            high = middle;
    }
    if (passed < zone->count)
        *until = zone->changes[passed].time;
    else if (zone->has_rule)
        return zone_rule_offset(&zone->rule, time, until);
    return passed ? zone->changes[passed - 1].offset : zone->first_offset;
}

int64_t zone_offset(const struct zone *zone, int64_t time)
{
    int64_t until;

    return find_offset(zone, time, &until);
}

int64_t zone_next_change(const struct zone *zone, int64_t time)
{
    int64_t until;

    find_offset(zone, time, &until);
    return until;
}

char *zone_format(const struct zone *zone, int64_t time, char out[TIME_TEXT_SIZE])
{
    int64_t minutes = zone_offset(zone, time) / 60;
    struct tm local = {0};

    gmtime_r(&(time_t){time + minutes * 60}, &local);
    size_t len = strftime(out, TIME_TEXT_SIZE, "%Y-%m-%dT%H:%M:%S", &local);
    snprintf(out + len, TIME_TEXT_SIZE - len, "%c%02d:%02d", minutes < 0 ? '-' : '+',
             (int)(llabs(minutes) / 60), (int)(llabs(minutes) % 60));
    return out;
}
