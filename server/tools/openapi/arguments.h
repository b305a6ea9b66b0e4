/* An operation's parameters and body, as the arguments of a function. For operations.c. */
#pragma once

#include "server/tools/openapi/operations.h"

/* Starts with `schemas`, `fixed` and `err`. */
struct arguments {
    struct schemas *schemas;
    const struct fixed_parts *fixed;
    struct buf properties, required; /* For the tool's schema. */
    bool is_open;                    /* The body takes more than it names. */
    struct buf placements;
    struct map names;
    struct error *err;
};

#define scoped_arguments __attribute__((cleanup(arguments_free)))

/* Also fills `tool->path`, and adds to the open object `tool->route`. */
int arguments_read(struct arguments *arguments, const struct operation *operation,
                   struct operation_tool *tool);
void arguments_free(struct arguments *arguments);
