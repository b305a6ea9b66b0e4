#include "server/tools/openapi/result_shape.h"

#include "base/mem.h"
#include "server/tools/openapi/merged.h"

#define MAX_SHAPE 700
#define MAX_LEVELS 4
#define MAX_DEPTH 12

struct shape {
    struct document *document;
    struct buf text;
    int depth;
    bool has_more; /* Another level would say more. */
};

static void add_type(struct shape *shape, const struct sources *sources, int levels);

static void add_members(struct shape *shape, const struct merged *merged, int levels)
{
    const char *separator = "";

    buf_putc(&shape->text, '{');
    for (size_t i = 0; i < merged->count; i++) {
        const struct property *property = merged->properties[i];
        if (shape->text.len > MAX_SHAPE) {
            buf_puts(&shape->text, ", ...");
            break;
        }
        if (document_flag(json_get(property->sources.list[0], "writeOnly"), false))
            continue;
        buf_printf(&shape->text, "%s\"%s\": ", separator, property->name);
        add_type(shape, &property->sources, levels - 1);
        separator = ", ";
    }
    buf_putc(&shape->text, '}');
}

static void add_options(struct shape *shape, struct json options, int levels)
{
    const char *separator = "";

    json_each (option, options) {
        buf_puts(&shape->text, separator);
        if (shape->text.len > MAX_SHAPE) {
            buf_puts(&shape->text, "...");
            break;
        }
        add_type(shape, ONE_SOURCE(option), levels);
        separator = " | ";
    }
}

static const char *simple_type(const struct merged *merged)
{
    static const char *const names[][2] = {
        {"string", "str"}, {"integer", "int"}, {"number", "float"}, {"boolean", "bool"},
        {"array", "list"}, {"object", "dict"}, {"null", "None"},
    };

    for (size_t i = 0; i < countof(names); i++)
        if (merged_has_type(merged, names[i][0]))
            return names[i][1];
    return merged->count ? "dict" : "Any";
}

static void add_type(struct shape *shape, const struct sources *sources, int levels)
{
    scoped_merged struct merged merged = {0};

    if (shape->depth < MAX_DEPTH)
        merged_read(&merged, shape->document, sources, IGNORE_ERROR);
    shape->depth++;
    shape->has_more |= merged.count && !levels;
    if (merged.count && levels) {
        add_members(shape, &merged, levels);
    } else if (merged.items.count) {
        buf_puts(&shape->text, "list[");
        add_type(shape, &merged.items, levels);
        buf_putc(&shape->text, ']');
    } else if (merged.options.text && !merged.count) {
        add_options(shape, merged.options, levels);
    } else {
        buf_puts(&shape->text, simple_type(&merged));
    }
    shape->depth--;
    if (document_flag(merged_get(&merged, "nullable"), false) ||
        (merged_has_type(&merged, "null") && json_count(merged_get(&merged, "type")) > 1))
        buf_puts(&shape->text, " | None");
}

void result_shape_add(struct buf *out, struct document *document, struct json schema)
{
    size_t start = out->len;

    for (int levels = 1; levels <= MAX_LEVELS; levels++) {
        struct shape shape = {document};
        add_type(&shape, ONE_SOURCE(schema), levels);
        bool fits = shape.text.len <= MAX_SHAPE;
        if (fits || levels == 1) {
            buf_truncate(out, start);
            buf_add(out, shape.text.data, shape.text.len);
        }
        buf_free(&shape.text);
        if (!fits || !shape.has_more)
            return;
    }
}
