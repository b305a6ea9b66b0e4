/*
 * Writing JSON to a buffer that holds nothing else. Commas are supplied. `key` names the member
 * inside an object, and is NULL inside an array, at the top, or after json_put_key().
 */
#pragma once

#include "base/json/json.h"

/* `bracket` is '{' or '[', then '}' or ']'. */
void json_open(struct buf *out, const char *key, char bracket);
void json_close(struct buf *out, char bracket);

/* Bytes that are not UTF-8 become U+FFFD. */
void json_put_text(struct buf *out, const char *key, const char *text, size_t len);
void json_put_buf(struct buf *out, const char *key, const struct buf *text);
/* NULL is written as null. */
void json_put_str(struct buf *out, const char *key, const char *text);
void json_put_int(struct buf *out, const char *key, int64_t value);
void json_put_double(struct buf *out, const char *key, double value);
void json_put_bool(struct buf *out, const char *key, bool value);
void json_put_null(struct buf *out, const char *key);
/* RFC 3339 in UTC, from Unix milliseconds; 0 is written as null. */
void json_put_time(struct buf *out, const char *key, int64_t unix_ms);
/* The value as it stands; an absent one is written as null. */
void json_put(struct buf *out, const char *key, struct json value);
/* The value, or nothing at all if it is absent. */
void json_put_optional(struct buf *out, const char *key, struct json value);
/* A member's name that is already a JSON string. */
void json_put_key(struct buf *out, struct json key);
/* Copies an object's members into the object being written, but for those that the
 * NULL-terminated `except` names. `except` may be NULL. */
void json_put_members(struct buf *out, struct json object, const char *const *except);
/* The same for every member, in one copy: white space between them is kept. */
void json_splice(struct buf *out, struct json object);
/* Writes an object without the members that `except` names. */
void json_put_except(struct buf *out, const char *key, struct json object,
                     const char *const *except);

/* Appends the value without white space between tokens, so on one line. */
void json_minify(struct buf *out, struct json value);
/* Appends one spelling for equal values: members sorted by name, strings escaped one way.
 * Numbers stay as written. Fails with `duplicate_field` if an object repeats a name. */
int json_canonical(struct buf *out, struct json value, struct error *err);
/* Writes `over` merged into `under`: objects member by member, and anything else replaced. */
void json_put_merged(struct buf *out, const char *key, struct json under, struct json over);
