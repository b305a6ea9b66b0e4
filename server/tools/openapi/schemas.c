#include "server/tools/openapi/schemas.h"

#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/mem.h"
#include "server/schema/schema.h"
#include "server/tools/mcp/shapes.h"

#include <string.h>

#define MAX_DEPTH 16
#define MAX_TEXT (64 * KIB)
#define MAX_DESCRIPTION 160
#define MAX_DEFAULT 200

struct definition {
    char *name;
    struct json schema;
    struct buf text; /* Empty until it is needed. */
    struct definition_list uses;
    char *fault;
    int round; /* The last in which it was listed. */
};

/* One schema being written. */
struct writer {
    struct schemas *schemas;
    struct definition_list *uses;
    struct buf *out;
    const char *open[MAX_DEPTH];
    int depth;
    int status;
    struct error *err;
};

static void put_schema(struct writer *writer, const char *key, const struct sources *sources,
                       struct json description);

static struct definition *definition_of(struct writer *writer, struct json reference)
{
    struct schemas *schemas = writer->schemas;
    scoped_free char *pointer = json_strdup(reference);
    struct definition *definition = map_get(&schemas->by_reference, pointer ?: "");

    if (definition)
        return definition;
    struct json target = document_follow(schemas->document, reference, writer->err);
    if (!pointer || !target.text)
        return NULL;
    scoped_free char *name = mcp_python_name("", strrchr(pointer, '/') + 1);
    int count = map_count_up(&schemas->names, name);
    definition =
        xnew(struct definition, count > 1 ? xprintf("%s-%d", name, count) : xstrdup(name), target);
    map_put(&schemas->by_reference, pointer, definition);
    *array_push(schemas->all.items, schemas->all.count) = definition;
    return definition;
}

/* The reference that a schema consists of, apart from words about it; or absent. */
static struct json lone_reference(struct json schema)
{
    struct json all = json_get(schema, "allOf"), reference = json_get(schema, "$ref");

    if (!reference.text && json_count(all) == 1 && json_count(json_at(all, 0)) == 1)
        reference = json_get(json_at(all, 0), "$ref");
    else if (all.text)
        return (struct json){0};
    json_each_member (key, unused, reference.text ? schema : reference)
        if (choice_index(key, FIELDS("properties", "required", "items", "enum", "const")) >= 0)
            return (struct json){0};
    return reference;
}

static void put_words(struct buf *out, struct json description, struct json fallback)
{
    scoped_buf struct buf brief = {0};

    document_add_brief(&brief, description, MAX_DESCRIPTION);
    if (brief.len)
        json_put_buf(out, "description", &brief);
    if (fallback.len <= MAX_DEFAULT)
        json_put_optional(out, "default", fallback);
}

static void put_reference(struct writer *writer, struct json reference, bool nullable)
{
    struct definition *definition = definition_of(writer, reference);
    struct buf *out = writer->out;

    if (!definition) {
        writer->status = -1;
        return;
    }
    scoped_free char *pointer = xprintf("#/$defs/%s", definition->name);
    *array_push(writer->uses->items, writer->uses->count) = definition;
    if (!nullable) {
        json_put_str(out, "$ref", pointer);
        return;
    }
    json_open(out, "anyOf", '[');
    json_open(out, NULL, '{');
    json_put_str(out, "$ref", pointer);
    json_close(out, '}');
    json_put(out, NULL, JSON_LITERAL("{\"type\":\"null\"}"));
    json_close(out, ']');
}

static void put_if_valid(struct buf *out, const char *keyword, struct json value)
{
    scoped_buf struct buf alone = {0};

    if (!value.text)
        return;
    json_open(&alone, NULL, '{');
    json_put(&alone, keyword, value);
    json_close(&alone, '}');
    if (schema_check(json_of(&alone), "", IGNORE_ERROR) == 0)
        json_put(out, keyword, value);
}

/* Writes a list, or its only item, with `null` added to it. */
static void put_with_null(struct buf *out, const char *keyword, struct json value, struct json null)
{
    scoped_buf struct buf list = {0};

    if (!value.text)
        return;
    json_open(&list, NULL, '[');
    json_each (item, value)
        if (!json_same(item, null))
            json_put(&list, NULL, item);
    if (json_type(value) != JSON_ARRAY && !json_same(value, null))
        json_put(&list, NULL, value);
    json_put(&list, NULL, null);
    json_close(&list, ']');
    put_if_valid(out, keyword, json_of(&list));
}

/* YAML turns `[1, 2]` into numbers even for a string, and then no value could pass. */
static struct json choices_of(const struct merged *merged)
{
    struct json choices = merged_get(merged, "enum");
    bool is_string = json_is(merged_get(merged, "type"), "string");

    json_each (choice, choices)
        if (is_string && json_present(choice) && json_type(choice) != JSON_STRING)
            return (struct json){0};
    return choices;
}

/* In 3.0 the exclusive keyword is a flag on the other. */
static void put_bound(struct buf *out, const struct merged *merged, const char *inclusive,
                      const char *exclusive)
{
    struct json strict = merged_get(merged, exclusive);

    if (json_type(strict) == JSON_NUMBER)
        json_put(out, exclusive, strict);
    put_if_valid(out, document_flag(strict, false) ? exclusive : inclusive,
                 merged_get(merged, inclusive));
}

static void put_constraints(struct buf *out, const struct merged *merged, bool nullable)
{
    const char *const *plain =
        FIELDS("const", "multipleOf", "minLength", "maxLength", "pattern", "format", "minItems",
               "maxItems", "uniqueItems", "minProperties", "maxProperties");

    if (nullable) {
        put_with_null(out, "type", merged_get(merged, "type"), JSON_LITERAL("\"null\""));
        put_with_null(out, "enum", choices_of(merged), JSON_LITERAL("null"));
    } else {
        put_if_valid(out, "type", merged_get(merged, "type"));
        put_if_valid(out, "enum", choices_of(merged));
    }
    if (merged->count && !merged_get(merged, "type").text && !nullable)
        json_put_str(out, "type", "object");
    put_bound(out, merged, "minimum", "exclusiveMinimum");
    put_bound(out, merged, "maximum", "exclusiveMaximum");
    for (; *plain; plain++)
        put_if_valid(out, *plain, merged_get(merged, *plain));
}

static void put_properties(struct writer *writer, const struct merged *merged)
{
    scoped_buf struct buf required = {0};

    json_open(&required, NULL, '[');
    json_open(writer->out, "properties", '{');
    for (size_t i = 0; i < merged->count; i++) {
        const struct property *property = merged->properties[i];
        put_schema(writer, property->name, &property->sources, (struct json){0});
        /* What only the service writes is required of its replies alone. */
        if (map_get(&merged->required, property->name) &&
            !property_is(writer->schemas->document, property, "readOnly"))
            json_put_str(&required, NULL, property->name);
    }
    json_close(writer->out, '}');
    json_close(&required, ']');
    if (json_count(json_of(&required)))
        json_put(writer->out, "required", json_of(&required));
}

static void put_merged(struct writer *writer, const struct sources *sources,
                       struct json description)
{
    scoped_merged struct merged merged = {0};
    struct buf *out = writer->out;

    if (merged_read(&merged, writer->schemas->document, sources, writer->err) < 0)
        writer->status = -1;
    bool nullable = document_flag(merged_get(&merged, "nullable"), false);
    put_words(out, description.text ? description : merged_get(&merged, "description"),
              merged_get(&merged, "default"));
    put_constraints(out, &merged, nullable);
    if (merged.count)
        put_properties(writer, &merged);
    if (merged.items.count && !merged_get(&merged, "prefixItems").text)
        put_schema(writer, "items", &merged.items, (struct json){0});
    if (merged.additional.count && !merged_get(&merged, "patternProperties").text) {
        if (document_flag(merged.additional.list[0], true))
            put_schema(writer, "additionalProperties", &merged.additional, (struct json){0});
        else if (!merged.options.text)
            json_put_bool(out, "additionalProperties", false);
    }
    if (!merged.options.text)
        return;
    /* Also for "oneOf", whose forms overlap in many documents, or do once constraints are left out.
     */
    json_open(out, "anyOf", '[');
    json_each (option, merged.options)
        put_schema(writer, NULL, ONE_SOURCE(option), (struct json){0});
    if (nullable)
        json_put(out, NULL, JSON_LITERAL("{\"type\":\"null\"}"));
    json_close(out, ']');
}

static void put_schema(struct writer *writer, const char *key, const struct sources *sources,
                       struct json description)
{
    struct json first = sources->list[0];
    struct json reference = sources->count == 1 ? lone_reference(first) : (struct json){0};
    bool goes_on = writer->depth < MAX_DEPTH && writer->out->len < MAX_TEXT;

    for (int i = 0; i < writer->depth; i++)
        goes_on = goes_on && writer->open[i] != first.text;
    json_open(writer->out, key, '{');
    if (goes_on && reference.text) {
        put_words(writer->out, description.text ? description : json_get(first, "description"),
                  json_get(first, "default"));
        put_reference(writer, reference, document_flag(json_get(first, "nullable"), false));
    } else if (goes_on) {
        writer->open[writer->depth++] = first.text;
        put_merged(writer, sources, description);
        writer->depth--;
    }
    json_close(writer->out, '}');
}

void schemas_begin(struct schemas *schemas)
{
    free(schemas->used.items);
    schemas->used = (struct definition_list){0};
}

int schemas_put(struct schemas *schemas, struct buf *out, const char *key,
                const struct sources *sources, struct json description, struct error *err)
{
    struct writer writer = {schemas, &schemas->used, out, .err = err};

    put_schema(&writer, key, sources, description);
    return writer.status;
}

static void convert(struct schemas *schemas, struct definition *definition)
{
    struct error err;
    struct writer writer = {schemas, &definition->uses, &definition->text, .err = &err};

    put_schema(&writer, NULL, ONE_SOURCE(definition->schema), (struct json){0});
    if (writer.status < 0)
        definition->fault = xstrdup(err.message);
}

static void enqueue(struct definition_list *queue, const struct definition_list *more, int round)
{
    for (size_t i = 0; i < more->count; i++) {
        if (more->items[i]->round != round)
            *array_push(queue->items, queue->count) = more->items[i];
        more->items[i]->round = round;
    }
}

int schemas_put_definitions(struct schemas *schemas, struct buf *out, size_t room,
                            struct error *err)
{
    struct definition_list queue = {0};
    int status = 0;

    if (!schemas->used.count)
        return 0;
    enqueue(&queue, &schemas->used, ++schemas->round);
    json_open(out, "$defs", '{');
    for (size_t i = 0; i < queue.count; i++) {
        struct definition *definition = queue.items[i];
        if (!definition->text.len)
            convert(schemas, definition);
        if (definition->fault)
            status = error_set(err, ERR_INVALID, "invalid_field", "%s", definition->fault);
        if (definition->text.len > room ||
            !document_spend(schemas->document, json_of(&definition->text))) {
            json_put(out, definition->name, JSON_LITERAL("{}"));
            continue;
        }
        room -= definition->text.len;
        json_put(out, definition->name, json_of(&definition->text));
        enqueue(&queue, &definition->uses, schemas->round);
    }
    json_close(out, '}');
    free(queue.items);
    return status;
}

void schemas_free(struct schemas *schemas)
{
    for (size_t i = 0; i < schemas->all.count; i++) {
        struct definition *definition = schemas->all.items[i];
        free(definition->name);
        free(definition->uses.items);
        free(definition->fault);
        buf_free(&definition->text);
        free(definition);
    }
    free(schemas->all.items);
    free(schemas->used.items);
    map_free(&schemas->by_reference);
    map_free(&schemas->names);
}
