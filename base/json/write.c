#include "base/json/write.h"

#include "base/clock.h"
#include "base/json/scan.h"
#include "base/map.h"
#include "base/mem.h"
#include "base/text.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#define QUOTING_BLOCK ((size_t)256)
#define LONGEST_ESCAPE 6

/* Writes a byte that cannot stand for itself in a string, and returns the end. */
static char *put_escape(char *to, unsigned char byte)
{
    static const char letters[0x80] = {
        ['"'] = '"', ['\\'] = '\\', ['\n'] = 'n', ['\r'] = 'r', ['\t'] = 't'};

    if (byte >= 0x80)
        return mempcpy(to, UTF8_REPLACEMENT, strlen(UTF8_REPLACEMENT));
    *to++ = '\\';
    if (letters[byte]) {
        *to++ = letters[byte];
        return to;
    }
    to = mempcpy(to, "u00", 3);
    *to++ = (char)('0' + (byte >> 4));
    *to++ = "0123456789abcdef"[byte & 0xF];
    return to;
}

/* In place, a block at a time: binary output is nearly all escapes. */
static void put_quoted(struct buf *out, const char *text, size_t len)
{
    uint32_t character;

    buf_putc(out, '"');
    for (size_t at = 0; at < len;) {
        size_t stop = len - at < QUOTING_BLOCK ? len : at + QUOTING_BLOCK;
        char *to = buf_reserve(out, (stop - at) * LONGEST_ESCAPE);
        while (at < stop) {
            unsigned char byte = (unsigned char)text[at];
            size_t size = byte < 0x80 ? byte >= 0x20 && byte != '"' && byte != '\\'
                                      : utf8_decode(text + at, len - at, &character);
            if (!size)
                to = put_escape(to, (unsigned char)text[at++]);
            while (size--)
                *to++ = text[at++];
        }
        buf_end_at(out, to);
    }
    buf_putc(out, '"');
}

static void begin(struct buf *out, const char *key)
{
    if (out->len && !strchr("{[:", out->data[out->len - 1]))
        buf_putc(out, ',');
    if (key) {
        put_quoted(out, key, strlen(key));
        buf_putc(out, ':');
    }
}

void json_open(struct buf *out, const char *key, char bracket)
{
    begin(out, key);
    buf_putc(out, bracket);
}

void json_close(struct buf *out, char bracket)
{
    buf_putc(out, bracket);
}

void json_put_text(struct buf *out, const char *key, const char *text, size_t len)
{
    begin(out, key);
    put_quoted(out, text ? text : "", len);
}

void json_put_buf(struct buf *out, const char *key, const struct buf *text)
{
    json_put_text(out, key, text->data, text->len);
}

void json_put_str(struct buf *out, const char *key, const char *text)
{
    if (text)
        json_put_text(out, key, text, strlen(text));
    else
        json_put_null(out, key);
}

void json_put_int(struct buf *out, const char *key, int64_t value)
{
    begin(out, key);
    buf_printf(out, "%" PRId64, value);
}

void json_put_double(struct buf *out, const char *key, double value)
{
    begin(out, key);
    if (isfinite(value))
        buf_printf(out, "%.15g", value);
    else
        buf_puts(out, "null");
}

void json_put_bool(struct buf *out, const char *key, bool value)
{
    json_put(out, key, value ? JSON_LITERAL("true") : JSON_LITERAL("false"));
}

void json_put_null(struct buf *out, const char *key)
{
    json_put(out, key, (struct json){0});
}

void json_put_time(struct buf *out, const char *key, int64_t unix_ms)
{
    char text[TIME_TEXT_SIZE];

    json_put_str(out, key, unix_ms ? clock_format(unix_ms, text) : NULL);
}

void json_put(struct buf *out, const char *key, struct json value)
{
    begin(out, key);
    if (value.text)
        buf_add(out, value.text, value.len);
    else
        buf_puts(out, "null");
}

void json_put_optional(struct buf *out, const char *key, struct json value)
{
    if (value.text)
        json_put(out, key, value);
}

void json_put_key(struct buf *out, struct json key)
{
    json_put(out, NULL, key);
    buf_putc(out, ':');
}

void json_put_members(struct buf *out, struct json object, const char *const *except)
{
    json_each_member (key, item, object) {
        const char *const *name = except;
        while (name && *name && !json_is(key, *name))
            name++;
        if (name && *name)
            continue;
        json_put_key(out, key);
        json_put(out, NULL, item);
    }
}

void json_put_except(struct buf *out, const char *key, struct json object,
                     const char *const *except)
{
    json_open(out, key, '{');
    json_put_members(out, object, except);
    json_close(out, '}');
}

void json_splice(struct buf *out, struct json object)
{
    struct json key = {0}, first = {0};

    if (!json_next(object, &key, &first))
        return;
    begin(out, NULL);
    buf_add(out, key.text, (size_t)(object.text + object.len - 1 - key.text));
}

void json_minify(struct buf *out, struct json value)
{
    size_t copied = 0;

    for (size_t at = 0; at < value.len; at++) {
        if (value.text[at] == '"') {
            at =
                (size_t)(json_string_end(value.text + at, value.text + value.len) - value.text) - 1;
        } else if ((unsigned char)value.text[at] <= ' ') {
            buf_add(out, value.text + copied, at - copied);
            copied = at + 1;
        }
    }
    if (value.text)
        buf_add(out, value.text + copied, value.len - copied);
}

struct member {
    struct buf name;
    struct json value;
};

static int compare_members(const void *left, const void *right)
{
    const struct buf *a = &((const struct member *)left)->name;
    const struct buf *b = &((const struct member *)right)->name;
    int order = memcmp(buf_str(a), buf_str(b), a->len < b->len ? a->len : b->len);

    return order ? order : (a->len > b->len) - (a->len < b->len);
}

static int put_canonical_object(struct buf *out, struct json object, struct error *err)
{
    scoped_free struct member *members = NULL;
    size_t count = 0;
    int status = 0;

    json_each_member (key, item, object) {
        struct member *member = array_push(members, count);
        json_decode(key, &member->name);
        member->value = item;
    }
    if (count)
        qsort(members, count, sizeof(*members), compare_members);
    json_open(out, NULL, '{');
    for (size_t i = 0; i < count; i++) {
        if (status == 0 && i + 1 < count && compare_members(&members[i], &members[i + 1]) == 0)
            status = error_field(err, "duplicate_field", NULL, buf_str(&members[i].name),
                                 "appears twice");
        if (status == 0) {
            json_put_buf(out, NULL, &members[i].name);
            buf_putc(out, ':');
            status = json_canonical(out, members[i].value, err);
        }
        buf_free(&members[i].name);
    }
    json_close(out, '}');
    return status;
}

int json_canonical(struct buf *out, struct json value, struct error *err)
{
    scoped_buf struct buf text = {0};

    switch (json_type(value)) {
    case JSON_OBJECT:
        return put_canonical_object(out, value, err);
    case JSON_ARRAY:
        json_open(out, NULL, '[');
        json_each (item, value)
            if (json_canonical(out, item, err) < 0)
                return -1;
        json_close(out, ']');
        return 0;
    case JSON_STRING:
        json_decode(value, &text);
        json_put_buf(out, NULL, &text);
        return 0;
    default:
        json_put(out, NULL, value);
        return 0;
    }
}

/* A member's name in one spelling, which holds no NUL. The caller frees it. */
static char *canonical_name(struct json name)
{
    scoped_buf struct buf text = {0};
    struct buf quoted = {0};

    json_decode(name, &text);
    json_put_buf(&quoted, NULL, &text);
    return buf_take(&quoted);
}

/* Maps each name to its first value. The caller frees the returned array, which holds them. */
static struct json *index_members(struct json object, struct map *index)
{
    struct json *values = xalloc((json_count(object) + 1) * sizeof(*values));
    struct json *next = values;

    json_each_member (key, item, object) {
        scoped_free char *name = canonical_name(key);
        *next = item;
        if (!map_get(index, name))
            map_put(index, name, next++);
    }
    return values;
}

void json_put_merged(struct buf *out, const char *key, struct json under, struct json over)
{
    if (json_type(under) != JSON_OBJECT || json_type(over) != JSON_OBJECT) {
        json_put(out, key, json_present(over) ? over : under);
        return;
    }
    scoped_map struct map replacements = {0}, written = {0};
    scoped_free struct json *values = index_members(over, &replacements);

    json_open(out, key, '{');
    json_each_member (member, item, under) {
        scoped_free char *name = canonical_name(member);
        const struct json *replacement = map_get(&replacements, name);
        map_put(&written, name, values);
        json_put_key(out, member);
        json_put_merged(out, NULL, item, replacement ? *replacement : (struct json){0});
    }
    json_each_member (member, item, over) {
        scoped_free char *name = canonical_name(member);
        if (map_get(&written, name))
            continue;
        json_put_key(out, member);
        json_put(out, NULL, item);
    }
    json_close(out, '}');
}
