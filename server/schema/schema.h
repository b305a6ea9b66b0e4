/* The subset of JSON Schema that docs/reference/tools/tools.md states. No I/O. */
#pragma once

#include "base/json/json.h"

/* Refuses a schema that is malformed or has a constraint that would not be enforced.
 * `path` is where the schema stands, for the message. */
int schema_check(struct json schema, const char *path, struct error *err);

/* Checks an untrusted value against a schema that passed schema_check(). Fails with
 * `invalid_arguments`, naming the part at fault. The work done is bounded. */
int schema_validate(struct json schema, struct json value, struct error *err);

/* Whether the value fits the schema; or -1 if that would take too much work to find out. */
int schema_matches(struct json schema, struct json value);

/* Refuses a member of `object`, which stands at `path`, whose name the schema does not foresee. A
 * schema that names members foresees others only if it says so, by a pattern or by
 * additionalProperties. */
int schema_check_names(struct json schema, struct json object, const char *path, struct error *err);

/* What the value of a "$ref" in the schema `root` points to; or absent. */
struct json schema_follow(struct json root, struct json reference);

/* The name that one step of a JSON pointer in a URI fragment spells. The caller frees it. */
char *schema_pointer_name(const char *token);

/* False only if checking a small value against any schema inside `text` is surely quick. */
bool schema_may_be_costly(struct json text);

/* Text that is the same for values that JSON Schema calls equal. The caller frees it. */
char *value_identity(struct json value);
