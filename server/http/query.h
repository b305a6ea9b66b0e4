/* Checked query parameters. Errors name the parameter. One that is absent leaves `*out` as it was,
 * which is how callers give defaults. */
#pragma once

#include "base/buf.h"
#include "base/clock.h"
#include "base/error.h"

#include <stdbool.h>
#include <stddef.h>

struct query_item {
    char *name;
    char *value;
};

/* Names and their decoded values. `{0}` is empty. */
struct query {
    struct query_item *items;
    size_t count;
    bool skips_blank; /* query_parse() takes an empty parameter for an absent one. */
};

/* Adds the parameters in `text`, which may be NULL. Refuses one that is repeated, empty, or not
 * among the NULL-terminated `known`, which may be NULL too. There, "a.*" stands for every name
 * that starts with "a.". */
int query_parse(struct query *query, const char *text, const char *const *known, struct error *err);
/* Adds `len` bytes of percent-encoded `value`, which must stand for UTF-8 without a NUL. */
int query_add(struct query *query, const char *name, const char *value, size_t len,
              struct error *err);
void query_free(struct query *query);

/* NULL if it is absent. */
const char *query_get(const struct query *query, const char *name);
/* Whether its name is one of the NULL-terminated `names`. */
bool query_item_among(const struct query_item *item, const char *const *names);
int query_int(const struct query *query, const char *name, int min, int max, int *out,
              struct error *err);
/* Seconds, perhaps with a fraction; more than `max` counts as `max`. */
int query_seconds(const struct query *query, const char *name, double max, double *out,
                  struct error *err);
int query_bool(const struct query *query, const char *name, bool *out, struct error *err);

/* The filters that lists of runs share: `created_after` and `created_before`; and each
 * `metadata.NAME`, as a member of an object. These two always write `out`. */
int query_created(const struct query *query, struct time_span *out, struct error *err);
int query_metadata(const struct query *query, struct buf *out, struct error *err);
