#include "server/model/tool_offer.h"

#include "base/crypto.h"
#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/map.h"
#include "base/mem.h"
#include "server/model/history.h"

#include <string.h>

#define NAME_MAX_LEN 64
#define NAME_DIGITS 8
/* References may form a cycle. */
#define BRANCHES_MAX 128
#define RULES_MAX_BYTES 600

/* Refused at the top of a schema. */
#define COMBINATORS "allOf", "anyOf", "oneOf", "not", "if", "then", "else", "enum", "const", "$ref"

static char *offered_name(const char *name)
{
    char digest[DIGEST_SIZE];
    size_t len = strlen(name);

    if (len && len <= NAME_MAX_LEN && strspn(name, PLAIN_BYTES) == len)
        return xstrdup(name);
    sha256_hex(name, len, digest);
    char *offered = xprintf("%.*s_%.*s", NAME_MAX_LEN - NAME_DIGITS - 1, name, NAME_DIGITS, digest);
    for (char *at = offered; *at; at++)
        if (!strchr(PLAIN_BYTES, *at))
            *at = '_';
    return offered;
}

void tool_put_name(struct buf *out, struct json name)
{
    scoped_free char *own = json_strdup(name);
    scoped_free char *offered = offered_name(own ? own : "");

    json_put_str(out, "name", offered);
}

void tool_restore_names(struct json tools, struct answer *answer)
{
    json_each (tool, tools) {
        scoped_free char *own = json_strdup(json_get(tool, "name"));
        scoped_free char *offered = offered_name(own ? own : "");
        if (!own || strcmp(own, offered) == 0)
            continue;
        for (size_t i = 0; i < answer->part_count; i++) {
            struct part *part = &answer->parts[i];
            if (part->kind == PART_CALL && strcmp(buf_str(&part->name), offered) == 0) {
                buf_truncate(&part->name, 0);
                buf_puts(&part->name, own);
            }
        }
    }
}

static void put_schema(struct buf *out, const char *key, struct json schema);

static void put_schemas(struct buf *out, const char *key, struct json schemas)
{
    json_open(out, key, '[');
    json_each (schema, schemas)
        put_schema(out, NULL, schema);
    json_close(out, ']');
}

/* Older drafts and OpenAPI allow these, and providers check against today's draft. */
static bool is_outdated(struct json key, struct json value)
{
    if (json_type(value) == JSON_NULL)
        return choice_index(key, FIELDS("default", "const")) < 0;
    if (json_type(value) == JSON_BOOL)
        return choice_index(key, FIELDS("required", "exclusiveMinimum", "exclusiveMaximum")) >= 0;
    return json_is(key, "$schema");
}

static void put_keyword(struct buf *out, struct json key, struct json value)
{
    enum json_type type = json_type(value);

    if (is_outdated(key, value))
        return;
    json_put_key(out, key);
    if (json_is(key, "items") && json_at(value, 0).text) {
        json_open(out, NULL, '{');
        put_schemas(out, "anyOf", value);
        json_close(out, '}');
    } else if (json_is(key, "items") ||
               (type == JSON_OBJECT &&
                choice_index(key, FIELDS("additionalProperties", "unevaluatedProperties", "not",
                                         "if", "then", "else", "contains")) >= 0)) {
        put_schema(out, NULL, value);
    } else if (type == JSON_ARRAY &&
               choice_index(key, FIELDS("allOf", "anyOf", "oneOf", "prefixItems")) >= 0) {
        put_schemas(out, NULL, value);
    } else if (type == JSON_OBJECT &&
               choice_index(key, FIELDS("properties", "patternProperties", "dependentSchemas",
                                        "$defs", "definitions")) >= 0) {
        json_open(out, NULL, '{');
        json_each_member (name, schema, value) {
            json_put_key(out, name);
            put_schema(out, NULL, schema);
        }
        json_close(out, '}');
    } else {
        json_put(out, NULL, value);
    }
}

static bool has_item(struct json array, struct json wanted)
{
    json_each (item, array)
        if (json_same(item, wanted))
            return true;
    return false;
}

static void put_schema(struct buf *out, const char *key, struct json schema)
{
    struct json type = json_get(schema, "type");

    json_open(out, key, '{');
    json_each_member (name, value, schema)
        put_keyword(out, name, value);
    if ((json_is(type, "array") || has_item(type, JSON_LITERAL("\"array\""))) &&
        !json_present(json_get(schema, "items")))
        json_put(out, "items", JSON_LITERAL("{}"));
    json_close(out, '}');
}

struct parameter {
    struct json name;
    struct json *schemas; /* The different ones that it has in any branch. */
    size_t count;
    bool required;
};

/* The parameters of a schema and of the branches at its top. */
struct parameters {
    struct json root;
    struct parameter **all;
    size_t count;
    struct map by_name;
    int branches;
};

static struct parameter *parameter_named(struct parameters *parameters, struct json name)
{
    scoped_free char *text = json_strdup(name);
    struct parameter *found = map_get(&parameters->by_name, text);

    if (!found) {
        found = xnew(struct parameter, .name = name);
        *array_push(parameters->all, parameters->count) = found;
        map_put(&parameters->by_name, text, found);
    }
    return found;
}

static void add_schema(struct parameter *parameter, struct json schema)
{
    for (size_t i = 0; i < parameter->count; i++)
        if (json_same(parameter->schemas[i], schema))
            return;
    if (parameter->count < BRANCHES_MAX)
        *array_push(parameter->schemas, parameter->count) = schema;
}

/* What a reference such as "#/$defs/Name" stands for, or absent. */
static struct json referred_to(struct json root, struct json reference)
{
    scoped_free char *path = json_strdup(reference);

    if (!path || strncmp(path, "#/", 2) != 0)
        return (struct json){0};
    for (char *rest = path + 2, *name; (name = strsep(&rest, "/"));)
        root = json_get(root, name);
    return root;
}

/* A branch is `binding` unless it is one of several alternatives. */
static void gather(struct parameters *parameters, struct json branch, bool binding)
{
    struct json properties = json_get(branch, "properties");
    struct json required = json_get(branch, "required");

    if (json_type(branch) != JSON_OBJECT || parameters->branches++ >= BRANCHES_MAX)
        return;
    json_each_member (name, schema, properties)
        add_schema(parameter_named(parameters, name), schema);
    json_each (name, required)
        if (binding && json_type(name) == JSON_STRING)
            parameter_named(parameters, name)->required = true;
    gather(parameters, referred_to(parameters->root, json_get(branch, "$ref")), binding);
    for (const char *const *key = FIELDS("allOf", "anyOf", "oneOf"); *key; key++) {
        struct json branches = json_get(branch, *key);
        bool certain = binding && (strcmp(*key, "allOf") == 0 || json_count(branches) == 1);
        json_each (inner, branches)
            gather(parameters, inner, certain);
    }
    gather(parameters, json_get(branch, "then"), false);
    gather(parameters, json_get(branch, "else"), false);
}

/* Writes one plain object with the parameters of all branches. */
static void put_parameters(struct buf *out, const char *key, struct json schema)
{
    struct parameters parameters = {schema};
    scoped_buf struct buf required = {0};

    gather(&parameters, schema, true);
    json_open(out, key, '{');
    json_put_str(out, "type", "object");
    json_open(out, "properties", '{');
    json_open(&required, NULL, '[');
    for (size_t i = 0; i < parameters.count; i++) {
        struct parameter *parameter = parameters.all[i];
        json_put_key(out, parameter->name);
        if (parameter->count > 1) {
            json_open(out, NULL, '{');
            json_open(out, "anyOf", '[');
            for (size_t at = 0; at < parameter->count; at++)
                put_schema(out, NULL, parameter->schemas[at]);
            json_close(out, ']');
            json_close(out, '}');
        } else {
            put_schema(out, NULL, parameter->count ? parameter->schemas[0] : (struct json){0});
        }
        if (parameter->required)
            json_put(&required, NULL, parameter->name);
        free(parameter->schemas);
        free(parameter);
    }
    json_close(&required, ']');
    json_close(out, '}');
    if (json_at(json_of(&required), 0).text)
        json_put(out, "required", json_of(&required));
    json_each_member (name, value, schema)
        if (choice_index(name, FIELDS("type", "properties", "required", COMBINATORS)) < 0)
            put_keyword(out, name, value);
    json_close(out, '}');
    free(parameters.all);
    map_free(&parameters.by_name);
}

/* What the flattened schema no longer says is told in words. */
static void describe_rules(struct buf *description, struct json schema)
{
    scoped_buf struct buf rules = {0};

    json_open(&rules, NULL, '{');
    json_each_member (name, value, schema)
        if (choice_index(name, FIELDS(COMBINATORS)) >= 0 && !json_is(name, "$ref")) {
            json_put_key(&rules, name);
            json_put(&rules, NULL, value);
        }
    json_close(&rules, '}');
    if (!json_count(json_of(&rules)) || rules.len > RULES_MAX_BYTES)
        return;
    buf_printf(description, "%sThe arguments must also fit ", description->len ? "\n" : "");
    json_minify(description, json_of(&rules));
}

void tool_put_members(struct buf *out, struct json tool, const char *schema_key)
{
    struct json schema = json_get(tool, "parameters");
    scoped_buf struct buf description = {0};

    if (json_type(schema) != JSON_OBJECT)
        schema = JSON_LITERAL("{}");
    tool_put_name(out, json_get(tool, "name"));
    json_decode(json_get(tool, "description"), &description);
    describe_rules(&description, schema);
    if (description.len)
        json_put_buf(out, "description", &description);
    put_parameters(out, schema_key, schema);
}
