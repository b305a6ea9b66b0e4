/* Finding a rule's values: at a path in arguments or a result, and whole in a source. No I/O. */
#pragma once

#include "base/json/json.h"

/* Returns true to stop. */
typedef bool value_visitor(void *arg, struct json value);

/* Visits what `path`, such as "items.cents", leads to. An array stands for its items, and "" for
 * the value itself. Where the path ends early, the value is absent. Returns whether it was stopped.
 */
bool values_at(struct json value, const char *path, value_visitor *visit, void *arg);

/* A string, number or boolean that is looked for. */
struct needle {
    struct buf text;
    struct buf letters; /* Those and its digits, in lower case. */
    char *number;       /* One spelling of it, if it is a number. */
};

void needle_init(struct needle *needle, struct json value);
void needle_free(struct needle *needle);

/* Whether it stands whole in the text: not as a part of a longer word, number or address. */
bool needle_in_text(const struct needle *needle, const char *text, size_t len);
/* Whether `value` holds it at any depth, as a value or a name, or whole inside a string. */
bool needle_in_value(const struct needle *needle, struct json value);
/* Whether a service that was sent `value` could have made it from that, by a change of case,
 * spacing or punctuation. */
bool needle_derives_from(const struct needle *needle, struct json value);
