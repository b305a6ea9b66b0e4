/*
 * cJSON trees, for JSON that is only ours or a service's own. A user's value never goes into one,
 * since cJSON rounds large numbers and cuts strings at \u0000: see base/json/json.h for those.
 * Allocation cannot fail. Threads may each use their own trees, but not cJSON_GetErrorPtr().
 */
#pragma once

#include "base/json/json.h"

#include <cjson/cJSON.h>

#define scoped_tree __attribute__((cleanup(tree_release)))
static inline void tree_release(cJSON **tree)
{
    cJSON_Delete(*tree);
}

/* Building. Each makes a new tree, which takes over the trees that it is given. A NULL is left out
 * of an object or an array. */

struct tree_member {
    const char *name;
    cJSON *value;
};

#define TREE_OBJECT(...) tree_object((const struct tree_member[]){__VA_ARGS__, {0}})
#define TREE_STRINGS(...) tree_strings((const char *const[]){__VA_ARGS__, NULL})
cJSON *tree_object(const struct tree_member *members);
cJSON *tree_array_of(cJSON *only_item);
cJSON *tree_strings(const char *const *null_terminated);
/* NULL for NULL. Bytes that are not UTF-8 become U+FFFD. */
cJSON *tree_string(const char *text);
cJSON *tree_printf(const char *format, ...) __attribute__((format(printf, 1, 2)));
/* These two are only for writing, and are written exactly. An absent value gives NULL. */
cJSON *tree_int(int64_t number);
cJSON *tree_raw(struct json value);
/* Writes the tree as json_put() would, and frees it. */
void tree_put(struct buf *out, const char *key, cJSON *tree);

/* Reading. NULL stands for absent and for null. What is returned is borrowed from the tree. */

/* Follows members' names down from `tree`. */
#define TREE_GET(tree, ...) tree_get(tree, (const char *const[]){__VA_ARGS__, NULL})
const cJSON *tree_get(const cJSON *tree, const char *const *names);
/* The same for a string; "" if there is none. */
#define TREE_TEXT(tree, ...) tree_text(TREE_GET(tree, __VA_ARGS__))
const char *tree_text(const cJSON *string);
bool tree_is(const cJSON *string, const char *text);
#define tree_each(item, container) \
    for (const cJSON *item = tree_first(container); item; item = item->next)
const cJSON *tree_first(const cJSON *container);

typedef void tree_handler(void *arg, const cJSON *tree);
/* For a stream with a JSON value on each line. Adds `bytes` to the unfinished line in `pending`,
 * and calls `handler` for each whole line that is JSON. */
void tree_read_lines(struct buf *pending, const char *bytes, size_t len, tree_handler *handler,
                     void *arg);
