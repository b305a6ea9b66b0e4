/* Values that must not be stored or shown, and removing them from what a service sends back. */
#pragma once

#include "base/json/json.h"

/* A shorter value is a placeholder, and removing it would only damage the text. */
#define SECRET_SHORTEST 4

/* `{0}` is an empty set. */
struct secrets {
    char **values; /* Longest first. */
    size_t count;
};

/* Adds a copy, with its percent-encoded and JSON-escaped spellings. */
void secrets_add(struct secrets *secrets, const char *value);
void secrets_add_all(struct secrets *secrets, const struct secrets *others);
/* Forgets the plain spelling of one that has expired. */
void secrets_remove(struct secrets *secrets, const char *value);
void secrets_free(struct secrets *secrets);
/* Whether the name of a header, a query value or a variable suggests that its value is secret. */
bool secrets_named_like_one(const char *name);

/* Puts "[secret]" for each secret of at least `shortest` bytes. Returns whether there was one. */
bool secrets_scrub(const struct secrets *secrets, size_t shortest, struct buf *text);
/* Appends `value` without its secrets, however they are escaped. All else stays as written. */
void secrets_scrub_json(const struct secrets *secrets, struct json value, struct buf *out);
/* The start of a service's words, for a message: one visible line without secrets or HTML markup.
 * The caller frees it. */
char *secrets_excerpt(const struct secrets *secrets, const struct buf *words);
