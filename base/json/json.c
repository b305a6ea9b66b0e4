/* Walks text that json_parse.c has accepted, and so checks no syntax. */
#include "base/json/json.h"

#include "base/clock.h"
#include "base/json/scan.h"
#include "base/mem.h"
#include "base/text.h"

#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

struct json json_of(const struct buf *written)
{
    return written->len ? (struct json){written->data, written->len} : (struct json){0};
}

enum json_type json_type(struct json value)
{
    if (!value.text)
        return JSON_ABSENT;
    switch (value.text[0]) {
    case '{':
        return JSON_OBJECT;
    case '[':
        return JSON_ARRAY;
    case '"':
        return JSON_STRING;
    case 'n':
        return JSON_NULL;
    case 't':
    case 'f':
        return JSON_BOOL;
    default:
        return JSON_NUMBER;
    }
}

const char *json_type_name(enum json_type type)
{
    static const char *const names[] = {"nothing",  "null",     "a boolean", "a number",
                                        "a string", "an array", "an object"};

    return names[type];
}

bool json_present(struct json value)
{
    return json_type(value) > JSON_NULL;
}

struct json json_or_null(struct json value)
{
    return value.text ? value : JSON_LITERAL("null");
}

bool json_true(struct json value)
{
    return value.text && value.text[0] == 't';
}

bool json_same(struct json a, struct json b)
{
    return a.len == b.len && (!a.text || !b.text || memcmp(a.text, b.text, a.len) == 0);
}

static bool is_separator(char byte)
{
    return byte == ',' || byte == ':' || (unsigned char)byte <= ' ';
}

static const char *skip_separators(const char *at)
{
    while (is_separator(*at))
        at++;
    return at;
}

/* The value that starts at `at`, inside a container that ends at `end`. */
static struct json value_at(const char *at, const char *end)
{
    const char *start = at;
    int depth = 0;

    do {
        if (*at == '"') {
            at = json_string_end(at, end);
        } else if (*at == '{' || *at == '[') {
            depth++;
            at++;
        } else if (*at == '}' || *at == ']') {
            depth--;
            at++;
        } else if (depth > 0) {
            at++;
        } else {
            while (!is_separator(*at) && *at != '}' && *at != ']')
                at++;
        }
    } while (depth > 0);
    return (struct json){start, (size_t)(at - start)};
}

bool json_next(struct json container, struct json *key, struct json *item)
{
    if (json_type(container) != (key ? JSON_OBJECT : JSON_ARRAY))
        return false;
    const char *end = container.text + container.len;
    const char *at = skip_separators(item->text ? item->text + item->len : container.text + 1);
    if (at == end - 1)
        return false;
    if (key) {
        *key = value_at(at, end);
        at = skip_separators(at + key->len);
    }
    *item = value_at(at, end);
    return true;
}

struct json json_get(struct json object, const char *key)
{
    json_each_member (name, item, object)
        if (json_is(name, key))
            return item;
    return (struct json){0};
}

struct json json_at(struct json array, size_t index)
{
    json_each (item, array)
        if (index-- == 0)
            return item;
    return (struct json){0};
}

size_t json_count(struct json array_or_object)
{
    struct json key, item = {0};
    size_t count = 0;

    while (
        json_next(array_or_object, json_type(array_or_object) == JSON_OBJECT ? &key : NULL, &item))
        count++;
    return count;
}

static uint32_t read_hex4(const char *at)
{
    uint32_t value = 0;

    for (int i = 0; i < 4; i++)
        value = value << 4 | (uint32_t)((at[i] & 0xF) + (at[i] > '9' ? 9 : 0));
    return value;
}

/* `*at` follows a backslash, and is moved to the end of the escape. */
static uint32_t read_escape(const char **at)
{
    static const unsigned char meanings[0x100] = {
        ['b'] = '\b', ['f'] = '\f', ['n'] = '\n', ['r'] = '\r', ['t'] = '\t'};
    unsigned char letter = (unsigned char)*(*at)++;

    if (letter != 'u')
        return meanings[letter] ? meanings[letter] : letter;
    uint32_t character = read_hex4(*at);
    const char *next = *at += 4;
    if ((character & 0xFC00) == 0xD800 && next[0] == '\\' && next[1] == 'u' &&
        (read_hex4(next + 2) & 0xFC00) == 0xDC00) {
        *at += 6;
        return 0x10000 + ((character & 0x3FF) << 10) + (read_hex4(next + 2) & 0x3FF);
    }
    return (character & 0xF800) == 0xD800 ? UNICODE_REPLACEMENT : character;
}

/* In place, as no character is longer than its escape. `nul` stands in for U+0000. */
static void decode(struct json string, uint32_t nul, struct buf *out)
{
    const char *at = string.text + 1;
    const char *end = string.text + string.len - 1;
    char *to = buf_reserve(out, (size_t)(end - at));

    while (at < end) {
        if (*at == '\\') {
            at++;
            uint32_t character = read_escape(&at);
            to = utf8_write(to, character ? character : nul);
            continue;
        }
        const char *escape = memchr(at, '\\', (size_t)(end - at));
        size_t plain = (size_t)((escape ? escape : end) - at);
        to = mempcpy(to, at, plain);
        at += plain;
    }
    buf_end_at(out, to);
}

void json_decode(struct json string, struct buf *out)
{
    if (json_type(string) == JSON_STRING)
        decode(string, 0, out);
}

bool json_is(struct json value, const char *text)
{
    /* Most names differ in their first letter. */
    if (json_type(value) != JSON_STRING ||
        (*text && value.text[1] != *text && value.text[1] != '\\'))
        return false;
    size_t len = strlen(text);
    /* An escape takes at most six bytes for one. */
    if (value.len - 2 < len || value.len - 2 > len * 6)
        return false;
    if (!memchr(value.text, '\\', value.len))
        return value.len - 2 == len && memcmp(value.text + 1, text, len) == 0;
    scoped_buf struct buf decoded = {0};
    json_decode(value, &decoded);
    return decoded.len == len && memcmp(buf_str(&decoded), text, len) == 0;
}

char *json_strdup(struct json string)
{
    struct buf decoded = {0};

    if (json_type(string) == JSON_STRING)
        decode(string, UNICODE_REPLACEMENT, &decoded);
    return decoded.data;
}

char *json_copy(struct json string, char *out, size_t size)
{
    scoped_free char *text = json_strdup(string);

    snprintf(out, size, "%s", text ? text : "");
    return out;
}

int64_t json_time(struct json time)
{
    char text[TIME_TEXT_SIZE];
    int64_t unix_ms;

    return clock_parse(json_copy(time, text, sizeof(text)), &unix_ms) ? unix_ms : 0;
}

double json_double(struct json number, double fallback)
{
    if (json_type(number) != JSON_NUMBER)
        return fallback;
    scoped_free char *text = xmemdup(number.text, number.len);
    return strtod(text, NULL);
}

int64_t json_int(struct json number, int64_t fallback)
{
    char text[32];
    char *end;

    if (json_type(number) != JSON_NUMBER || number.len >= sizeof(text))
        return fallback;
    memcpy(text, number.text, number.len);
    text[number.len] = '\0';
    errno = 0;
    int64_t value = strtoll(text, &end, 10);
    if (!*end)
        return errno ? fallback : value;
    /* Some encoders write 30 as 30.0 or 3e1. */
    double real = strtod(text, NULL);
    return real == floor(real) && fabs(real) < 0x1p53 ? (int64_t)real : fallback;
}
