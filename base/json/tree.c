#include "base/json/tree.h"

#include "base/json/write.h"
#include "base/mem.h"
#include "base/text.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

/* Otherwise cJSON drops a member that it has no memory for, and that may be a sandbox's limit. */
__attribute__((constructor)) static void abort_without_memory(void)
{
    cJSON_InitHooks(&(cJSON_Hooks){xalloc, free});
}

cJSON *tree_object(const struct tree_member *members)
{
    cJSON *object = cJSON_CreateObject();

    for (; members->name; members++)
        cJSON_AddItemToObject(object, members->name, members->value);
    return object;
}

cJSON *tree_array_of(cJSON *only_item)
{
    cJSON *array = cJSON_CreateArray();

    cJSON_AddItemToArray(array, only_item);
    return array;
}

cJSON *tree_strings(const char *const *null_terminated)
{
    cJSON *array = cJSON_CreateArray();

    for (; *null_terminated; null_terminated++)
        cJSON_AddItemToArray(array, tree_string(*null_terminated));
    return array;
}

cJSON *tree_string(const char *text)
{
    scoped_buf struct buf valid = {0};
    uint32_t character;

    if (!text || utf8_valid(text, strlen(text)))
        return text ? cJSON_CreateString(text) : NULL;
    for (const char *end = text + strlen(text); text < end;) {
        size_t size = utf8_decode(text, (size_t)(end - text), &character);
        utf8_encode(&valid, size ? character : UNICODE_REPLACEMENT);
        text += size ?: 1;
    }
    return cJSON_CreateString(buf_str(&valid));
}

cJSON *tree_printf(const char *format, ...)
{
    scoped_free char *text = NULL;
    va_list args;

    va_start(args, format);
    if (vasprintf(&text, format, args) < 0)
        abort();
    va_end(args);
    return tree_string(text);
}

cJSON *tree_int(int64_t number)
{
    scoped_free char *text = xprintf("%" PRId64, number);

    return cJSON_CreateRaw(text);
}

cJSON *tree_raw(struct json value)
{
    scoped_free char *text = xmemdup(value.text, value.len);

    return value.text ? cJSON_CreateRaw(text) : NULL;
}

void tree_put(struct buf *out, const char *key, cJSON *tree)
{
    scoped_free char *text = cJSON_PrintUnformatted(tree);

    json_put(out, key, (struct json){text, text ? strlen(text) : 0});
    cJSON_Delete(tree);
}

const cJSON *tree_get(const cJSON *tree, const char *const *names)
{
    for (; *names; names++)
        tree = cJSON_IsObject(tree) ? cJSON_GetObjectItemCaseSensitive(tree, *names) : NULL;
    return cJSON_IsNull(tree) ? NULL : tree;
}

const char *tree_text(const cJSON *string)
{
    return cJSON_GetStringValue(string) ?: "";
}

bool tree_is(const cJSON *string, const char *text)
{
    return cJSON_IsString(string) && strcmp(string->valuestring, text) == 0;
}

const cJSON *tree_first(const cJSON *container)
{
    return container ? container->child : NULL;
}

void tree_read_lines(struct buf *pending, const char *bytes, size_t len, tree_handler *handler,
                     void *arg)
{
    const char *end = bytes + len;

    for (const char *newline; (newline = memchr(bytes, '\n', (size_t)(end - bytes)));
         bytes = newline + 1) {
        buf_add(pending, bytes, (size_t)(newline - bytes));
        scoped_tree cJSON *line = cJSON_Parse(buf_str(pending));
        buf_truncate(pending, 0);
        if (line)
            handler(arg, line);
    }
    buf_add(pending, bytes, (size_t)(end - bytes));
}
