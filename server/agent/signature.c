#include "server/agent/signature.h"

#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/map.h"
#include "base/mem.h"

#include <string.h>

/* Deeper parts of a schema are still enforced; they are only not spelt out. */
#define MAX_TYPE_DEPTH 6
#define MAX_REFERENCES 64

static void write_type(struct buf *out, struct json schema, int depth);

static void write_literal(struct buf *out, struct json value)
{
    if (json_type(value) == JSON_NULL)
        buf_puts(out, "None");
    else if (json_type(value) == JSON_BOOL)
        buf_puts(out, json_true(value) ? "True" : "False");
    else
        json_minify(out, value);
}

static void collect_required(struct map *required, struct json schema)
{
    json_each (item, json_get(schema, "required")) {
        scoped_free char *name = json_strdup(item);
        if (name)
            map_put(required, name, required);
    }
}

static void write_object_type(struct buf *out, struct json schema, int depth)
{
    struct json properties = json_get(schema, "properties");
    scoped_map struct map required = {0};
    const char *separator = "{";

    if (json_count(properties) == 0) {
        buf_puts(out, "dict");
        return;
    }
    collect_required(&required, schema);
    json_each_member (key, property, properties) {
        scoped_free char *name = json_strdup(key);
        bool optional = !map_get(&required, name);
        buf_printf(out, "%s%.*s: %s", separator, (int)key.len, key.text,
                   optional ? "NotRequired[" : "");
        write_type(out, property, depth + 1);
        buf_puts(out, optional ? "]" : "");
        separator = ", ";
    }
    buf_putc(out, '}');
}

static void write_named_type(struct buf *out, struct json name, struct json schema, int depth)
{
    static const char *const python[] = {"str", "int", "float", "bool", "None", "list"};
    int index =
        choice_index(name, FIELDS("string", "integer", "number", "boolean", "null", "array"));
    struct json items = json_get(schema, "items");

    if (json_is(name, "object"))
        write_object_type(out, schema, depth);
    else
        buf_puts(out, index < 0 ? "Any" : python[index]);
    if (json_is(name, "array") && json_type(items) == JSON_OBJECT) {
        buf_putc(out, '[');
        write_type(out, items, depth + 1);
        buf_putc(out, ']');
    }
}

static void write_type(struct buf *out, struct json schema, int depth)
{
    struct json type = json_get(schema, "type");
    struct json constant = json_get(schema, "const");
    struct json choices = json_get(schema, "enum");
    struct json options = json_get(schema, "anyOf");
    const char *separator = "";

    if (!json_present(options))
        options = json_get(schema, "oneOf");
    if (constant.len || json_count(choices)) {
        buf_puts(out, "Literal[");
        if (constant.len)
            write_literal(out, constant);
        json_each (choice, constant.len ? (struct json){0} : choices) {
            buf_puts(out, separator);
            write_literal(out, choice);
            separator = ", ";
        }
        buf_putc(out, ']');
    } else if (depth > MAX_TYPE_DEPTH) {
        buf_puts(out, "Any");
    } else if (json_count(type) || (!json_present(type) && json_count(options))) {
        json_each (option, json_present(type) ? type : options) {
            buf_puts(out, separator);
            if (json_present(type))
                write_named_type(out, option, schema, depth);
            else
                write_type(out, option, depth + 1);
            separator = " | ";
        }
    } else {
        write_named_type(out, type, schema, depth);
    }
}

/* Writes the required parameters, or the others. */
static void write_parameters(struct buf *out, struct json schema, bool wanted)
{
    scoped_map struct map required = {0};

    collect_required(&required, schema);
    json_each_member (key, property, json_get(schema, "properties")) {
        scoped_free char *name = json_strdup(key);
        if ((map_get(&required, name) != NULL) != wanted)
            continue;
        buf_printf(out, "%s%s: ", out->data[out->len - 1] == '(' ? "" : ", ", name);
        write_type(out, property, 0);
        if (wanted)
            continue;
        /* Not None: leaving an argument out differs from sending null. */
        struct json fallback = json_get(property, "default");
        buf_puts(out, fallback.len ? " = " : " = ...");
        if (fallback.len)
            write_literal(out, fallback);
    }
}

/* Appends a string so that it stays inside the docstring. */
static void write_doc_text(struct buf *out, struct json string)
{
    scoped_free char *text = json_strdup(string);
    for (const char *at = text; at && *at; at++) {
        if (*at == '"' && (at[1] == '"' || at[1] == '\0'))
            buf_putc(out, '\\');
        buf_putc(out, *at);
        if (*at == '\n')
            buf_puts(out, "    ");
    }
}

static void write_constraints(struct buf *out, struct json schema)
{
    const char *const *names =
        FIELDS("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf",
               "minLength", "maxLength", "minItems", "maxItems", "pattern", "format");
    for (; *names; names++) {
        struct json value = json_get(schema, *names);
        if (json_present(value))
            buf_printf(out, " (%s %.*s)", *names, (int)value.len, value.text);
    }
}

/* One line for each part of the arguments that has more to say than its type. */
static void write_notes(struct buf *out, struct json schema, const char *path, int depth)
{
    scoped_buf struct buf note = {0};
    struct json description = json_get(schema, "description");

    if (depth > MAX_TYPE_DEPTH || json_type(schema) != JSON_OBJECT)
        return;
    if (json_type(description) == JSON_STRING) {
        buf_putc(&note, ' ');
        write_doc_text(&note, description);
    }
    write_constraints(&note, schema);
    if (depth > 0 && note.len)
        buf_printf(out, "\n    %s:%s", path, note.data);

    json_each_member (key, property, json_get(schema, "properties")) {
        scoped_free char *name = json_strdup(key);
        scoped_free char *inner = depth ? xprintf("%s[\"%s\"]", path, name) : xstrdup(name);
        if (depth == 0 && !is_python_name(name))
            buf_printf(out, "\n    Pass %s by position, or as **{\"%s\": value}.", name, name);
        write_notes(out, property, inner, depth + 1);
    }
    scoped_free char *item = xprintf("%s[i]", path);
    write_notes(out, json_get(schema, "items"), item, depth + 1);
}

struct inliner {
    struct json root;
    const char *open[MAX_REFERENCES]; /* The schemas being copied, to cut recursion short. */
    int depth;
    int count;
};

/* The schema that a reference such as "#/$defs/Line" names, or absent if it is not to be shown. */
static struct json follow(const struct inliner *inliner, struct json reference)
{
    scoped_free char *pointer = json_strdup(reference);
    struct json target = inliner->root;

    if (!pointer || strncmp(pointer, "#/", 2) != 0 || inliner->count == MAX_REFERENCES)
        return (struct json){0};
    for (char *rest = pointer + 2; rest;)
        target = json_get(target, strsep(&rest, "/"));
    for (int i = 0; i < inliner->depth; i++)
        if (inliner->open[i] == target.text)
            return (struct json){0};
    return target;
}

static void inline_value(struct buf *out, struct inliner *inliner, struct json value);

/* A schema's own keywords come first, and so win over those of the schemas that it takes in. */
static void inline_members(struct buf *out, struct inliner *inliner, struct json schema)
{
    struct json all = json_get(schema, "allOf");

    if (json_type(schema) != JSON_OBJECT)
        return;
    json_each_member (key, value, schema) {
        if (json_is(key, "allOf") && json_type(value) == JSON_ARRAY)
            continue;
        json_put_key(out, key);
        inline_value(out, inliner, value);
    }
    struct json target = follow(inliner, json_get(schema, "$ref"));
    if (json_present(target)) {
        inliner->count++;
        inliner->open[inliner->depth++] = target.text;
        inline_members(out, inliner, target);
        inliner->depth--;
    }
    if (json_type(all) == JSON_ARRAY)
        inline_members(out, inliner, json_at(all, 0));
}

/* Copies a part of a schema with its references replaced by what they name. */
static void inline_value(struct buf *out, struct inliner *inliner, struct json value)
{
    if (json_type(value) == JSON_OBJECT) {
        json_open(out, NULL, '{');
        inline_members(out, inliner, value);
        json_close(out, '}');
    } else if (json_type(value) == JSON_ARRAY) {
        json_open(out, NULL, '[');
        json_each (item, value)
            inline_value(out, inliner, item);
        json_close(out, ']');
    } else {
        json_put(out, NULL, value);
    }
}

/* Only the schema's own `properties` can be passed by position, so only they are listed. */
static void inline_parameters(struct buf *out, struct json schema)
{
    struct inliner inliner = {.root = schema};
    struct json properties = json_get(schema, "properties");

    json_open(out, NULL, '{');
    json_put_optional(out, "required", json_get(schema, "required"));
    json_put_optional(out, "additionalProperties", json_get(schema, "additionalProperties"));
    if (json_present(properties)) {
        json_put_key(out, JSON_LITERAL("\"properties\""));
        inline_value(out, &inliner, properties);
    }
    json_close(out, '}');
}

void signature_write(struct buf *out, struct json tool)
{
    scoped_free char *name = json_strdup(json_get(tool, "name"));
    scoped_buf struct buf inlined = {0};
    inline_parameters(&inlined, json_get(tool, "parameters"));
    struct json schema = json_of(&inlined);
    bool reads = json_is(json_get(tool, "effect"), "read");

    buf_printf(out, "def %s(", name ? name : "");
    write_parameters(out, schema, true);
    write_parameters(out, schema, false);
    if (!json_present(json_get(schema, "properties")) &&
        !json_same(json_get(schema, "additionalProperties"), JSON_LITERAL("false")))
        buf_puts(out, "**arguments");
    buf_printf(out, "):%s\n    \"\"\"", reads ? "" : "  # write");
    write_doc_text(out, json_get(tool, "description"));

    size_t before_notes = out->len;
    write_notes(out, schema, "", 0);
    buf_puts(out, out->len > before_notes ? "\n    \"\"\"\n" : "\"\"\"\n");
}
