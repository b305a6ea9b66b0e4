/* The validator, and the walkers that trust what it accepts. */
#include "tests/fuzz/fuzz.h"

static void walk(struct json value)
{
    scoped_free char *text = json_strdup(value);

    json_int(value, 0);
    json_double(value, 0);
    json_time(value);
    json_each (item, value)
        walk(item);
    json_each_member (key, item, value) {
        walk(key);
        walk(item);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    scoped_buf struct buf quoted = {0};
    scoped_buf struct buf minified = {0};
    scoped_buf struct buf once = {0};
    scoped_buf struct buf twice = {0};
    scoped_buf struct buf merged = {0};
    struct json value;
    struct error err;

    json_put_text(&quoted, NULL, (const char *)data, size);
    check_written(&quoted);
    if (json_parse((const char *)data, size, &value, &err) < 0)
        return 0;
    walk(value);
    json_minify(&minified, value);
    check_written(&minified);
    json_put_merged(&merged, NULL, json_at(value, 0), json_at(value, 1));
    check_written(&merged);
    if (json_canonical(&once, value, &err) == 0) {
        check_written(&once);
        CHECK(json_canonical(&twice, json_of(&once), &err) == 0);
        CHECK(json_same(json_of(&once), json_of(&twice)));
    }
    return 0;
}
