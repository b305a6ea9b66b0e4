/* A schema of a document, with those that it takes in by "$ref" and "allOf", as one. No I/O. */
#pragma once

#include "server/tools/openapi/document.h"

#define MAX_SOURCES 8

/* Schemas that all apply to one value. */
struct sources {
    struct json list[MAX_SOURCES];
    size_t count;
};

#define ONE_SOURCE(schema) (&(struct sources){{schema}, 1})

struct property {
    char *name;
    struct sources sources;
};

/* Starts as `{0}`. */
struct merged {
    struct buf keywords; /* An object of all that the members below do not hold. The first wins. */
    struct property **properties;
    size_t count;
    struct map by_name, required, seen;
    struct sources items, additional;
    struct json options; /* Of "anyOf" or "oneOf". */
    int parts;
};

#define scoped_merged __attribute__((cleanup(merged_free)))

/* Fails if a reference cannot be followed, but merges the rest all the same. */
int merged_read(struct merged *merged, struct document *document, const struct sources *sources,
                struct error *err);
void merged_free(struct merged *merged);
struct json merged_get(const struct merged *merged, const char *keyword);
/* Whether "type" is or lists that one. */
bool merged_has_type(const struct merged *merged, const char *type);
/* Whether the property has a flag such as "readOnly". */
bool property_is(struct document *document, const struct property *property, const char *flag);
