/* The fields of a query, a form or a multipart body, and a request's headers, for comparing. */
#pragma once

#include "base/buf.h"

#include <stdbool.h>

struct named_value {
    struct buf name, value;
    struct buf detail; /* A part's headers; or "=" if a form's field has one. */
    size_t position;
};

/* Starts as `{0}`. */
struct named_values {
    struct named_value *all;
    size_t count;
};

/* Valid until the list next changes. */
struct named_value *named_values_add(struct named_values *list, const char *name);
bool named_value_is(const struct named_value *item, const char *name);
/* Removes those for which `unwanted` holds. */
void named_values_remove(struct named_values *list,
                         bool (*unwanted)(const struct named_value *, const void *),
                         const void *arg);
/* By name. Those of one name keep their order, and so do "a[][x]" and "a[][y]". */
void named_values_sort(struct named_values *list);
void named_values_free(struct named_values *list);

/* These two fill an empty list. They leave it empty, and return false, if the text is not well
 * formed or has more than 65,536 fields. */
bool named_values_read_form(struct named_values *list, const char *text, size_t len);
/* A part that is not form-data has the name "". */
bool named_values_read_multipart(struct named_values *list, const struct buf *body,
                                 const char *boundary);

/* The byte that "%XX" at `at` stands for, or -1. */
int percent_byte(const char *at, const char *end);
