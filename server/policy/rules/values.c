#include "server/policy/rules/values.h"

#include "base/json/scan.h"
#include "base/mem.h"
#include "base/text.h"
#include "server/schema/schema.h"

#include <ctype.h>
#include <string.h>
#include <unictype.h>

/* Fewer letters than this turn up inside other words by chance. */
#define MIN_DISTINCTIVE 8
/* From here on come the scripts that have no spaces between words. */
#define FIRST_IDEOGRAPH 0x2E80

bool values_at(struct json value, const char *path, value_visitor *visit, void *arg)
{
    if (json_type(value) == JSON_ARRAY) {
        json_each (item, value)
            if (values_at(item, path, visit, arg))
                return true;
        return false;
    }
    if (!*path)
        return visit(arg, value);
    bool found = false;
    /* A name may have dots of its own. */
    json_each_member (key, member, value) {
        scoped_free char *name = json_strdup(key);
        size_t len = strlen(name);
        if (strncmp(path, name, len) != 0 || (path[len] && path[len] != '.'))
            continue;
        found = true;
        if (values_at(member, path + len + (path[len] == '.'), visit, arg))
            return true;
    }
    return !found && visit(arg, (struct json){0});
}

static void add_text(struct buf *out, struct json scalar)
{
    if (json_type(scalar) == JSON_STRING)
        json_decode(scalar, out);
    else
        buf_add(out, scalar.text, scalar.len);
}

static void add_letters(struct buf *out, const struct buf *text)
{
    for (size_t i = 0; i < text->len; i++) {
        unsigned char byte = (unsigned char)text->data[i];
        if (isalnum(byte) || !isascii(byte))
            buf_putc(out, (char)tolower(byte));
    }
}

static void lower(struct buf *text)
{
    for (size_t i = 0; i < text->len; i++)
        text->data[i] = (char)tolower((unsigned char)text->data[i]);
}

void needle_init(struct needle *needle, struct json value)
{
    *needle =
        (struct needle){.number = json_type(value) == JSON_NUMBER ? value_identity(value) : NULL};
    add_text(&needle->text, value);
    add_letters(&needle->letters, &needle->text);
}

void needle_free(struct needle *needle)
{
    buf_free(&needle->text);
    buf_free(&needle->letters);
    free(needle->number);
}

/* Of the character that has a byte at `at`. */
static bool is_letter(const char *text, size_t len, size_t at)
{
    uint32_t character = 0;

    while (at && ((unsigned char)text[at] & 0xC0) == 0x80)
        at--;
    return utf8_decode(text + at, len - at, &character) && character < FIRST_IDEOGRAPH &&
           (uc_is_alnum(character) || uc_is_property_combining(character));
}

/* Whether the word that has a byte at `edge` goes on past it; `step` is 1 or -1. Going below 0
 * wraps round, and so ends as going past `len` does. */
static bool goes_on(const char *text, size_t len, size_t edge, size_t step)
{
    size_t at = edge + step;

    if (at < len && (text[at] == ',' || text[at] == ':'))
        return isdigit((unsigned char)text[edge]) && at + step < len &&
               isdigit((unsigned char)text[at + step]);
    for (int joined = 0; joined < MIN_DISTINCTIVE && at < len && text[at]; joined++) {
        if (!strchr(".-_@+/", text[at]))
            break;
        at += step;
    }
    return at < len && is_letter(text, len, at);
}

static bool stands_whole(const struct buf *word, const char *text, size_t len)
{
    for (size_t from = 0; word->len && from < len;) {
        const char *found = memmem(text + from, len - from, word->data, word->len);
        if (!found)
            break;
        size_t at = (size_t)(found - text);
        if (!goes_on(text, len, at, (size_t)-1) && !goes_on(text, len, at + word->len - 1, 1))
            return true;
        /* Overlapping matches are passed over, which keeps this linear. */
        from = at + word->len;
    }
    return !word->len && !len;
}

bool needle_in_text(const struct needle *needle, const char *text, size_t len)
{
    return stands_whole(&needle->text, text, len);
}

static bool is_same_number(const struct needle *needle, struct json token)
{
    scoped_free char *number =
        needle->number && json_type(token) == JSON_NUMBER ? value_identity(token) : NULL;

    return number && strcmp(number, needle->number) == 0;
}

bool needle_in_value(const struct needle *needle, struct json value)
{
    scoped_buf struct buf text = {0};

    for (struct json token = {0}; json_next_scalar(value, &token);) {
        buf_truncate(&text, 0);
        add_text(&text, token);
        if (is_same_number(needle, token) ||
            ((json_type(token) == JSON_STRING || text.len == needle->text.len) &&
             needle_in_text(needle, buf_str(&text), text.len)))
            return true;
    }
    return false;
}

bool needle_derives_from(const struct needle *needle, struct json value)
{
    scoped_buf struct buf word = {0}, text = {0}, letters = {0};

    buf_add(&word, buf_str(&needle->text), needle->text.len);
    lower(&word);
    for (struct json token = {0}; json_next_scalar(value, &token);) {
        buf_truncate(&text, 0);
        buf_truncate(&letters, 0);
        add_text(&text, token);
        add_letters(&letters, &text);
        lower(&text);
        if (is_same_number(needle, token) || stands_whole(&word, buf_str(&text), text.len))
            return true;
        if (letters.len && (needle->letters.len >= MIN_DISTINCTIVE
                                ? strstr(letters.data, needle->letters.data) != NULL
                                : strcmp(letters.data, buf_str(&needle->letters)) == 0))
            return true;
    }
    return false;
}
