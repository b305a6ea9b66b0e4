/* A cron expression on the first line. The rest is a TZif file, or else the rule that ends one. */
#include "base/calendar/cron.h"
#include "tests/fuzz/fuzz.h"

#define MARCH_2030 1898553600

/* The smallest file that a rule can end: two blocks, with one type and no change. */
static struct zone *zone_of_rule(const char *rule, size_t len)
{
    const char block[51] = {'T', 'Z', 'i', 'f', '2', [39] = 1, [43] = 1};
    scoped_buf struct buf file = {0};

    buf_add(&file, block, sizeof(block));
    buf_add(&file, block, sizeof(block));
    buf_putc(&file, '\n');
    buf_add(&file, rule, len);
    return zone_parse(file.data, file.len);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct input input = input_of(data, size);
    char text[TIME_TEXT_SIZE];
    struct cron cron;
    struct error err;

    input_json(&input);
    scoped_free char *line = xmemdup(data, (size_t)(input.at - (const char *)data));
    size_t left = (size_t)(input.end - input.at);
    struct zone *zone = zone_parse(input.at, left) ?: zone_of_rule(input.at, left);

    CHECK(llabs(zone_offset(zone, MARCH_2030)) < 2 * DAY_SECONDS);
    CHECK(zone_next_change(zone, MARCH_2030) > MARCH_2030);
    int64_t at = cron_parse(line, &cron, &err) == 0 ? MARCH_2030 : 0;
    for (int i = 0; at && i < 20; i++) {
        int64_t next = cron_next(&cron, zone, at);
        /* Asking from a later moment gives the same time. */
        CHECK(!next || (next > at && cron_next(&cron, zone, next - 1) == next));
        zone_format(zone, next, text);
        at = next;
    }
    zone_free(zone);
    return 0;
}
