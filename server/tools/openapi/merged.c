#include "server/tools/openapi/merged.h"

#include "base/json/write.h"
#include "base/mem.h"

#include <string.h>

#define MAX_PARTS 64

static void add_source(struct sources *sources, struct json schema)
{
    if (sources->count < MAX_SOURCES)
        sources->list[sources->count++] = schema;
}

static void add_properties(struct merged *merged, struct json properties)
{
    json_each_member (key, schema, properties) {
        scoped_free char *name = json_strdup(key);
        struct property *property = map_get(&merged->by_name, name);
        if (!property) {
            property = xnew(struct property, xstrdup(name));
            *array_push(merged->properties, merged->count) = property;
            map_put(&merged->by_name, name, property);
        }
        add_source(&property->sources, schema);
    }
}

static void add_keyword(struct merged *merged, const char *name, struct json value)
{
    if (strcmp(name, "properties") == 0) {
        add_properties(merged, value);
    } else if (strcmp(name, "items") == 0) {
        add_source(&merged->items, value);
    } else if (strcmp(name, "additionalProperties") == 0) {
        add_source(&merged->additional, value);
    } else if (strcmp(name, "required") == 0) {
        json_each (item, value) {
            scoped_free char *required = json_strdup(item);
            map_put(&merged->required, required ?: "", merged);
        }
    } else if (strncmp(name, "x-", 2) != 0 && strncmp(name, "example", strlen("example")) != 0 &&
               map_count_up(&merged->seen, name) == 1) {
        json_put(&merged->keywords, name, value);
    }
}

/* `inherited` says that the schema came by "allOf". */
static int add_part(struct merged *merged, struct document *document, struct json schema,
                    bool inherited, struct error *err)
{
    scoped_free char *place = xprintf("x-%p", (const void *)schema.text);
    struct json reference = {0}, all = {0}, options = {0};
    bool discriminates = false;
    int status = 0;

    if (map_count_up(&merged->seen, place) > 1 || ++merged->parts > MAX_PARTS ||
        !document_spend(document, schema))
        return 0;
    json_each_member (key, value, schema) {
        scoped_free char *name = json_strdup(key);
        if (strcmp(name, "$ref") == 0)
            reference = value;
        else if (strcmp(name, "allOf") == 0)
            all = value;
        else if (strcmp(name, "anyOf") == 0 || strcmp(name, "oneOf") == 0)
            options = value;
        else if (strcmp(name, "discriminator") == 0)
            discriminates = true;
        else
            add_keyword(merged, name, value);
    }
    /* A parent that lists its children adds nothing to one of them. */
    if (!merged->options.text && json_at(options, 0).text && !(inherited && discriminates))
        merged->options = options;
    if (reference.text) {
        struct json target = document_follow(document, reference, err);
        status = target.text ? add_part(merged, document, target, inherited, err) : -1;
    }
    json_each (part, all)
        if (add_part(merged, document, part, inherited || json_at(all, 1).text, err) < 0)
            status = -1;
    return status;
}

int merged_read(struct merged *merged, struct document *document, const struct sources *sources,
                struct error *err)
{
    int status = 0;

    json_open(&merged->keywords, NULL, '{');
    for (size_t i = 0; i < sources->count; i++)
        if (add_part(merged, document, sources->list[i], false, err) < 0)
            status = -1;
    json_close(&merged->keywords, '}');
    return status;
}

void merged_free(struct merged *merged)
{
    for (size_t i = 0; i < merged->count; i++) {
        free(merged->properties[i]->name);
        free(merged->properties[i]);
    }
    free(merged->properties);
    buf_free(&merged->keywords);
    map_free(&merged->by_name);
    map_free(&merged->required);
    map_free(&merged->seen);
}

struct json merged_get(const struct merged *merged, const char *keyword)
{
    return json_get(json_of(&merged->keywords), keyword);
}

bool merged_has_type(const struct merged *merged, const char *type)
{
    struct json types = merged_get(merged, "type");

    json_each (item, types)
        if (json_is(item, type))
            return true;
    return json_is(types, type);
}

bool property_is(struct document *document, const struct property *property, const char *flag)
{
    for (size_t i = 0; i < property->sources.count; i++) {
        struct json own = property->sources.list[i];
        if (document_flag(json_get(own, flag), false) ||
            document_flag(json_get(document_resolve(document, own, IGNORE_ERROR), flag), false))
            return true;
    }
    return false;
}
