#include "server/agent/calls/coerce.h"

#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/mem.h"
#include "server/agent/calls/literal.h"
#include "server/schema/schema.h"

#define MAX_ALTERNATIVES 32
#define MAX_LOOKUPS 20000
#define MAX_DEPTH 16

struct walk {
    struct json root;
    int lookups; /* When they run out, what is left stays as it is. */
};

/* The schemas that may speak for one place in a value. */
struct place {
    struct json schemas[MAX_ALTERNATIVES];
    size_t count;
};

static void add_schema(struct walk *walk, struct place *place, struct json schema)
{
    if (json_type(schema) != JSON_OBJECT || place->count == MAX_ALTERNATIVES ||
        ++walk->lookups > MAX_LOOKUPS)
        return;
    place->schemas[place->count++] = schema;
    add_schema(walk, place, schema_follow(walk->root, json_get(schema, "$ref")));
    for (const char *const *key = FIELDS("anyOf", "oneOf", "allOf"); *key; key++)
        json_each (option, json_get(schema, *key))
            add_schema(walk, place, option);
}

static unsigned named_type(struct json name)
{
    static const enum json_type types[] = {JSON_NULL,   JSON_BOOL,  JSON_NUMBER, JSON_NUMBER,
                                           JSON_STRING, JSON_ARRAY, JSON_OBJECT};
    int index = choice_index(
        name, FIELDS("null", "boolean", "integer", "number", "string", "array", "object"));

    return index < 0 ? 0 : 1U << types[index];
}

/* A bit for each type that is named there; 0 if none is. */
static unsigned types_at(const struct place *place)
{
    unsigned types = 0;

    for (size_t i = 0; i < place->count; i++) {
        struct json type = json_get(place->schemas[i], "type");
        struct json choices = json_get(place->schemas[i], "enum");
        types |= named_type(type) | 1U << json_type(json_get(place->schemas[i], "const"));
        json_each (name, type)
            types |= named_type(name);
        json_each (choice, choices)
            types |= 1U << json_type(choice);
    }
    return types & ~(1U << JSON_ABSENT);
}

/* Of the member `name`, or if that is NULL of the item at `index`. */
static struct place place_within(struct walk *walk, const struct place *outer, const char *name,
                                 size_t index)
{
    struct place inner = {0};

    for (size_t i = 0; i < outer->count && ++walk->lookups <= MAX_LOOKUPS; i++) {
        struct json schema = outer->schemas[i];
        struct json own = name ? json_get(json_get(schema, "properties"), name)
                               : json_at(json_get(schema, "prefixItems"), index);
        add_schema(walk, &inner,
                   own.text ? own : json_get(schema, name ? "additionalProperties" : "items"));
    }
    return inner;
}

static void put_value(struct walk *walk, struct buf *out, const struct place *place,
                      struct json value, int depth)
{
    scoped_buf struct buf text = {0}, meant = {0};
    unsigned types = types_at(place);
    size_t index = 0;

    if (json_type(value) == JSON_STRING && types && !(types & 1U << JSON_STRING)) {
        json_decode(value, &text);
        if (literal_read_whole(&text, &meant) && types & 1U << json_type(json_of(&meant)))
            value = json_of(&meant);
    }
    if (!place->count || depth == MAX_DEPTH || json_type(value) < JSON_ARRAY) {
        json_put(out, NULL, value);
        return;
    }
    bool is_object = json_type(value) == JSON_OBJECT;
    json_open(out, NULL, is_object ? '{' : '[');
    json_each (item, value) {
        struct place inner = place_within(walk, place, NULL, index++);
        put_value(walk, out, &inner, item, depth + 1);
    }
    json_each_member (key, item, value) {
        scoped_free char *name = json_strdup(key);
        struct place inner = place_within(walk, place, name, 0);
        json_put_key(out, key);
        put_value(walk, out, &inner, item, depth + 1);
    }
    json_close(out, is_object ? '}' : ']');
}

void coerce_put(struct buf *out, struct json schema, struct json value)
{
    struct walk walk = {schema};
    struct place root = {0};

    if (json_present(schema) && schema_validate(schema, value, IGNORE_ERROR) < 0)
        add_schema(&walk, &root, schema);
    put_value(&walk, out, &root, value, 0);
}

void coerce_put_text(struct buf *out, struct json schema, const char *name, const struct buf *text)
{
    scoped_buf struct buf meant = {0};
    struct walk walk = {schema};
    struct place root = {0};

    add_schema(&walk, &root, schema);
    struct place place = place_within(&walk, &root, name, 0);
    unsigned types = types_at(&place);
    literal_read_whole(text, &meant);
    enum json_type type = json_type(json_of(&meant));
    bool is_null = type == JSON_NULL && types & 1U << JSON_NULL;
    if (is_null || (type && type != JSON_STRING && !(types & 1U << JSON_STRING)))
        json_put(out, name, json_of(&meant));
    else
        json_put_buf(out, name, text);
}
