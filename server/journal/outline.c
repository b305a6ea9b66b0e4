#include "server/journal/outline.h"

#include "base/json/write.h"
#include "base/text.h"

#include <stdio.h>
#include <string.h>

#define LARGE (64 * KIB)
#define MAX_PARTS 32
#define MARK '\x01'
/* From the mark on: four numbers, the digest and the closing quote. */
#define NUMBER_DIGITS 8
#define PLACE_LEN (1 + 4 * NUMBER_DIGITS + DIGEST_SIZE)

struct outliner {
    const struct stored_event *event;
    struct buf *out;
    const char *copied; /* The end of what `out` stands for. */
};

static void replace_if_large(struct outliner *outliner, struct json value)
{
    scoped_buf struct buf text = {0}, excerpt = {0}, quoted = {0};
    char digest[DIGEST_SIZE];

    if (value.len <= LARGE)
        return;
    json_decode(value, &text);
    text_shorten(&excerpt, text.len ? text.data : value.text, text.len ? text.len : value.len,
                 OUTLINE_EXCERPT);
    json_put_buf(&quoted, NULL, &excerpt);
    sha256_hex(value.text, value.len, digest);
    buf_add(outliner->out, outliner->copied, (size_t)(value.text - outliner->copied));
    buf_add(outliner->out, quoted.data, quoted.len - 1);
    buf_printf(outliner->out, "%c%08zx%08zx%08zx%08zx%s\"", MARK, quoted.len - 1,
               (size_t)outliner->event->seq, (size_t)(value.text - outliner->event->data),
               value.len, digest);
    outliner->copied = value.text + value.len;
}

bool outline_write(struct buf *out, const struct stored_event *event)
{
    struct json data = {event->data, event->data_len};
    struct outliner outliner = {event, out, data.text};

    if (data.len <= LARGE)
        return false;
    /* Readers look inside these four. Lists of files have limits of their own. */
    json_each_member (key, value, data) {
        if ((json_is(key, "error") || json_is(key, "images")) && json_type(value) != JSON_STRING &&
            json_count(value) <= MAX_PARTS) {
            json_each (image, value)
                replace_if_large(&outliner, image);
            json_each_member (name, part, value)
                replace_if_large(&outliner, part);
        } else if (!json_is(key, "artifacts") && !json_is(key, "inputs")) {
            replace_if_large(&outliner, value);
        }
    }
    if (outliner.copied == data.text)
        return false;
    buf_add(out, outliner.copied, (size_t)(data.text + data.len - outliner.copied));
    return true;
}

static size_t number_at(const char *mark, size_t index)
{
    char digits[NUMBER_DIGITS + 1] = "";

    return strtoul(memcpy(digits, mark + 1 + index * NUMBER_DIGITS, NUMBER_DIGITS), NULL, 16);
}

bool outline_find(struct json text, struct large_value *value)
{
    const char *mark = text.text ? memchr(text.text, MARK, text.len) : NULL;

    if (!mark || text.text + text.len - mark < PLACE_LEN)
        return false;
    size_t lead = number_at(mark, 0);
    if (!lead || lead > (size_t)(mark - text.text))
        return false;
    *value = (struct large_value){{mark - lead, lead + PLACE_LEN},
                                  number_at(mark, 1),
                                  number_at(mark, 2),
                                  number_at(mark, 3)};
    memcpy(value->digest, mark + PLACE_LEN - DIGEST_SIZE, DIGEST_SIZE - 1);
    return true;
}

bool outline_valid(struct json outline)
{
    scoped_free char *copy = xmemdup(outline.text, outline.len);
    struct json rest = {copy, outline.len}, parsed;
    struct large_value value;
    struct error ignored;

    while (outline_find(rest, &value)) {
        size_t end = (size_t)(value.placeholder.text - copy) + value.placeholder.len;
        copy[end - PLACE_LEN] = ' ';
        if (json_parse(value.placeholder.text, value.placeholder.len, &parsed, &ignored) < 0 ||
            json_type(parsed) != JSON_STRING)
            return false;
        rest = (struct json){copy + end, outline.len - end};
    }
    return json_parse_wrapped(copy, outline.len, &parsed, &ignored) == 0 &&
           json_type(parsed) == JSON_OBJECT && parsed.len == outline.len;
}

bool outline_decode(struct json string, struct buf *out)
{
    struct large_value value;
    bool whole = json_type(string) != JSON_STRING || !outline_find(string, &value);

    /* The mark stands in for the closing quote. */
    json_decode(whole ? string : (struct json){string.text, string.len - PLACE_LEN + 1}, out);
    return whole;
}
