#include "server/schema/rule.h"

#include "base/json/fields.h"
#include "base/json/scan.h"
#include "base/json/write.h"
#include "base/mem.h"
#include "server/schema/decimal.h"
#include "server/schema/schema.h"

#include <ctype.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>

/* A keyword being read. */
struct site {
    struct rules *rules;
    struct rule *rule;
    void *target; /* The member of `rule` that the keyword fills. */
    struct json value;
    const char *path;
    struct error *err;
};

static struct rule *compile(struct rules *rules, struct json schema, const char *path,
                            struct error *err);

char *value_identity(struct json value)
{
    scoped_buf struct buf plain = {0};
    struct buf identity = {0};
    const char *copied = value.text;
    struct error duplicate;

    for (struct json token = {0}; json_next_scalar(value, &token);) {
        if (json_type(token) != JSON_NUMBER)
            continue;
        buf_add(&plain, copied, (size_t)(token.text - copied));
        decimal_write(&plain, decimal_of(token));
        copied = token.text + token.len;
    }
    buf_add(&plain, copied, value.len - (size_t)(copied - value.text));
    if (json_canonical(&identity, json_of(&plain), &duplicate) == 0)
        return buf_take(&identity);
    buf_free(&identity);
    return buf_take(&plain);
}

static int expected(const struct site *site, const char *what)
{
    return error_field(site->err, "invalid_field", site->path, NULL, "expected %s", what);
}

static struct rule *new_rule(struct rules *rules)
{
    struct rule *rule = xnew(struct rule, .types = TYPE_ANY);

    rule->length.max = rule->item_count.max = rule->property_count.max = INT64_MAX;
    *array_push(rules->all.items, rules->all.count) = rule;
    return rule;
}

static int add_to(struct rule_list *list, struct rule *rule)
{
    if (!rule)
        return -1;
    *array_push(list->items, list->count) = rule;
    return 0;
}

static unsigned type_bit(struct json name)
{
    int index = choice_index(
        name, FIELDS("null", "boolean", "number", "string", "array", "object", "integer"));

    return index < 0 ? 0 : 1U << (JSON_NULL + index);
}

static int read_type(const struct site *site)
{
    unsigned types = type_bit(site->value);
    bool known = true;

    json_each (name, site->value) {
        known = known && type_bit(name);
        types |= type_bit(name);
    }
    if (!types || !known)
        return expected(site, "null, boolean, integer, number, string, array or object, or an "
                              "array of these names");
    site->rule->types = types;
    return 0;
}

static int read_const(const struct site *site)
{
    site->rule->constant = site->value;
    site->rule->constant_identity = value_identity(site->value);
    return 0;
}

static int read_enum(const struct site *site)
{
    if (!json_at(site->value, 0).text)
        return expected(site, "an array of at least one value");
    site->rule->choices = site->value;
    json_each (choice, site->value) {
        scoped_free char *identity = value_identity(choice);
        map_put(&site->rule->choice_identities, identity, site->rule);
    }
    return 0;
}

static int read_bound(const struct site *site)
{
    *(struct json *)site->target = site->value;
    return json_type(site->value) == JSON_NUMBER ? 0 : expected(site, "a number");
}

static int read_divisor(const struct site *site)
{
    if (read_bound(site) < 0)
        return -1;
    struct decimal divisor = decimal_of(site->value);
    if (divisor.sign <= 0 || divisor.count > DECIMAL_DIVISOR_DIGITS)
        return expected(site, "a positive number of at most 18 significant digits");
    return 0;
}

static int read_count(const struct site *site)
{
    int64_t count = json_int(site->value, -1);

    *(int64_t *)site->target = count;
    return count >= 0 ? 0 : expected(site, "a whole number, 0 or more");
}

static int read_flag(const struct site *site)
{
    *(bool *)site->target = json_true(site->value);
    return json_type(site->value) == JSON_BOOL ? 0 : expected(site, "a boolean");
}

static int read_pattern(const struct site *site)
{
    /* The callouts let a match be charged for its work. */
    const uint32_t options = PCRE2_UTF | PCRE2_DOLLAR_ENDONLY | PCRE2_ALT_BSUX |
                             PCRE2_NEVER_BACKSLASH_C | PCRE2_AUTO_CALLOUT;
    scoped_buf struct buf pattern = {0};
    PCRE2_UCHAR reason[128];
    PCRE2_SIZE offset;
    int code;

    if (json_type(site->value) != JSON_STRING)
        return expected(site, "a string");
    json_decode(site->value, &pattern);
    site->rule->pattern = site->value;
    site->rule->regex =
        pcre2_compile((PCRE2_SPTR)buf_str(&pattern), pattern.len, options, &code, &offset, NULL);
    if (site->rule->regex)
        return 0;
    pcre2_get_error_message(code, reason, sizeof(reason));
    return error_field(site->err, "invalid_field", site->path, NULL,
                       "not a regular expression: %s at offset %zu", (char *)reason, offset);
}

static int read_schema(const struct site *site)
{
    struct rule *rule = compile(site->rules, site->value, site->path, site->err);

    *(struct rule **)site->target = rule;
    return rule ? 0 : -1;
}

static int read_schemas(const struct site *site)
{
    size_t index = 0;

    json_each (schema, site->value) {
        scoped_free char *path = xprintf("%s[%zu]", site->path, index++);
        if (add_to(site->target, compile(site->rules, schema, path, site->err)) < 0)
            return -1;
    }
    return index ? 0 : expected(site, "an array of at least one schema");
}

typedef int member_reader(const struct site *site, const char *name, struct rule *rule);

/* Reads an object of schemas. `keep`, unless NULL, gets each with its name as the site's value. */
static int read_named(const struct site *site, member_reader *keep)
{
    if (json_type(site->value) != JSON_OBJECT)
        return expected(site, "an object of schemas");
    json_each_member (key, schema, site->value) {
        scoped_free char *name = json_strdup(key);
        scoped_free char *path = xprintf("%s.%s", site->path, name);
        struct site member = {site->rules, site->rule, NULL, key, path, site->err};
        struct rule *rule = compile(site->rules, schema, path, site->err);
        if (!rule || (keep && keep(&member, name, rule) < 0))
            return -1;
    }
    return 0;
}

static int keep_property(const struct site *site, const char *name, struct rule *rule)
{
    if (map_get(&site->rule->properties, name))
        return error_field(site->err, "duplicate_field", site->path, NULL, "appears twice");
    map_put(&site->rule->properties, name, rule);
    return 0;
}

static int keep_pattern_property(const struct site *site, const char *name, struct rule *rule)
{
    struct site pattern = *site;

    pattern.rule = new_rule(site->rules);
    add_to(&site->rule->name_patterns, pattern.rule);
    add_to(&site->rule->pattern_properties, rule);
    return read_pattern(&pattern);
}

static int read_properties(const struct site *site)
{
    site->rule->properties_text = site->value;
    return read_named(site, keep_property);
}

static int read_pattern_properties(const struct site *site)
{
    return read_named(site, keep_pattern_property);
}

static int read_definitions(const struct site *site)
{
    return read_named(site, NULL);
}

static int read_required(const struct site *site)
{
    bool names = json_type(site->value) == JSON_ARRAY;

    json_each (name, site->value)
        names = names && json_type(name) == JSON_STRING;
    site->rule->required = site->value;
    return names ? 0 : expected(site, "an array of names");
}

char *schema_pointer_name(const char *token)
{
    struct buf name = {0};

    for (const char *at = token; *at; at++) {
        if (at[0] == '~' && (at[1] == '0' || at[1] == '1')) {
            buf_putc(&name, *++at == '0' ? '~' : '/');
        } else if (at[0] == '%' && isxdigit((unsigned char)at[1]) &&
                   isxdigit((unsigned char)at[2])) {
            buf_putc(&name, (char)strtol((char[]){at[1], at[2], '\0'}, NULL, 16));
            at += 2;
        } else {
            buf_putc(&name, *at);
        }
    }
    return buf_take(&name);
}

static struct json follow(struct json from, const char *token)
{
    scoped_free char *name = schema_pointer_name(token);
    char *end;

    if (json_type(from) != JSON_ARRAY)
        return json_get(from, name);
    size_t index = strtoul(token, &end, 10);
    return *token && !*end ? json_at(from, index) : (struct json){0};
}

static bool is_local(const char *ref)
{
    return ref && ref[0] == '#' && (!ref[1] || ref[1] == '/');
}

struct json schema_follow(struct json root, struct json reference)
{
    scoped_free char *ref = json_strdup(reference);

    if (!is_local(ref))
        return (struct json){0};
    for (char *rest = ref[1] ? ref + 2 : NULL; rest;)
        root = follow(root, strsep(&rest, "/"));
    return root;
}

static int read_ref(const struct site *site)
{
    scoped_free char *ref = json_strdup(site->value);
    struct json target = schema_follow(site->rules->root, site->value);

    if (!is_local(ref))
        return expected(site, "a reference within this schema, such as \"#/$defs/Name\"");
    if (!target.text)
        return error_field(site->err, "invalid_field", site->path, NULL, "%.*s points to nothing",
                           (int)site->value.len, site->value.text);
    return add_to(&site->rule->all_of, compile(site->rules, target, site->path, site->err));
}

static int read_id(const struct site *site)
{
    /* Below the root it would change what references mean. */
    return site->rule == site->rules->all.items[0] ? 0 : expected(site, "$id only at the top");
}

#define AT(member) offsetof(struct rule, member)

static const struct keyword {
    const char *name;
    int (*read)(const struct site *site);
    size_t offset;
    bool about_parts;
} keywords[] = {
    {"type", read_type},
    {"const", read_const},
    {"enum", read_enum},
    {"minimum", read_bound, AT(minimum)},
    {"maximum", read_bound, AT(maximum)},
    {"exclusiveMinimum", read_bound, AT(exclusive_minimum)},
    {"exclusiveMaximum", read_bound, AT(exclusive_maximum)},
    {"multipleOf", read_divisor, AT(multiple_of)},
    {"minLength", read_count, AT(length.min)},
    {"maxLength", read_count, AT(length.max)},
    {"pattern", read_pattern},
    {"minItems", read_count, AT(item_count.min), true},
    {"maxItems", read_count, AT(item_count.max), true},
    {"prefixItems", read_schemas, AT(prefix_items), true},
    {"items", read_schema, AT(items), true},
    {"uniqueItems", read_flag, AT(unique_items), true},
    {"minProperties", read_count, AT(property_count.min), true},
    {"maxProperties", read_count, AT(property_count.max), true},
    {"properties", read_properties, 0, true},
    {"patternProperties", read_pattern_properties, 0, true},
    {"additionalProperties", read_schema, AT(additional), true},
    {"propertyNames", read_schema, AT(property_names), true},
    {"required", read_required, 0, true},
    {"allOf", read_schemas, AT(all_of)},
    {"anyOf", read_schemas, AT(any_of)},
    {"oneOf", read_schemas, AT(one_of)},
    {"not", read_schema, AT(negated)},
    {"$ref", read_ref},
    {"$defs", read_definitions},
    {"definitions", read_definitions},
    {"$id", read_id},
};

_Static_assert(countof(keywords) <= 64, "read_keywords() keeps one bit for each");

static const char *const annotations[] = {
    "title",           "description",      "default",       "format",
    "examples",        "example",          "$schema",       "$comment",
    "deprecated",      "readOnly",         "writeOnly",     "discriminator",
    "contentEncoding", "contentMediaType", "contentSchema", NULL,
};

static int read_keywords(struct rules *rules, struct rule *rule, struct json schema,
                         const char *parent, struct error *err)
{
    uint64_t seen = 0;

    json_each_member (key, value, schema) {
        scoped_free char *name = json_strdup(key);
        if (choice_index(key, annotations) >= 0 || strncmp(name, "x-", 2) == 0)
            continue;
        size_t index = 0;
        while (index < countof(keywords) && strcmp(name, keywords[index].name) != 0)
            index++;
        if (index == countof(keywords))
            return error_field(
                err, "unknown_field", parent, name,
                "this keyword would not be enforced; docs/reference/tools/tools.md lists those "
                "that are");
        if (seen & 1ULL << index)
            return error_field(err, "duplicate_field", parent, name, "appears twice");
        seen |= 1ULL << index;
        rule->about_parts |= keywords[index].about_parts;
        scoped_free char *path = xprintf("%s%s%s", parent, *parent ? "." : "", name);
        struct site site = {rules, rule, (char *)rule + keywords[index].offset, value, path, err};
        if (keywords[index].read(&site) < 0)
            return -1;
    }
    return 0;
}

static struct rule *compile(struct rules *rules, struct json schema, const char *path,
                            struct error *err)
{
    char place[24];

    snprintf(place, sizeof(place), "%td", schema.text - rules->root.text);
    struct rule *rule = map_get(&rules->by_place, place);
    if (rule)
        return rule;
    rule = new_rule(rules);
    map_put(&rules->by_place, place, rule);

    int status = 0;
    rules->depth++;
    if (json_type(schema) == JSON_BOOL)
        rule->types = json_true(schema) ? TYPE_ANY : 0;
    else if (json_type(schema) != JSON_OBJECT)
        status = error_field(err, "invalid_field", path, NULL, "expected a schema, not %s",
                             json_type_name(json_type(schema)));
    else if (rules->depth > RULE_MAX_DEPTH)
        status = error_field(err, "invalid_field", path, NULL, "references nest too deeply");
    else
        status = read_keywords(rules, rule, schema, path, err);
    rules->depth--;
    return status < 0 ? NULL : rule;
}

/* Whether the rule can come back to itself without going into a part of the value. */
static bool loops(struct rule *rule)
{
    const struct rule_list *lists[] = {&rule->all_of, &rule->any_of, &rule->one_of};

    if (rule->cycle_search != UNVISITED)
        return rule->cycle_search == VISITING;
    rule->cycle_search = VISITING;
    for (size_t list = 0; list < countof(lists); list++)
        for (size_t i = 0; i < lists[list]->count; i++)
            if (loops(lists[list]->items[i]))
                return true;
    if (rule->negated && loops(rule->negated))
        return true;
    rule->cycle_search = VISITED;
    return false;
}

struct rule *rules_compile(struct rules *rules, struct json schema, const char *path,
                           struct error *err)
{
    rules->root = schema;
    struct rule *root = compile(rules, schema, path, err);

    for (size_t i = 0; root && i < rules->all.count; i++) {
        if (loops(rules->all.items[i])) {
            error_field(err, "invalid_field", path, NULL, "a $ref leads straight back to itself");
            return NULL;
        }
    }
    return root;
}

void rules_free(struct rules *rules)
{
    for (size_t i = 0; i < rules->all.count; i++) {
        struct rule *rule = rules->all.items[i];
        free(rule->constant_identity);
        map_free(&rule->choice_identities);
        map_free(&rule->properties);
        pcre2_code_free(rule->regex);
        free(rule->prefix_items.items);
        free(rule->name_patterns.items);
        free(rule->pattern_properties.items);
        free(rule->all_of.items);
        free(rule->any_of.items);
        free(rule->one_of.items);
        free(rule);
    }
    free(rules->all.items);
    map_free(&rules->by_place);
}
