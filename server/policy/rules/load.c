/* Checking rules when they are loaded. */
#include "server/policy/rules/rules.h"

#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/mem.h"
#include "server/policy/hosts.h"
#include "server/schema/schema.h"

#include <string.h>

#define MAX_RULES 256
#define MAX_BYTES (256 * KIB)
#define MAX_NAME 64
#define MAX_TEXT 500
#define MAX_SOURCES 32
#define MAX_WINDOW_SECONDS INT32_MAX
#define MAX_LIMIT 1e300
#define MAX_HOPS 8 /* Through a schema's references, arrays and alternatives. */
#define NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-."

static char *path_of_rule(const char *path, size_t index)
{
    return xprintf("%s%srules[%zu]", path, *path ? "." : "", index);
}

static int check_text(struct json object, const char *path, const char *key, struct error *err)
{
    struct json text = {0};

    if (field_get(object, path, key, JSON_STRING, &text, err) < 0)
        return -1;
    if (text.text && (json_is(text, "") || text.len > MAX_TEXT + 2))
        return error_field(err, "invalid_field", path, key, "expected 1 to %d bytes", MAX_TEXT);
    return 0;
}

static int check_names(struct json list, const char *path, const char *key, size_t most,
                       struct error *err)
{
    size_t count = 0;
    bool all_text = true;

    rule_each (item, list) {
        all_text &= json_type(item) == JSON_STRING;
        count++;
    }
    if (!all_text || !count || count > most)
        return error_field(err, "invalid_field", path, key, "expected 1 to %zu names", most);
    return 0;
}

static int check_targets(struct json rule, const char *path, struct error *err)
{
    struct json tool = json_get(rule, "tool"), host = json_get(rule, "host");
    scoped_free char *pattern = json_strdup(json_get(rule, "path"));
    scoped_buf struct buf hosts = {0};

    json_open(&hosts, NULL, '[');
    rule_each (item, host)
        json_put(&hosts, NULL, item);
    json_close(&hosts, ']');
    if (!json_present(tool) && !json_count(json_of(&hosts)))
        return error_field(err, "missing_field", path, "tool",
                           "is required, unless there is a host");
    if ((json_present(tool) && check_names(tool, path, "tool", MAX_RULES, err) < 0) ||
        hosts_check(json_of(&hosts), path, "host", err) < 0 ||
        check_text(rule, path, "path", err) < 0)
        return -1;
    if (pattern && (!json_present(host) || *pattern != '/' || strchr(pattern, '?')))
        return error_field(err, "invalid_field", path, "path",
                           "goes with a host, starts with / and has no query");
    return 0;
}

static int check_total(struct json total, const char *rule_path, struct error *err)
{
    scoped_free char *path = xprintf("%s.total", rule_path);
    int64_t window = 0;
    double over = 0;
    int per = 0;

    if (fields_check(total, path, FIELDS("of", "over", "per", "window_seconds"), err) < 0 ||
        check_text(total, path, "of", err) < 0 || field_require(total, path, "over", err) < 0 ||
        field_double(total, path, "over", 0, MAX_LIMIT, &over, err) < 0 ||
        field_require(total, path, "per", err) < 0 ||
        field_choice(total, path, "per", FIELDS("run", "family", "subject", "project"), &per, err) <
            0)
        return -1;
    return field_int(total, path, "window_seconds", 1, MAX_WINDOW_SECONDS, &window, err);
}

static int check_unless_from(struct json unless, const char *rule_path, struct error *err)
{
    scoped_free char *path = xprintf("%s.unless_from", rule_path);

    if (fields_check(unless, path, FIELDS("argument", "sources"), err) < 0 ||
        field_require(unless, path, "argument", err) < 0 ||
        check_text(unless, path, "argument", err) < 0 ||
        field_require(unless, path, "sources", err) < 0)
        return -1;
    return check_names(json_get(unless, "sources"), path, "sources", MAX_SOURCES, err);
}

static int check_rule(struct json rule, const char *path, struct error *err)
{
    scoped_free char *name = NULL;
    scoped_free char *when_path = xprintf("%s.when", path);
    struct json when = {0}, total = {0}, unless = {0};
    int action = 0;

    if (fields_check(rule, path,
                     FIELDS("name", "description", "tool", "host", "path", "when", "total",
                            "unless_from", "action"),
                     err) < 0 ||
        field_require(rule, path, "name", err) < 0 || field_str(rule, path, "name", &name, err) < 0)
        return -1;
    if (!*name || strlen(name) > MAX_NAME || name[strspn(name, NAME_CHARACTERS)])
        return error_field(err, "invalid_field", path, "name",
                           "expected 1 to %d letters, digits, _, - and .", MAX_NAME);
    if (check_text(rule, path, "description", err) < 0 || check_targets(rule, path, err) < 0 ||
        field_require(rule, path, "action", err) < 0 ||
        field_choice(rule, path, "action", FIELDS("ask", "deny"), &action, err) < 0 ||
        field_get(rule, path, "when", JSON_OBJECT, &when, err) < 0 ||
        field_get(rule, path, "total", JSON_OBJECT, &total, err) < 0 ||
        field_get(rule, path, "unless_from", JSON_OBJECT, &unless, err) < 0 ||
        (when.text && schema_check(when, when_path, err) < 0) ||
        (total.text && check_total(total, path, err) < 0))
        return -1;
    return unless.text ? check_unless_from(unless, path, err) : 0;
}

int rules_check(struct json holder, const char *path, struct error *err)
{
    struct json rules = {0};
    size_t index = 0;

    if (field_get(holder, path, "rules", JSON_ARRAY, &rules, err) < 0)
        return -1;
    if (rules.len > MAX_BYTES || json_count(rules) > MAX_RULES)
        return error_field(err, "invalid_field", path, "rules",
                           "may be at most %d, in at most %zu KiB", MAX_RULES, MAX_BYTES / KIB);
    json_each (rule, rules) {
        scoped_free char *where = path_of_rule(path, index++);
        if (check_rule(rule, where, err) < 0)
            return -1;
    }
    return 0;
}

/* The names of one rule, and what they are checked against. */
struct naming {
    struct json rule;
    const char *path;
    const struct toolset *offered;
    struct map tools; /* Each `struct json`, by name. */
    struct error *err;
};

static bool foresees(struct json schema, const char *name)
{
    scoped_buf struct buf object = {0};

    json_open(&object, NULL, '{');
    json_put_null(&object, name);
    json_close(&object, '}');
    return !json_present(schema) ||
           schema_check_names(schema, json_of(&object), "", IGNORE_ERROR) == 0;
}

/* Follows a schema to the one object that it describes. Absent if that is not plain to see. */
static struct json object_of(struct json root, struct json schema)
{
    for (int hops = 0; hops < MAX_HOPS && !json_get(schema, "properties").text; hops++) {
        struct json options = json_get(schema, "anyOf");
        if (json_get(schema, "$ref").text)
            schema = schema_follow(root, json_get(schema, "$ref"));
        else if (json_count(options) == 2 && json_is(json_get(json_at(options, 1), "type"), "null"))
            schema = json_at(options, 0);
        else
            schema = json_get(schema, "items");
    }
    for (const char *const *key = FIELDS("allOf", "anyOf", "oneOf", "$ref", "patternProperties");
         *key; key++)
        if (json_get(schema, *key).text)
            return (struct json){0};
    struct json others = json_get(schema, "additionalProperties");
    return json_true(others) || json_type(others) == JSON_OBJECT ? (struct json){0} : schema;
}

/* Below the top, a name is refused only where the schema plainly lacks it. */
static bool has_argument(struct json tool, const char *path)
{
    struct json root = json_get(tool, "parameters"), schema = root;
    scoped_free char *copy = xstrdup(path);
    char *rest = copy, *name = strsep(&rest, ".");

    if (foresees(root, path) && (!rest || json_get(json_get(root, "properties"), path).text))
        return true;
    if (!foresees(root, name))
        return false;
    while (rest) {
        schema = object_of(root, json_get(json_get(schema, "properties"), name));
        struct json members = json_get(schema, "properties");
        if (!json_count(members) || json_get(members, rest).text)
            return true;
        name = strsep(&rest, ".");
        if (!json_get(members, name).text)
            return false;
    }
    return true;
}

/* A tool must have it; of an API or an MCP server, one tool at least. */
static int check_argument(const struct naming *naming, const char *key, const char *argument)
{
    rule_each (item, json_get(naming->rule, "tool")) {
        scoped_free char *name = json_strdup(item);
        const struct json *tool = map_get(&naming->tools, name);
        struct json members = json_get(json_get(naming->offered->servers, name), "tools");
        bool found = tool ? has_argument(*tool, argument) : !json_count(members);
        for (struct json member = {0}; !tool && !found && json_next(members, NULL, &member);) {
            scoped_free char *member_name = json_strdup(member);
            const struct json *its = map_get(&naming->tools, member_name);
            found = its && has_argument(*its, argument);
        }
        if (!found)
            return error_field(naming->err, "invalid_field", naming->path, key,
                               "\"%.100s\" is not an argument of %s", argument, name);
    }
    return 0;
}

static int check_member(const struct naming *naming, const char *prefix, struct json name,
                        struct json schema);

/* `prefix` is the path of the value that `schema` is about, with its dot. */
static int check_condition(const struct naming *naming, const char *prefix, struct json schema)
{
    if (json_type(schema) != JSON_OBJECT)
        return 0;
    json_each_member (name, inner, json_get(schema, "properties"))
        if (check_member(naming, prefix, name, inner) < 0)
            return -1;
    json_each (name, json_get(schema, "required"))
        if (check_member(naming, prefix, name, (struct json){0}) < 0)
            return -1;
    for (const char *const *key = FIELDS("allOf", "anyOf", "oneOf", "not", "items"); *key; key++)
        rule_each (inner, json_get(schema, *key))
            if (check_condition(naming, prefix, inner) < 0)
                return -1;
    return 0;
}

static int check_member(const struct naming *naming, const char *prefix, struct json name,
                        struct json schema)
{
    scoped_free char *own = json_strdup(name);
    scoped_free char *argument = xprintf("%s%s", prefix, own);
    scoped_free char *below = xprintf("%s.", argument);

    return check_argument(naming, "when", argument) < 0 ? -1
                                                        : check_condition(naming, below, schema);
}

/* The tools of an MCP server that is down are not known, so until it is up any name will do. */
static int check_tool(const struct naming *naming, const char *key, const char *name)
{
    const struct json *tool = map_get(&naming->tools, name);

    if (tool && json_is(json_get(*tool, "type"), "python"))
        return error_field(naming->err, "invalid_field", naming->path, key,
                           "%s is a Python tool, which runs in the sandbox, where the server does "
                           "not see its calls; write a rule for the hosts that it uses",
                           name);
    if (tool || json_get(naming->offered->servers, name).text)
        return 0;
    json_each_member (unused, server, naming->offered->servers)
        if (json_present(json_get(server, "error")))
            return 0;
    return error_field(naming->err, "unknown_tool", naming->path, key,
                       "\"%.100s\" is not a tool, an API or an MCP server", name);
}

static int check_rule_names(const struct naming *naming)
{
    struct json rule = naming->rule, unless = json_get(rule, "unless_from");
    scoped_free char *summed = json_strdup(json_get(json_get(rule, "total"), "of"));
    scoped_free char *traced = json_strdup(json_get(unless, "argument"));

    rule_each (item, json_get(rule, "tool")) {
        scoped_free char *name = json_strdup(item);
        if (check_tool(naming, "tool", name) < 0)
            return -1;
    }
    rule_each (item, json_get(unless, "sources")) {
        scoped_free char *name = json_strdup(item);
        if (choice_index(item, FIELDS("task", "variables", "ask_user", "wait_for_signal")) >= 0)
            continue;
        name[strcspn(name, ".")] = '\0';
        if (check_tool(naming, "unless_from.sources", name) < 0)
            return -1;
        if (!map_get(&naming->tools, name) && json_get(naming->offered->servers, name).text)
            return error_field(naming->err, "invalid_field", naming->path, "unless_from.sources",
                               "%s stands for many tools; name those that can be trusted", name);
    }
    if ((summed && check_argument(naming, "total.of", summed) < 0) ||
        (traced && check_argument(naming, "unless_from.argument", traced) < 0))
        return -1;
    return check_condition(naming, "", json_get(rule, "when"));
}

int rules_check_names(struct json rules, const char *path, const struct toolset *offered,
                      struct json own, struct error *err)
{
    if (!json_count(rules))
        return 0;
    scoped_tools_by_name struct map tools = tools_by_name(offered->tools);
    scoped_map struct map seen = {0};
    size_t index = 0;

    json_each (tool, own) {
        scoped_free char *name = json_strdup(json_get(tool, "name"));
        scoped_free struct json *replaced = map_get(&tools, name);
        map_put(&tools, name, xnew(struct json, tool.text, tool.len));
    }
    json_each (rule, rules) {
        scoped_free char *where = path_of_rule(path, index++);
        scoped_free char *name = json_strdup(json_get(rule, "name"));
        if (map_count_up(&seen, name) > 1)
            return error_field(err, "duplicate_field", where, "name", "\"%s\" appears twice", name);
        if (check_rule_names(&(struct naming){rule, where, offered, tools, err}) < 0)
            return -1;
    }
    return 0;
}

static void put_joined(struct buf *out, struct json kept, struct json added)
{
    scoped_map struct map seen = {0};

    json_open(out, "rules", '[');
    json_each (rule, kept) {
        scoped_free char *spelling = value_identity(rule);
        map_put(&seen, spelling, out);
        json_put(out, NULL, rule);
    }
    json_each (rule, added) {
        scoped_free char *spelling = value_identity(rule);
        if (!map_get(&seen, spelling))
            json_put(out, NULL, rule);
    }
    json_close(out, ']');
}

void rules_merge_agents(struct buf *out, struct json under, struct json over)
{
    struct json kept = json_get(under, "rules"), added = json_get(over, "rules");
    scoped_buf struct buf merged = {0};

    /* What is amiss with the added ones, rules_check() will name. */
    if (!json_count(kept) || json_type(over) != JSON_OBJECT ||
        (json_present(added) && (json_type(added) != JSON_ARRAY || added.len > MAX_BYTES))) {
        json_put_merged(out, NULL, under, over);
        return;
    }
    json_put_merged(&merged, NULL, under, over);
    json_open(out, NULL, '{');
    json_put_members(out, json_of(&merged), FIELDS("rules"));
    put_joined(out, kept, added);
    json_close(out, '}');
}
