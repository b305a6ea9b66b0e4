/* A document's operations, as the settings of HTTP tools. No I/O. */
#pragma once

#include "server/tools/openapi/schemas.h"

struct operation {
    char *id; /* Its operationId, if it has one to itself; else made of its method and path. */
    const char *method;
    char *path;
    struct json item, own; /* The path's object, and the operation's. */
    char *fault;           /* Why the path's object could not be read, or NULL. */
};

struct operations {
    struct operation *items;
    size_t count;
};

#define scoped_operations __attribute__((cleanup(operations_free)))

/* In the document's order. They borrow from it. */
struct operations operations_list(struct document *document);
void operations_free(struct operations *operations);

/* What the operator sends with every call, and so is no argument. */
struct fixed_parts {
    struct json headers;
    const char *query;
};

/* Starts as `{0}`. */
struct operation_tool {
    struct buf path;        /* With the arguments' names in its placeholders. */
    struct buf route;       /* An object for http_operation_new(). */
    struct buf parameters;  /* Passes schema_check(). */
    struct buf description; /* Text. */
};

#define scoped_operation_tool __attribute__((cleanup(operation_tool_free)))

/* Fails with the reason why the operation cannot be offered. */
int operation_convert(struct operation_tool *tool, const struct operation *operation,
                      struct schemas *schemas, const struct fixed_parts *fixed, struct error *err);
void operation_tool_free(struct operation_tool *tool);
