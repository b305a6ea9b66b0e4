#include "server/tools/openapi/operations.h"

#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/mem.h"
#include "server/schema/schema.h"
#include "server/tools/openapi/arguments.h"
#include "server/tools/openapi/result_shape.h"

#include <ctype.h>
#include <string.h>

#define MAX_SUMMARY 160
#define MAX_DESCRIPTION 300
#define DEFINITIONS_ROOM (24 * KIB)

/* GET /orders/{id} is get_orders_by_id. */
static char *name_after_path(const char *method, const char *path)
{
    struct buf name = {0};

    for (; *method; method++)
        buf_putc(&name, (char)tolower((unsigned char)*method));
    for (bool apart = true; *path; path++) {
        bool is_word = isalnum((unsigned char)*path);
        if (*path == '{')
            buf_puts(&name, "_by");
        else if (is_word)
            buf_printf(&name, "%s%c", apart ? "_" : "", *path);
        apart = !is_word;
    }
    return buf_take(&name);
}

static void list_path(struct operations *operations, struct document *document, const char *path,
                      struct json given)
{
    static const char *const methods[] = {"GET",     "PUT",  "POST",  "DELETE",
                                          "OPTIONS", "HEAD", "PATCH", "TRACE"};
    const char *const *keys =
        FIELDS("get", "put", "post", "delete", "options", "head", "patch", "trace");
    bool listed[countof(methods)] = {0};
    struct error err;
    struct json item = document_resolve(document, given, &err);

    if (!item.text)
        *array_push(operations->items, operations->count) =
            (struct operation){xstrdup(path), "", xstrdup(path), .fault = xstrdup(err.message)};
    json_each_member (key, own, item) {
        int index = choice_index(key, keys);
        if (index < 0 || listed[index])
            continue;
        listed[index] = true;
        char *id = json_strdup(json_get(own, "operationId"));
        if (!id || !*id) {
            free(id);
            id = name_after_path(methods[index], path);
        }
        *array_push(operations->items, operations->count) =
            (struct operation){id, methods[index], xstrdup(path), item, own};
    }
}

/* Else the order of a document's keys would decide which of them the name means. */
static void rename_twins(struct operations *operations)
{
    scoped_map struct map counts = {0}, shared = {0};

    for (size_t i = 0; i < operations->count; i++)
        if (map_count_up(&counts, operations->items[i].id) > 1)
            map_put(&shared, operations->items[i].id, operations);
    for (size_t i = 0; i < operations->count; i++) {
        struct operation *operation = &operations->items[i];
        if (map_get(&shared, operation->id)) {
            free(operation->id);
            operation->id = name_after_path(operation->method, operation->path);
        }
    }
}

struct operations operations_list(struct document *document)
{
    struct operations operations = {0};
    struct json paths = json_get(document->root, "paths");

    json_each_member (key, item, paths) {
        scoped_free char *path = json_strdup(key);
        if (strncmp(path, "x-", 2) != 0)
            list_path(&operations, document, path, item);
    }
    rename_twins(&operations);
    return operations;
}

void operations_free(struct operations *operations)
{
    for (size_t i = 0; i < operations->count; i++) {
        free(operations->items[i].id);
        free(operations->items[i].path);
        free(operations->items[i].fault);
    }
    free(operations->items);
}

/* Of the first response that is a success and is JSON. */
static struct json result_schema(struct document *document, struct json responses)
{
    json_each_member (status, given, responses) {
        if (status.text[1] != '2')
            continue;
        struct json content = json_get(document_resolve(document, given, IGNORE_ERROR), "content");
        json_each_member (type, media, content)
            if (memmem(type.text, type.len, "json", strlen("json")) || json_is(type, "*/*"))
                return json_get(media, "schema");
    }
    return (struct json){0};
}

static void describe(struct buf *out, const struct operation *operation, struct document *document)
{
    struct json result = result_schema(document, json_get(operation->own, "responses"));
    scoped_buf struct buf more = {0};

    if (document_flag(json_get(operation->own, "deprecated"), false))
        buf_puts(out, "Deprecated. ");
    size_t start = out->len;
    document_add_brief(out, json_get(operation->own, "summary"), MAX_SUMMARY);
    document_add_brief(&more, json_get(operation->own, "description"), MAX_DESCRIPTION);
    if (strncasecmp(buf_str(&more), buf_str(out) + start, out->len - start) == 0)
        buf_truncate(out, start);
    if (more.len)
        buf_printf(out, "%s%s", out->len > start ? "\n" : "", more.data);
    if (out->len == start)
        buf_printf(out, "%s %.200s", operation->method, operation->path);
    if (json_count(result)) {
        buf_puts(out, "\nReturns ");
        result_shape_add(out, document, result);
    }
}

static int put_parameters(struct buf *out, const struct arguments *arguments, size_t room,
                          struct error *err)
{
    buf_truncate(out, 0);
    json_open(out, NULL, '{');
    json_put_str(out, "type", "object");
    json_put(out, "properties", json_of(&arguments->properties));
    json_put(out, "required", json_of(&arguments->required));
    json_put_bool(out, "additionalProperties", arguments->is_open);
    if (schemas_put_definitions(arguments->schemas, out, room, err) < 0)
        return -1;
    json_close(out, '}');
    return 0;
}

int operation_convert(struct operation_tool *tool, const struct operation *operation,
                      struct schemas *schemas, const struct fixed_parts *fixed, struct error *err)
{
    scoped_arguments struct arguments arguments = {schemas, fixed, .err = err};

    if (operation->fault)
        return error_set(err, ERR_INVALID, "invalid_field", "%s", operation->fault);
    if (strcmp(operation->method, "TRACE") == 0)
        return error_set(err, ERR_INVALID, "invalid_field", "TRACE is not supported");
    document_spend(schemas->document, operation->item);
    schemas_begin(schemas);
    json_open(&tool->route, NULL, '{');
    json_put_str(&tool->route, "method", operation->method);
    if (arguments_read(&arguments, operation, tool) < 0)
        return -1;
    json_close(&tool->route, '}');
    if (put_parameters(&tool->parameters, &arguments, DEFINITIONS_ROOM, err) < 0)
        return -1;
    /* Schemas that are forms of each other cannot be checked, but the call can still be made. */
    if (schema_check(json_of(&tool->parameters), "parameters", err) < 0 &&
        (put_parameters(&tool->parameters, &arguments, 0, err) < 0 ||
         schema_check(json_of(&tool->parameters), "parameters", err) < 0))
        return -1;
    describe(&tool->description, operation, schemas->document);
    return 0;
}

void operation_tool_free(struct operation_tool *tool)
{
    buf_free(&tool->path);
    buf_free(&tool->route);
    buf_free(&tool->parameters);
    buf_free(&tool->description);
}
