/* Printing text that came from users, models or workers. None of it can steer a terminal. */
#pragma once

#include "base/json/json.h"
#include "base/text.h"

#include <stdio.h>

/* fprintf(), with invisible characters and bad bytes shown as escapes. */
void say(FILE *out, const char *format, ...) __attribute__((format(printf, 2, 3)));
/* A string's content or another value's JSON, with `prefix` before every line, so that no line of
 * it can pass for ours. Prints nothing for null or "". */
void say_block(FILE *out, const char *prefix, struct json value);
/* The value on one line. Invisible characters become \u escapes, so it stays the same value. */
void say_json(FILE *out, struct json value);

/* A string's content or another value's JSON, on one line and cut to `width` characters. The caller
 * frees it. */
char *one_line(struct json value, size_t width);
