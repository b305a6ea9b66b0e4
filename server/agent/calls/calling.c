#include "server/agent/calls/calling.h"

#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/map.h"
#include "base/mem.h"
#include "base/text.h"
#include "server/agent/calls/call_markup.h"
#include "server/agent/calls/coerce.h"
#include "server/agent/calls/literal.h"
#include "server/agent/calls/text_calls.h"
#include "server/agent/tool_index.h"
#include "server/policy/catalog.h"
#include "server/schema/schema.h"

#include <ctype.h>
#include <string.h>

#define RESULT_BYTES (48 * KIB)

/* Some servers leave a prefix or a control token on the name of a native call. */
static char *name_of(struct json call)
{
    scoped_free char *given = json_strdup(json_get(call, "name"));
    char name[CALL_NAME_SIZE];
    const char *rest = call_name_read(given ?: "", name);

    return xstrdup(!*rest || strncmp(rest, "<|", 2) == 0 ? name : given);
}

static struct json tool_of(struct json call, struct json tools)
{
    scoped_free char *name = name_of(call);

    json_each (tool, tools)
        if (json_is(json_get(tool, "name"), name))
            return tool;
    return (struct json){0};
}

static bool is_final(struct json call)
{
    scoped_free char *name = name_of(call);

    return strcmp(name, FINAL_ANSWER) == 0;
}

static void put_moved(struct buf *out, struct json value, bool holds_names);

/* References count from the root. Definitions move there, and all else to the argument `answer`. */
static void put_moved_keyword(struct buf *out, struct json key, struct json value)
{
    scoped_free char *ref = json_is(key, "$ref") ? json_strdup(value) : NULL;

    json_put_key(out, key);
    if (ref && *ref == '#' && strncmp(ref, "#/$defs/", strlen("#/$defs/")) != 0 &&
        strncmp(ref, "#/definitions/", strlen("#/definitions/")) != 0) {
        scoped_free char *moved = xprintf("#/properties/answer%s", ref + 1);
        json_put_str(out, NULL, moved);
    } else if (choice_index(key, FIELDS("const", "enum", "default", "examples", "example")) >= 0) {
        json_put(out, NULL, value);
    } else {
        put_moved(out, value,
                  choice_index(
                      key, FIELDS("properties", "patternProperties", "$defs", "definitions")) >= 0);
    }
}

static void put_moved(struct buf *out, struct json value, bool holds_names)
{
    bool is_object = json_type(value) == JSON_OBJECT;

    if (json_type(value) < JSON_ARRAY) {
        json_put(out, NULL, value);
        return;
    }
    json_open(out, NULL, is_object ? '{' : '[');
    json_each (item, value)
        put_moved(out, item, false);
    json_each_member (key, item, value) {
        if (holds_names) {
            json_put_key(out, key);
            put_moved(out, item, false);
        } else {
            put_moved_keyword(out, key, item);
        }
    }
    json_close(out, is_object ? '}' : ']');
}

void calling_put_tools(struct buf *out, const char *key, struct json tools,
                       struct json answer_schema)
{
    scoped_buf struct buf moved = {0};

    put_moved(&moved, answer_schema, false);
    answer_schema = json_of(&moved);
    json_open(out, key, '[');
    json_each (tool, tools) {
        if (tool_is_deferred(tool))
            continue;
        scoped_free char *about = json_strdup(json_get(tool, "description"));
        scoped_free char *marked =
            xprintf("%s%s", about ? about : "",
                    json_is(json_get(tool, "effect"), "write") ? " (A write.)" : "");
        json_open(out, NULL, '{');
        json_put(out, "name", json_get(tool, "name"));
        json_put_str(out, "description", marked);
        json_put(out, "parameters", json_get(tool, "parameters"));
        json_close(out, '}');
    }
    json_open(out, NULL, '{');
    json_put_str(out, "name", FINAL_ANSWER);
    json_put_str(out, "description", "Gives the answer to the task, and ends it.");
    json_open(out, "parameters", '{');
    json_put_str(out, "type", "object");
    json_open(out, "properties", '{');
    json_open(out, "answer", '{');
    if (json_present(answer_schema))
        json_put_members(out, answer_schema, FIELDS("$defs", "definitions", "$schema", "$id"));
    else
        json_put_str(out, "description", "The answer, of any type.");
    json_close(out, '}');
    json_close(out, '}');
    json_put(out, "required", JSON_LITERAL("[\"answer\"]"));
    json_put_optional(out, "$defs", json_get(answer_schema, "$defs"));
    json_put_optional(out, "definitions", json_get(answer_schema, "definitions"));
    json_close(out, '}');
    json_close(out, '}');
    json_close(out, ']');
}

void calling_put_ordered(struct buf *out, struct json calls)
{
    struct json final = {0};

    json_open(out, NULL, '[');
    json_each (call, calls) {
        if (is_final(call) && !final.text)
            final = call;
        else
            json_put(out, NULL, call);
    }
    json_put_optional(out, NULL, final);
    json_close(out, ']');
}

/* The call's arguments in `text`, which this fills; absent if they are not JSON. */
static struct json arguments_of(struct json call, struct buf *text, struct error *err)
{
    struct json arguments = {0};

    json_decode(json_get(call, "arguments"), text);
    if (!buf_str(text)[strspn(buf_str(text), " \t\r\n")])
        return JSON_LITERAL("{}");
    if (json_parse(text->data, text->len, &arguments, err) < 0)
        return arguments;
    if (json_type(arguments) == JSON_NULL)
        return JSON_LITERAL("{}");
    /* Some models encode the object twice. */
    scoped_buf struct buf inner = {0};
    struct json object = {0};
    json_decode(arguments, &inner);
    if (json_parse(inner.data, inner.len, &object, err) < 0 || json_type(object) != JSON_OBJECT)
        return arguments;
    buf_truncate(text, 0);
    buf_add(text, object.text, object.len);
    return json_of(text);
}

/* The call that a call through the index stands for, in `direct`; or else `call` itself. */
static struct json unwrap(struct json call, struct json tools, struct buf *direct)
{
    scoped_buf struct buf text = {0};

    if (!tool_index_calls(tool_of(call, tools)))
        return call;
    struct json given = arguments_of(call, &text, IGNORE_ERROR);
    struct json arguments = json_get(given, "arguments");
    json_open(direct, NULL, '{');
    json_put(direct, "name", json_get(given, "name"));
    if (json_type(arguments) == JSON_STRING)
        json_put(direct, "arguments", arguments);
    else
        json_put_text(direct, "arguments", arguments.text ?: "", arguments.len);
    json_close(direct, '}');
    return tool_of(json_of(direct), tools).text ? json_of(direct) : call;
}

/* Some models give an object's members as the arguments. Writes nothing if there are none. */
static void put_answer(struct buf *out, struct json arguments, struct json schema)
{
    struct json answer = json_get(arguments, "answer");

    if (!answer.text && !json_same(arguments, JSON_LITERAL("{}")))
        answer = arguments;
    if (answer.text)
        coerce_put(out, schema, answer);
}

void calling_put_final_answer(struct buf *out, struct json calls, struct json answer_schema)
{
    json_each (call, calls) {
        scoped_buf struct buf text = {0};
        if (is_final(call) && !out->len)
            put_answer(out, arguments_of(call, &text, IGNORE_ERROR), answer_schema);
    }
}

void calling_as_text(struct buf *out, struct json calls)
{
    json_each (call, calls) {
        scoped_buf struct buf text = {0};
        scoped_buf struct buf line = {0};
        struct error err;
        struct json arguments = arguments_of(call, &text, &err);
        if (json_is(json_get(call, "name"), UNREADABLE_CALL)) {
            buf_printf(out, "%s%s", out->len ? "\n" : "", buf_str(&text));
            continue;
        }
        json_open(&line, NULL, '{');
        json_put(&line, "name", json_get(call, "name"));
        json_put(&line, "arguments", arguments.text ? arguments : json_get(call, "arguments"));
        json_close(&line, '}');
        buf_printf(out, "%s<tool_call>%s</tool_call>", out->len ? "\n" : "", line.data);
    }
}

static void add_literal(struct buf *out, struct json value)
{
    scoped_buf struct buf text = {0};
    const char *separator = "";

    switch (json_type(value)) {
    case JSON_OBJECT:
        buf_putc(out, '{');
        json_each_member (key, item, value) {
            buf_puts(out, separator);
            add_literal(out, key);
            buf_puts(out, ": ");
            add_literal(out, item);
            separator = ", ";
        }
        buf_putc(out, '}');
        break;
    case JSON_ARRAY:
        buf_putc(out, '[');
        json_each (item, value) {
            buf_puts(out, separator);
            add_literal(out, item);
            separator = ", ";
        }
        buf_putc(out, ']');
        break;
    case JSON_STRING:
        json_decode(value, &text);
        literal_add_string(out, text.data, text.len);
        break;
    case JSON_NUMBER:
        buf_add(out, value.text, value.len);
        break;
    default:
        buf_puts(out, !json_present(value) ? "None" : json_true(value) ? "True" : "False");
    }
}

void calling_answer_as_python(struct buf *out, struct json answer)
{
    buf_puts(out, FINAL_ANSWER "(");
    add_literal(out, answer);
    buf_putc(out, ')');
}

/* Appends the call as a Python expression, or fails with what to tell the model. */
static int add_call(struct buf *out, struct json call, struct json tools, struct json answer_schema,
                    bool is_last, struct error *err)
{
    scoped_free char *name = name_of(call);
    scoped_buf struct buf text = {0}, typed = {0};
    struct json arguments = arguments_of(call, &text, err), tool = tool_of(call, tools);

    if (!tool.text && strcmp(name, UNREADABLE_CALL) == 0)
        return error_set(
            err, ERR_INVALID, "invalid_arguments",
            "The call was not made: it is incomplete, or not valid JSON. Call the tool "
            "again, with its name and all its arguments. If this was your answer, "
            "give it to " FINAL_ANSWER);
    if (!arguments.text)
        return error_set(err, ERR_INVALID, "invalid_arguments", "The call is not valid JSON: %s",
                         err->message);
    if (is_final(call) && !is_last)
        return error_set(err, ERR_INVALID, "invalid_arguments",
                         "Only the first final answer counts");
    if (is_final(call)) {
        put_answer(&typed, arguments, answer_schema);
        if (!typed.len)
            return error_set(err, ERR_INVALID, "invalid_arguments",
                             FINAL_ANSWER " needs its argument, answer");
        calling_answer_as_python(out, json_of(&typed));
        return 0;
    }
    if (!tool.text)
        return error_set(err, ERR_INVALID, "unknown_tool", "There is no tool named %.200s", name);
    if (json_type(arguments) != JSON_OBJECT)
        return error_set(err, ERR_INVALID, "invalid_arguments",
                         "The arguments must be a JSON object");
    coerce_put(&typed, json_get(tool, "parameters"), arguments);
    buf_printf(out, "%s(**", name);
    add_literal(out, json_of(&typed));
    buf_putc(out, ')');
    return 0;
}

void calling_as_python(struct buf *out, struct json calls, struct json tools,
                       struct json answer_schema)
{
    size_t count = json_count(calls), left = count, waits = 0, others = 0;
    bool all_read = true;

    json_each (call, calls) {
        scoped_buf struct buf direct = {0};
        struct json tool = tool_of(unwrap(call, tools, &direct), tools);
        all_read &= is_final(call) || json_is(json_get(tool, "effect"), "read");
        if (tool_kind_waits(tool_kind_of(tool)))
            waits++;
        else
            others += !is_final(call);
    }
    buf_puts(out, "call_tools(\n");
    json_each (call, calls) {
        scoped_buf struct buf code = {0}, direct = {0};
        struct error err;
        left--;
        buf_puts(out, "    ");
        if (add_call(&code, unwrap(call, tools, &direct), tools, answer_schema, left == 0, &err) <
            0)
            literal_add_string(out, err.message, strlen(err.message));
        else
            buf_printf(out, "%slambda: %s", is_final(call) ? "then=" : "", code.data);
        buf_puts(out, ",\n");
    }
    /* Writes keep the order that the model gave them, and so does what follows a wait. */
    buf_puts(out, all_read && count > 1 && !(waits && others) ? "    parallel=True,\n)" : ")");
}

/* The same text for the same call, however its numbers and strings are spelt. */
static char *identity_of(struct json target, struct json arguments)
{
    scoped_free char *value = value_identity(arguments);

    return xprintf("%.*s%s", (int)target.len, target.text, value);
}

static void put_result(struct buf *out, struct json made, size_t room)
{
    struct json result = json_get(made, "result"), error = json_get(made, "error");
    scoped_buf struct buf text = {0}, shown = {0};

    buf_puts(&text, json_present(error) ? "Error: " : "");
    if (json_present(error) || json_type(result) == JSON_STRING)
        json_decode(json_present(error) ? json_get(error, "message") : result, &text);
    else
        json_minify(&text, json_or_null(result));
    text_shorten(&shown, buf_str(&text), text.len, room);
    json_put_buf(out, NULL, &shown);
}

void calling_put_results(struct buf *out, struct json calls, struct json tools, struct json made)
{
    size_t room = RESULT_BYTES / (json_count(calls) + 1);
    scoped_map struct map recorded = {0}, asked = {0};
    __attribute__((cleanup(map_free_with_values))) struct map records = {0};

    /* Equal calls are told apart by their order. */
    json_each (call, made) {
        scoped_free char *same = identity_of(json_get(call, "target"), json_get(call, "arguments"));
        scoped_free char *key = xprintf("%d %s", (int)map_count_up(&recorded, same), same);
        map_put(&records, key, xnew(struct json, call.text, call.len));
    }
    json_open(out, NULL, '[');
    json_each (given, calls) {
        scoped_buf struct buf text = {0}, typed = {0}, direct = {0};
        struct json call = unwrap(given, tools, &direct);
        struct json tool = tool_of(call, tools),
                    arguments = arguments_of(call, &text, IGNORE_ERROR);
        const struct json *record = NULL;
        if (tool.text && arguments.text) {
            coerce_put(&typed, json_get(tool, "parameters"), arguments);
            scoped_free char *same = identity_of(json_get(tool, "name"), json_of(&typed));
            scoped_free char *key = xprintf("%d %s", (int)map_count_up(&asked, same), same);
            record = map_get(&records, key);
        }
        if (record)
            put_result(out, *record, room);
        else
            json_put_null(out, NULL);
    }
    json_close(out, ']');
}

static const char *find_fence(const char *text, const char *end)
{
    for (const char *at = text; end - at >= 3; at++)
        if ((*at == '`' || *at == '~') && at[1] == *at && at[2] == *at)
            return at;
    return NULL;
}

/* Less white space, and whatever is left of a closing fence. */
static struct json bare_json(const char *text, const char *end)
{
    struct json value = {0};

    while (end > text && (isspace((unsigned char)end[-1]) || end[-1] == '`' || end[-1] == '~'))
        end--;
    json_parse(text, (size_t)(end - text), &value, IGNORE_ERROR);
    return value;
}

struct json calling_whole_json(const char *text, size_t len)
{
    const char *end = text + len, *fence = find_fence(text, end), *body = fence;
    struct json value = bare_json(text, end);

    if (value.text || !fence)
        return value;
    while (body < end && (*body == *fence || *body == ' '))
        body++;
    if (end - body >= 4 && strncasecmp(body, "json", 4) == 0)
        body += 4;
    /* No line of JSON starts with a fence. */
    const char *closer = memmem(body, (size_t)(end - body), *fence == '`' ? "\n```" : "\n~~~", 4);
    const char *rest = closer ? closer + 1 : end;
    while (rest < end && *rest == *fence)
        rest++;
    return find_fence(rest, end) ? value : bare_json(body, closer ?: end);
}

void calling_put_plain_answer(struct buf *out, const char *text, size_t len,
                              struct json answer_schema)
{
    struct json value = calling_whole_json(text, len);
    size_t margin = strspn(text, " \t\r\n");

    json_put_text(out, NULL, text, len);
    if (!value.text || !json_present(answer_schema) ||
        json_is(json_get(answer_schema, "type"), "string"))
        return;
    /* Words before the fence are part of an answer that may be text. */
    bool has_words = value.text > text + margin && !strchr("`~", text[margin]);
    if (has_words && schema_validate(answer_schema, json_of(out), IGNORE_ERROR) == 0)
        return;
    buf_truncate(out, 0);
    coerce_put(out, answer_schema, value);
}
