/*
 * A document's schemas, as the JSON Schema that Reprise checks. No I/O.
 * A constraint that cannot be kept is left to the service, so what it takes is not refused here.
 */
#pragma once

#include "server/tools/openapi/merged.h"

struct definition;

struct definition_list {
    struct definition **items;
    size_t count;
};

/* Starts as `{document}`. Each schema that is referred to is converted once. */
struct schemas {
    struct document *document;
    struct map by_reference, names;
    struct definition_list all;
    struct definition_list used; /* By what was written since schemas_begin(). */
    int round;
};

#define scoped_schemas __attribute__((cleanup(schemas_free)))

void schemas_free(struct schemas *schemas);
/* Begins a tool's parameters. */
void schemas_begin(struct schemas *schemas);
/* Writes one argument's schema. `description` is a string that replaces its own, or absent. */
int schemas_put(struct schemas *schemas, struct buf *out, const char *key,
                const struct sources *sources, struct json description, struct error *err);
/* Writes the "$defs" that those need, the nearest first. Past `room` bytes they allow anything. */
int schemas_put_definitions(struct schemas *schemas, struct buf *out, size_t room,
                            struct error *err);
