#include "web/html.h"

#include "base/text.h"
#include "server/http/query.h"
#include "server/journal/outline.h"

#include <assert.h>
#include <ctype.h>
#include <inttypes.h>
#include <string.h>

enum place {
    IN_TEXT,
    IN_TAG,
    IN_PLAIN, /* Text that cannot hold an element. */
    IN_EXACT,
    IN_URL,
};

/* Where a template has got to. */
struct position {
    enum place place;
    const char *tag;       /* After the last "<". */
    const char *attribute; /* After the opening quote, while inside a value. */
};

struct html_value html_bytes(const char *text, size_t len)
{
    return (struct html_value){.type = HTML_TEXT, .text = text, .len = len};
}

struct html_value html_query(const struct query *query, const char *const *except)
{
    return (struct html_value){.type = HTML_QUERY, .query = query, .except = except};
}

struct html_value html_of_string(const char *text)
{
    return html_bytes(text, text ? strlen(text) : 0);
}

struct html_value html_of_buf(const struct buf *text)
{
    return html_bytes(text->data, text->len);
}

struct html_value html_of_json(struct json value)
{
    return (struct html_value){.type = HTML_JSON, .text = value.text, .len = value.len};
}

struct html_value html_of_integer(int64_t number)
{
    return (struct html_value){.type = HTML_INTEGER, .integer = number};
}

struct html_value html_of_real(double number)
{
    return (struct html_value){.type = HTML_REAL, .real = number};
}

struct html_value html_of_value(struct html_value value)
{
    return value;
}

static void put_url_part(struct buf *out, const char *text, size_t len)
{
    for (size_t i = 0; i < len; i++) {
        unsigned char byte = (unsigned char)text[i];
        if (isalnum(byte) || byte == '-' || byte == '_' || byte == '.')
            buf_putc(out, (char)byte);
        else
            buf_printf(out, "%%%02X", byte);
    }
}

static void put_query(struct buf *out, const struct query *query, const char *const *except)
{
    for (size_t i = 0; i < query->count; i++) {
        const struct query_item *item = &query->items[i];
        if (query_item_among(item, except))
            continue;
        buf_puts(out, "&amp;");
        put_url_part(out, item->name, strlen(item->name));
        buf_putc(out, '=');
        put_url_part(out, item->value, strlen(item->value));
    }
}

static bool is_ordinary(char byte)
{
    return byte == '\n' || (byte >= ' ' && byte <= '~' && byte != '&' && byte != '<' &&
                            byte != '>' && byte != '"' && byte != '\'');
}

static void put_character(struct buf *out, enum place place, uint32_t character)
{
    static const char special[] = "&<>\"'";
    static const char *const entities[] = {"&amp;", "&lt;", "&gt;", "&quot;", "&#39;"};
    const char *found = character && character < 128 ? strchr(special, (int)character) : NULL;

    if (found)
        buf_puts(out, entities[found - special]);
    else if (place == IN_EXACT || !text_is_invisible(character))
        utf8_encode(out, character ? character : UNICODE_REPLACEMENT);
    else if (place == IN_TEXT)
        buf_printf(out, "<mark>U+%04X</mark>", character);
    else
        buf_printf(out, "\\u{%04x}", character);
}

static void put_text(struct buf *out, enum place place, const char *text, size_t len)
{
    for (size_t at = 0, size; at < len; at += size) {
        uint32_t character;
        for (size = 0; at + size < len && is_ordinary(text[at + size]);)
            size++;
        if (size) {
            buf_add(out, text + at, size);
        } else if (!(size = utf8_decode(text + at, len - at, &character))) {
            utf8_encode(out, UNICODE_REPLACEMENT);
            size = 1;
        } else if (character != '\r' || place == IN_EXACT || at + 1 == len ||
                   text[at + 1] != '\n') {
            put_character(out, place, character);
        }
    }
}

static void put_value(struct buf *out, enum place place, struct html_value value)
{
    scoped_buf struct buf text = {0};
    struct json json = {value.text, value.len};

    assert(value.type != HTML_END && (place != IN_TAG || value.type == HTML_MARKUP));
    if (value.type == HTML_MARKUP) {
        buf_puts(out, value.text);
        return;
    }
    if (value.type == HTML_QUERY) {
        assert(place == IN_URL);
        put_query(out, value.query, value.except);
        return;
    }
    if (value.type == HTML_INTEGER)
        buf_printf(&text, "%" PRId64, value.integer);
    else if (value.type == HTML_REAL)
        buf_printf(&text, "%.2f", value.real);
    else if (value.type == HTML_JSON && json_type(json) == JSON_STRING)
        outline_decode(json, &text);
    else if (value.type == HTML_TEXT || json_present(json))
        buf_add(&text, value.text, value.len);
    if (place == IN_URL)
        put_url_part(out, buf_str(&text), text.len);
    else
        put_text(out, place, buf_str(&text), text.len);
}

static bool starts(const char *text, const char *lead)
{
    return strncmp(text, lead, strlen(lead)) == 0;
}

static enum place place_of_attribute(const char *quote)
{
    const char *name = quote;

    while (name[-1] != ' ' && name[-1] != '<')
        name--;
    assert(!starts(name, "on") && !starts(name, "style="));
    if (starts(name, "href=") || starts(name, "src=") || starts(name, "action=")) {
        /* So no value can choose the scheme or the host. */
        assert(quote[1] == '#' || (quote[1] == '/' && islower((unsigned char)quote[2])));
        return IN_URL;
    }
    return starts(name, "value=") ? IN_EXACT : IN_PLAIN;
}

static enum place place_after_tag(struct html *out, const char *tag)
{
    assert(!starts(tag, "script") && !starts(tag, "style"));
    if (starts(tag, "textarea") || starts(tag, "select") ||
        (starts(tag, "input") && !starts(tag, "input type=\"hidden\"")))
        out->has_field = true;
    if (starts(tag, "textarea")) {
        buf_putc(&out->markup, '\n'); /* A parser drops the first newline. */
        return IN_EXACT;
    }
    return starts(tag, "title") || starts(tag, "option") ? IN_PLAIN : IN_TEXT;
}

static void advance(struct html *out, struct position *position, const char *at)
{
    if (position->attribute) {
        if (*at == '"')
            *position = (struct position){IN_TAG, position->tag};
    } else if (position->place != IN_TAG) {
        if (*at == '<')
            *position = (struct position){IN_TAG, at + 1};
    } else if (*at == '"') {
        *position = (struct position){place_of_attribute(at), position->tag, at + 1};
    } else if (*at == '>') {
        position->place = place_after_tag(out, position->tag);
    }
}

void html_write(struct html *out, const char *template, const struct html_value *values)
{
    struct position position = {IN_TEXT, ""};

    for (const char *at = template; *at;) {
        size_t len = strcspn(at + 1, "{<>\"") + 1;
        if (starts(at, "{}")) {
            put_value(&out->markup, position.place, *values++);
            at += 2;
            continue;
        }
        buf_putc(&out->markup, *at);
        advance(out, &position, at);
        buf_add(&out->markup, at + 1, len - 1);
        at += len;
    }
    assert(position.place == IN_TEXT && values->type == HTML_END);
}

void html_append(struct html *out, const struct html *part)
{
    buf_add(&out->markup, part->markup.data, part->markup.len);
    out->has_field |= part->has_field;
}

void html_free(struct html *html)
{
    buf_free(&html->markup);
    html->has_field = false;
}
