/* A schema read into a graph, so that checking a value never searches the schema's text. */
#pragma once

#include "base/json/json.h"
#include "base/map.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

/* Bits of `types`: one for each json_type, and this one. */
#define TYPE_INTEGER (1U << (JSON_OBJECT + 1))
#define TYPE_ANY (~0U)

/* Deeper than this, through references and values together, is refused to spare the stack. */
#define RULE_MAX_DEPTH 1024

struct rule_list {
    struct rule **items;
    size_t count;
};

struct range {
    int64_t min, max;
};

/* Slices borrow the schema's text. Every rule belongs to the `struct rules` that made it. */
struct rule {
    unsigned types; /* Zero for the schema `false`. */
    struct json constant, choices;
    char *constant_identity;
    struct map choice_identities;

    struct json minimum, maximum, exclusive_minimum, exclusive_maximum, multiple_of;

    struct range length;
    struct json pattern;
    pcre2_code *regex;

    bool about_parts; /* It has a keyword for arrays or objects. */
    struct range item_count;
    struct rule_list prefix_items;
    struct rule *items;
    bool unique_items;

    struct range property_count;
    struct json properties_text, required;
    struct map properties;
    struct rule_list name_patterns, pattern_properties; /* In pairs. */
    struct rule *additional, *property_names;

    struct rule_list all_of, any_of, one_of; /* A $ref is one more of `all_of`. */
    struct rule *negated;

    enum {
        UNVISITED,
        VISITING,
        VISITED
    } cycle_search;
};

struct rules {
    struct json root;
    struct rule_list all;
    struct map by_place;
    int depth;
};

#define scoped_rules __attribute__((cleanup(rules_free)))

/* Returns the root's rule. `rules` starts as `{0}`, and is to be freed even after a failure. */
struct rule *rules_compile(struct rules *rules, struct json schema, const char *path,
                           struct error *err);
void rules_free(struct rules *rules);
