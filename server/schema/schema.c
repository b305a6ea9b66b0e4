/* Checks a value against rules, on a budget of work: the value comes from a hostile worker. */
#include "server/schema/schema.h"

#include "base/mem.h"
#include "base/text.h"
#include "server/schema/decimal.h"
#include "server/schema/rule.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

/* The unit of work is about one byte scanned. */
#define BUDGET_BASE 8000000
#define BUDGET_PER_BYTE 500
#define BUDGET_MAX 400000000
#define COST_RULE 24
#define COST_REGEX_STEP 16
#define COST_LOOKUP 160
#define COST_IDENTITY 400
#define REGEX_HEAP_KIB (32 * 1024)
#define SHOWN_MAX 300

/* Where a value stands: a chain up to the arguments, which have no place (NULL). */
struct place {
    const struct place *parent;
    const char *name; /* NULL in an array. */
    size_t index;
    int depth;
};

struct walk {
    int64_t budget; /* Once negative, the value is refused whatever the rules said. */
    int depth;
    int quiet;    /* Above zero while trying alternatives, whose faults need no message. */
    int progress; /* How near the last failure came, to pick the alternative that was meant. */
    size_t regex_position;
    pcre2_match_context *regex_context;
    pcre2_match_data *regex_data;
    struct error *err;
};

static bool check(struct walk *walk, const struct rule *rule, struct json value,
                  const struct place *place);

static bool spend(struct walk *walk, size_t cost)
{
    walk->budget -= (int64_t)cost;
    return walk->budget >= 0;
}

static int depth_of(const struct place *place)
{
    return place ? place->depth : 0;
}

static void write_place(struct buf *out, const struct place *place)
{
    if (!place)
        return;
    write_place(out, place->parent);
    if (!place->name) {
        buf_printf(out, "[%zu]", place->index);
        return;
    }
    if (out->len)
        buf_putc(out, '.');
    text_visible(out, place->name, strnlen(place->name, 64));
}

/* Returns false. */
__attribute__((format(printf, 3, 4))) static bool
refuse(struct walk *walk, const struct place *place, const char *format, ...)
{
    scoped_buf struct buf where = {0};
    char detail[2 * SHOWN_MAX];
    va_list args;

    walk->progress = 2 * depth_of(place) + 3;
    if (walk->quiet)
        return false;
    va_start(args, format);
    vsnprintf(detail, sizeof(detail), format, args);
    va_end(args);
    write_place(&where, place);
    error_field(walk->err, "invalid_arguments", NULL, place ? buf_str(&where) : "arguments", "%s",
                detail);
    return false;
}

/* For "%.*s". */
#define SHOWN(json) (int)((json).len < SHOWN_MAX ? (json).len : SHOWN_MAX), (json).text

static bool has_type(unsigned types, struct json value)
{
    return types & 1U << json_type(value) ||
           (types & TYPE_INTEGER && json_type(value) == JSON_NUMBER &&
            decimal_is_integer(decimal_of(value)));
}

static bool refuse_type(struct walk *walk, unsigned types, struct json value,
                        const struct place *place)
{
    scoped_buf struct buf names = {0};

    for (int type = JSON_OBJECT + 1; !walk->quiet && type >= JSON_NULL; type--)
        if (types & 1U << type)
            buf_printf(&names, "%s%s", names.len ? " or " : "",
                       type > JSON_OBJECT ? "an integer" : json_type_name(type));
    if (types)
        refuse(walk, place, "expected %s, not %s", buf_str(&names),
               json_type_name(json_type(value)));
    else
        refuse(walk, place, "is not allowed");
    /* A value of another type altogether was surely not meant for this alternative. */
    walk->progress--;
    return false;
}

/* NULL if the budget does not reach. */
static char *identity_of(struct walk *walk, struct json value)
{
    size_t cost = COST_IDENTITY + 2 * value.len;

    /* Each level of a container is scanned again, and each member is sorted. */
    for (size_t at = 0, depth = 0; json_type(value) >= JSON_ARRAY && at < value.len; at++) {
        char byte = value.text[at];
        if (byte == '"') {
            for (at++; value.text[at] != '"'; cost += depth)
                at += value.text[at] == '\\' ? 2 : 1;
        }
        depth += byte == '[' || byte == '{';
        depth -= byte == ']' || byte == '}';
        cost += depth + (byte == ',' ? COST_IDENTITY : 0);
    }
    return spend(walk, cost) ? value_identity(value) : NULL;
}

static bool check_choices(struct walk *walk, const struct rule *rule, struct json value,
                          const struct place *place)
{
    scoped_free char *identity = identity_of(walk, value);

    if (!identity)
        return false;
    if (rule->constant.text && strcmp(identity, rule->constant_identity) != 0) {
        refuse(walk, place, "expected %.*s", SHOWN(rule->constant));
        /* A wrong tag rules an alternative out, as a wrong type one level up does. */
        walk->progress -= 2;
        return false;
    }
    if (rule->choices.text && !map_get(&rule->choice_identities, identity))
        return refuse(walk, place, "expected one of %.*s", SHOWN(rule->choices));
    return true;
}

static bool check_number(struct walk *walk, const struct rule *rule, struct json value,
                         const struct place *place)
{
    const struct {
        struct json limit;
        int side;
        bool exclusive;
        const char *words;
    } bounds[] = {
        {rule->minimum, 1, false, "at least"},
        {rule->maximum, -1, false, "at most"},
        {rule->exclusive_minimum, 1, true, "more than"},
        {rule->exclusive_maximum, -1, true, "less than"},
    };
    struct decimal number = decimal_of(value);

    for (size_t i = 0; i < countof(bounds); i++) {
        if (!bounds[i].limit.text || !spend(walk, COST_RULE + bounds[i].limit.len))
            continue;
        int order = decimal_compare(number, decimal_of(bounds[i].limit)) * bounds[i].side;
        if (order < 0 || (order == 0 && bounds[i].exclusive))
            return refuse(walk, place, "expected %s %.*s", bounds[i].words, SHOWN(bounds[i].limit));
    }
    if (rule->multiple_of.text && spend(walk, COST_LOOKUP + 8 * value.len) &&
        !decimal_is_multiple(number, decimal_of(rule->multiple_of)))
        return refuse(walk, place, "expected a multiple of %.*s", SHOWN(rule->multiple_of));
    return true;
}

static bool check_range(struct walk *walk, struct range range, size_t count, const char *unit,
                        const struct place *place)
{
    bool few = (int64_t)count < range.min;
    int64_t limit = few ? range.min : range.max;

    if (!few && (int64_t)count <= range.max)
        return true;
    return refuse(walk, place, "expected at %s %" PRId64 " %s%s, not %zu", few ? "least" : "most",
                  limit, unit, limit == 1 ? "" : "s", count);
}

/* PCRE2's own match limit starts afresh at each position and does not count a repeat's scan. */
static int on_regex_step(pcre2_callout_block *step, void *arg)
{
    struct walk *walk = arg;
    size_t from = walk->regex_position, to = step->current_position;

    walk->regex_position = to;
    return spend(walk, COST_REGEX_STEP + (to > from ? to - from : 0)) ? 0 : PCRE2_ERROR_CALLOUT;
}

static bool matches(struct walk *walk, const pcre2_code *regex, const struct buf *text)
{
    if (!walk->regex_context) {
        walk->regex_context = pcre2_match_context_create(NULL);
        walk->regex_data = pcre2_match_data_create(1, NULL);
        pcre2_set_callout(walk->regex_context, on_regex_step, walk);
        pcre2_set_heap_limit(walk->regex_context, REGEX_HEAP_KIB);
    }
    walk->regex_position = 0;
    spend(walk, COST_LOOKUP);
    int result = pcre2_match(regex, (PCRE2_SPTR)buf_str(text), text->len, 0, 0, walk->regex_data,
                             walk->regex_context);
    if (result < PCRE2_ERROR_NOMATCH)
        walk->budget = -1;
    return result >= 0;
}

static bool check_string(struct walk *walk, const struct rule *rule, struct json value,
                         const struct place *place)
{
    scoped_buf struct buf text = {0};
    size_t characters = 0;

    if (!rule->regex && rule->length.min == 0 && rule->length.max == INT64_MAX)
        return true;
    if (!spend(walk, COST_RULE + 4 * value.len))
        return false;
    json_decode(value, &text);
    for (size_t i = 0; i < text.len; i++)
        characters += (text.data[i] & 0xC0) != 0x80;
    if (!check_range(walk, rule->length, characters, "character", place))
        return false;
    if (rule->regex && !matches(walk, rule->regex, &text))
        return refuse(walk, place, "expected a match for the pattern %.*s", SHOWN(rule->pattern));
    return true;
}

static bool check_array(struct walk *walk, const struct rule *rule, struct json value,
                        const struct place *place)
{
    struct place inner = {.parent = place, .depth = depth_of(place) + 1};
    scoped_map struct map seen = {0};

    json_each (item, value) {
        const struct rule *item_rule = inner.index < rule->prefix_items.count
                                           ? rule->prefix_items.items[inner.index]
                                           : rule->items;
        if (!spend(walk, 8) || (item_rule && !check(walk, item_rule, item, &inner)))
            return false;
        if (rule->unique_items) {
            scoped_free char *identity = identity_of(walk, item);
            if (!identity || !spend(walk, COST_IDENTITY) || map_count_up(&seen, identity) > 1)
                return refuse(walk, &inner, "repeats an earlier item; expected unique items");
        }
        inner.index++;
    }
    return check_range(walk, rule->item_count, inner.index, "item", place);
}

static bool refuse_unknown(struct walk *walk, const struct rule *rule, const struct place *place)
{
    scoped_buf struct buf names = {0};

    if (!walk->quiet) {
        json_each_member (key, schema, rule->properties_text) {
            buf_puts(&names, names.len ? ", " : "; expected only: ");
            json_decode(key, &names);
        }
    }
    refuse(walk, place, "is unknown%s", buf_str(&names));
    walk->progress -= 2;
    return false;
}

static bool check_member(struct walk *walk, const struct rule *rule, struct json key,
                         struct json value, const struct place *place)
{
    const struct rule *named = map_get(&rule->properties, place->name);
    bool covered = named != NULL;

    if (rule->property_names && !check(walk, rule->property_names, key, place))
        return false;
    if (named && !check(walk, named, value, place))
        return false;
    for (size_t i = 0; i < rule->name_patterns.count; i++) {
        walk->quiet++;
        bool applies = check(walk, rule->name_patterns.items[i], key, place);
        walk->quiet--;
        if (applies && !check(walk, rule->pattern_properties.items[i], value, place))
            return false;
        covered |= applies;
    }
    if (covered || !rule->additional)
        return true;
    return rule->additional->types ? check(walk, rule->additional, value, place)
                                   : refuse_unknown(walk, rule, place);
}

static bool check_object(struct walk *walk, const struct rule *rule, struct json value,
                         const struct place *place)
{
    struct place inner = {.parent = place, .depth = depth_of(place) + 1};
    scoped_map struct map missing = {0};
    size_t count = 0;

    json_each (key, rule->required) {
        scoped_free char *name = json_strdup(key);
        spend(walk, 2 * (size_t)COST_LOOKUP);
        map_put(&missing, name, walk);
    }
    json_each_member (key, item, value) {
        scoped_free char *name = json_strdup(key);
        inner.name = name;
        if (!spend(walk, COST_LOOKUP + 4 * key.len) || !check_member(walk, rule, key, item, &inner))
            return false;
        map_remove(&missing, name);
        count++;
    }
    if (missing.root) {
        json_each (key, rule->required) {
            scoped_free char *name = json_strdup(key);
            inner.name = name;
            if (map_get(&missing, name))
                return refuse(walk, &inner, "is required");
        }
    }
    return check_range(walk, rule->property_count, count, "member", place);
}

static bool passes(struct walk *walk, const struct rule *rule, struct json value,
                   const struct place *place)
{
    walk->quiet++;
    bool passed = check(walk, rule, value, place);
    walk->quiet--;
    return passed;
}

/* The types that a rule names, itself or through a lone reference. */
static unsigned declared_types(const struct rule *rule)
{
    while (rule->types == TYPE_ANY && rule->all_of.count == 1)
        rule = rule->all_of.items[0];
    return rule->types;
}

static bool check_alternatives(struct walk *walk, const struct rule_list *list, bool only_one,
                               struct json value, const struct place *place)
{
    size_t passed = 0, nearest = 0;
    unsigned types = 0;
    int best = -1;

    for (size_t i = 0; i < list->count && (only_one || !passed); i++) {
        types |= declared_types(list->items[i]);
        if (passes(walk, list->items[i], value, place)) {
            passed++;
        } else if (walk->progress > best && has_type(declared_types(list->items[i]), value)) {
            best = walk->progress;
            nearest = i;
        }
    }
    if (passed > 1)
        return refuse(walk, place, "fits %zu of the oneOf forms; expected exactly one", passed);
    if (passed)
        return true;
    if (best < 0)
        return refuse_type(walk, types, value, place);
    if (!walk->quiet)
        check(walk, list->items[nearest], value, place);
    walk->progress = best;
    return false;
}

static bool check_shape(struct walk *walk, const struct rule *rule, struct json value,
                        const struct place *place)
{
    switch (json_type(value)) {
    case JSON_NUMBER:
        return check_number(walk, rule, value, place);
    case JSON_STRING:
        return check_string(walk, rule, value, place);
    case JSON_ARRAY:
        return !rule->about_parts || check_array(walk, rule, value, place);
    case JSON_OBJECT:
        return !rule->about_parts || check_object(walk, rule, value, place);
    default:
        return true;
    }
}

static bool check_keywords(struct walk *walk, const struct rule *rule, struct json value,
                           const struct place *place)
{
    if (!has_type(rule->types, value))
        return refuse_type(walk, rule->types, value, place);
    if ((rule->constant.text || rule->choices.text) && !check_choices(walk, rule, value, place))
        return false;
    if (!check_shape(walk, rule, value, place))
        return false;
    for (size_t i = 0; i < rule->all_of.count; i++)
        if (!check(walk, rule->all_of.items[i], value, place))
            return false;
    if (rule->any_of.count && !check_alternatives(walk, &rule->any_of, false, value, place))
        return false;
    if (rule->one_of.count && !check_alternatives(walk, &rule->one_of, true, value, place))
        return false;
    if (rule->negated && passes(walk, rule->negated, value, place))
        return refuse(walk, place, "has a form that the schema's \"not\" rules out");
    return true;
}

static bool check(struct walk *walk, const struct rule *rule, struct json value,
                  const struct place *place)
{
    bool scans = rule->about_parts || json_type(value) == JSON_NUMBER;

    if (walk->depth >= RULE_MAX_DEPTH)
        walk->budget = -1;
    if (!spend(walk, COST_RULE + (scans ? value.len : 0)))
        return false;
    walk->depth++;
    bool passed = check_keywords(walk, rule, value, place);
    walk->depth--;
    return passed;
}

static void walk_free(struct walk *walk)
{
    pcre2_match_data_free(walk->regex_data);
    pcre2_match_context_free(walk->regex_context);
}

int schema_check(struct json schema, const char *path, struct error *err)
{
    scoped_rules struct rules rules = {0};

    return rules_compile(&rules, schema, path ? path : "", err) ? 0 : -1;
}

/* As schema_matches(). Fills `err` unless the value fits. */
static int match(struct json schema, struct json value, struct error *err)
{
    scoped_rules struct rules rules = {0};
    const struct rule *root = rules_compile(&rules, schema, "parameters", err);
    int64_t budget = BUDGET_BASE + BUDGET_PER_BYTE * (int64_t)value.len;
    struct walk walk = {.budget = budget < BUDGET_MAX ? budget : BUDGET_MAX, .err = err};

    if (!root)
        return error_set(err, ERR_INVALID, "invalid_arguments", "%s", err->message);
    bool passed = check(&walk, root, value, NULL);
    walk_free(&walk);
    if (walk.budget < 0)
        return error_field(err, "invalid_arguments", NULL, "arguments",
                           "too large or too intricate to check against the tool's schema");
    return passed;
}

int schema_validate(struct json schema, struct json value, struct error *err)
{
    return match(schema, value, err) > 0 ? 0 : -1;
}

int schema_matches(struct json schema, struct json value)
{
    return match(schema, value, IGNORE_ERROR);
}

/* The rules that apply to the value itself. Compiling has left each one VISITED. */
static struct rule_list rules_in_place(struct rule *root)
{
    struct rule_list found = {0};

    *array_push(found.items, found.count) = root;
    for (size_t i = 0; i < found.count; i++) {
        const struct rule *rule = found.items[i];
        const struct rule_list lists[] = {rule->all_of, rule->any_of, rule->one_of};
        for (const struct rule_list *list = lists; list < lists + countof(lists); list++) {
            for (size_t k = 0; k < list->count; k++) {
                if (list->items[k]->cycle_search == VISITED)
                    *array_push(found.items, found.count) = list->items[k];
                list->items[k]->cycle_search = UNVISITED;
            }
        }
    }
    return found;
}

static void list_name(struct json key, struct map *named, struct buf *listing)
{
    scoped_free char *name = json_strdup(key);

    if (!map_get(named, name))
        buf_printf(listing, "%s%s", listing->len ? ", " : "", name);
    map_put(named, name, listing);
}

static bool is_foreseen(struct walk *walk, const struct rule_list *list, struct json key,
                        bool tells)
{
    bool open = false;

    for (size_t i = 0; i < list->count && spend(walk, COST_RULE); i++) {
        const struct rule *rule = list->items[i];
        for (size_t k = 0; k < rule->name_patterns.count; k++)
            if (passes(walk, rule->name_patterns.items[k], key, NULL))
                return true;
        if (rule->property_names && !passes(walk, rule->property_names, key, NULL))
            return false;
        open |= rule->additional && rule->additional->types;
        tells |= rule->additional || rule->name_patterns.count;
    }
    return open || !tells;
}

int schema_check_names(struct json schema, struct json object, const char *path, struct error *err)
{
    scoped_rules struct rules rules = {0};
    struct rule *root = rules_compile(&rules, schema, "parameters", err);
    struct walk walk = {.budget = BUDGET_BASE, .err = err};
    scoped_map struct map named = {0};
    scoped_buf struct buf listing = {0};
    int status = 0;

    if (!root)
        return -1;
    struct rule_list list = rules_in_place(root);
    for (size_t i = 0; i < list.count; i++) {
        json_each_member (key, unused, list.items[i]->properties_text)
            list_name(key, &named, &listing);
        json_each (key, list.items[i]->required)
            list_name(key, &named, &listing);
    }
    json_each_member (key, unused, object) {
        scoped_free char *name = json_strdup(key);
        if (status == 0 && !map_get(&named, name) && !is_foreseen(&walk, &list, key, named.root))
            status = error_field(err, "invalid_field", path, name,
                                 "is not an argument of this tool, which names: %s",
                                 listing.len ? listing.data : "none");
    }
    free(list.items);
    walk_free(&walk);
    return status;
}

bool schema_may_be_costly(struct json text)
{
    /* An escape could spell any of the others. */
    static const char *const signs[] = {"\"pattern", "\"$ref\"", "Of\"", "\"uniqueItems\"", "\\u"};
    bool costly = text.len > 16 * KIB;

    for (size_t i = 0; i < countof(signs) && text.len && !costly; i++)
        costly = memmem(text.text, text.len, signs[i], strlen(signs[i])) != NULL;
    return costly;
}
