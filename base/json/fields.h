/*
 * Checked reading of a request's or the configuration's objects. `path` is where the object stands
 * ("" at the top), so that an error names the field at fault. A member that is absent or null
 * leaves `*out` as it was, which is how callers give defaults.
 */
#pragma once

#include "base/json/json.h"

/* Requires an object (or nothing) with no repeated member, and none but the NULL-terminated
 * `known`, of which there may be 64. */
int fields_check(struct json object, const char *path, const char *const *known, struct error *err);
#define FIELDS(...) ((const char *const[]){__VA_ARGS__, NULL})

int field_require(struct json object, const char *path, const char *key, struct error *err);
int field_get(struct json object, const char *path, const char *key, enum json_type type,
              struct json *out, struct error *err);
int field_int(struct json object, const char *path, const char *key, int64_t min, int64_t max,
              int64_t *out, struct error *err);
int field_double(struct json object, const char *path, const char *key, double min, double max,
                 double *out, struct error *err);
int field_bool(struct json object, const char *path, const char *key, bool *out, struct error *err);
/* A string, which the caller frees. Frees the earlier `*out`. */
int field_str(struct json object, const char *path, const char *key, char **out, struct error *err);
/* The index of the string among the NULL-terminated `choices`. */
int field_choice(struct json object, const char *path, const char *key, const char *const *choices,
                 int *out, struct error *err);
/* A secret given as a string, {"env": NAME} or {"file": PATH}, less surrounding white space.
 * Refuses control characters, so it is safe in a header. For configuration only. */
int field_secret(struct json object, const char *path, const char *key, char **out,
                 struct error *err);

/* The index of a JSON string among the NULL-terminated `choices`, or -1. */
int choice_index(struct json value, const char *const *choices);
/* Whether `name` is an ASCII Python identifier of at most 128 bytes, and not a keyword. */
bool is_python_name(const char *name);
