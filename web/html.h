/*
 * Writing HTML so that text cannot become markup. Markup comes only from string literals; each {}
 * in one takes a value, which is escaped for the place where it stands:
 *
 *     html(out, "<a href=\"/runs/{}\">{}</a>", id, json_get(run, "task"));
 *
 *   in text                          invisible characters are shown, as <mark>U+202E</mark>
 *   in href, src or action           percent-encoded, after a literal start such as "/runs/"
 *   in value, or inside <textarea>   kept exactly, to be sent back
 *   in another quoted attribute      invisible characters become escapes; <title> and <option> too
 *   elsewhere in a tag               only MARKUP_IF()
 *
 * A template ends outside any tag, <textarea>, <title> or <option>. Breaking a rule aborts.
 */
#pragma once

#include "base/json/json.h"

struct query;

/* `{0}` is empty. */
struct html {
    struct buf markup;
    bool has_field; /* Something here can be typed in or chosen. */
};

struct html_value {
    enum {
        HTML_END,
        HTML_TEXT,
        HTML_JSON,
        HTML_INTEGER,
        HTML_REAL,
        HTML_MARKUP,
        HTML_QUERY,
    } type;
    const char *text;
    size_t len;
    int64_t integer;
    double real;
    const struct query *query;
    const char *const *except;
};

/* A value is a C string (NULL is empty), a number, a `struct buf *`, one of the three below, or
 * JSON: a string's content, nothing for null, and otherwise its text. */
#define html(out, ...) HTML_WRITE(out, __VA_ARGS__, )

struct html_value html_bytes(const char *text, size_t len);
/* For the end of an address: "&NAME=VALUE" for each parameter but the NULL-terminated `except`. */
struct html_value html_query(const struct query *query, const char *const *except);
#define MARKUP_IF(condition, literal) \
    ((struct html_value){.type = HTML_MARKUP, .text = (condition) ? "" literal : ""})

void html_append(struct html *out, const struct html *part);
void html_free(struct html *html);

/* The rest serves html(), which takes up to eight values. */

void html_write(struct html *out, const char *template, const struct html_value *values);
struct html_value html_of_string(const char *text);
struct html_value html_of_buf(const struct buf *text);
struct html_value html_of_json(struct json value);
struct html_value html_of_integer(int64_t number);
struct html_value html_of_real(double number);
struct html_value html_of_value(struct html_value value);

/* clang-format off */
#define HTML_OF(value)                                           \
    _Generic((value),                                            \
        char *: html_of_string, const char *: html_of_string,    \
        struct buf *: html_of_buf, struct json: html_of_json,    \
        int: html_of_integer, long: html_of_integer,             \
        long long: html_of_integer, size_t: html_of_integer,     \
        double: html_of_real, struct html_value: html_of_value)(value),
#define HTML_0(...)
#define HTML_1(value, ...) HTML_OF(value)
#define HTML_2(value, ...) HTML_OF(value) HTML_1(__VA_ARGS__)
#define HTML_3(value, ...) HTML_OF(value) HTML_2(__VA_ARGS__)
#define HTML_4(value, ...) HTML_OF(value) HTML_3(__VA_ARGS__)
#define HTML_5(value, ...) HTML_OF(value) HTML_4(__VA_ARGS__)
#define HTML_6(value, ...) HTML_OF(value) HTML_5(__VA_ARGS__)
#define HTML_7(value, ...) HTML_OF(value) HTML_6(__VA_ARGS__)
#define HTML_8(value, ...) HTML_OF(value) HTML_7(__VA_ARGS__)
#define HTML_PICK(a, b, c, d, e, f, g, h, i, name, ...) name
#define HTML_WRITE(out, template, ...)                                                       \
    html_write(out, "" template, (const struct html_value[]){                                \
        HTML_PICK(__VA_ARGS__, HTML_8, HTML_7, HTML_6, HTML_5, HTML_4, HTML_3, HTML_2,       \
                  HTML_1, HTML_0, )(__VA_ARGS__) {.type = HTML_END}})
/* clang-format on */
