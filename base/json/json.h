/*
 * Reading JSON. A value is a slice of text that has been validated once, and is never converted
 * unless asked, so large integers, floats and \u0000 pass through the server unchanged.
 * A slice borrows its text. `{0}` is the absent value, which every function here accepts.
 */
#pragma once

#include "base/buf.h"
#include "base/error.h"

#include <stdbool.h>
#include <stdint.h>

/* Nesting allowed in outside input. Our own documents wrap such values, and so may go deeper. */
#define JSON_MAX_DEPTH 128
#define JSON_MAX_WRAPPED_DEPTH (JSON_MAX_DEPTH + 16)

struct json {
    const char *text;
    size_t len;
};

enum json_type {
    JSON_ABSENT,
    JSON_NULL,
    JSON_BOOL,
    JSON_NUMBER,
    JSON_STRING,
    JSON_ARRAY,
    JSON_OBJECT,
};

/* A string literal that is known to be valid JSON. */
#define JSON_LITERAL(literal) ((struct json){literal, sizeof(literal) - 1})

/* Validates RFC 8259 JSON in UTF-8, after an optional byte-order mark. Fails with `invalid_json`,
 * `invalid_utf8` or `json_too_deep`, and names the line and column. */
int json_parse(const char *text, size_t len, struct json *out, struct error *err);
/* The same, for a document of ours that may hold outside values. */
int json_parse_wrapped(const char *text, size_t len, struct json *out, struct error *err);
/* What base/json/write.h wrote to a buffer; absent if it is empty. */
struct json json_of(const struct buf *written);

enum json_type json_type(struct json value);
/* "a string", "an object" and so on, for messages. */
const char *json_type_name(enum json_type type);
/* Neither absent nor null. */
bool json_present(struct json value);
/* The value, or null in place of an absent one. */
struct json json_or_null(struct json value);
bool json_true(struct json value);
/* Whether the two have the same text. */
bool json_same(struct json a, struct json b);

/* The first member of that name; absent if there is none or `object` is not an object.
 * Takes time in proportion to the text before the member's end. */
struct json json_get(struct json object, const char *key);
struct json json_at(struct json array, size_t index);
size_t json_count(struct json array_or_object);

/* Steps to the next item, starting from an absent `*item`. `key` is NULL for arrays. */
bool json_next(struct json container, struct json *key, struct json *item);
#define json_each(item, array) for (struct json item = {0}; json_next(array, NULL, &(item));)
#define json_each_member(key, item, object) \
    for (struct json key = {0}, item = {0}; json_next(object, &(key), &(item));)

/* Whether `value` is a string equal to `text`. */
bool json_is(struct json value, const char *text);
/* Appends a string's content, which may hold NULs; a lone surrogate becomes U+FFFD.
 * Appends nothing for other types. */
void json_decode(struct json string, struct buf *out);
/* A string's content, for the caller to free, with U+FFFD for NUL; NULL for other types. */
char *json_strdup(struct json string);
/* The same into an array, cut to fit; "" for other types. Returns `out`. */
char *json_copy(struct json string, char *out, size_t size);
/* The value of a whole number that fits, else `fallback`. */
int64_t json_int(struct json number, int64_t fallback);
/* Unix milliseconds of a time that json_put_time() wrote, else 0. */
int64_t json_time(struct json time);
double json_double(struct json number, double fallback);
