#include "server/agent/calling.h"

#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/mem.h"

#include <ctype.h>
#include <string.h>

#define FINAL "final_answer"

static struct json find_tool(struct json tools, struct json name)
{
    scoped_free char *text = json_strdup(name);

    if (!text)
        return (struct json){0};
    json_each (tool, tools)
        if (json_is(json_get(tool, "name"), text))
            return tool;
    return (struct json){0};
}

void calling_put_tools(struct buf *out, const char *key, struct json tools,
                       struct json answer_schema)
{
    json_open(out, key, '[');
    json_each (tool, tools) {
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
    json_put_str(out, "name", FINAL);
    json_put_str(out, "description", "Gives the answer to the task, and ends it.");
    json_open(out, "parameters", '{');
    json_put_str(out, "type", "object");
    json_open(out, "properties", '{');
    json_open(out, "answer", '{');
    if (json_present(answer_schema))
        json_put_members(out, answer_schema, FIELDS("$defs", "definitions", "$schema"));
    else
        json_put_str(out, "description", "The answer, of any type.");
    json_close(out, '}');
    json_close(out, '}');
    json_put(out, "required", JSON_LITERAL("[\"answer\"]"));
    /* References count from the root, so what they name moves there. */
    json_put_optional(out, "$defs", json_get(answer_schema, "$defs"));
    json_put_optional(out, "definitions", json_get(answer_schema, "definitions"));
    json_close(out, '}');
    json_close(out, '}');
    json_close(out, ']');
}

/* The end of the object that opens at `at`, if its braces balance; else NULL. */
static const char *object_end(const char *at, const char *end)
{
    bool quoted = false;

    for (int depth = 0; at < end; at++) {
        if (quoted && *at == '\\' && at + 1 < end)
            at++;
        else if (*at == '"')
            quoted = !quoted;
        else if (!quoted && (depth += (*at == '{') - (*at == '}')) == 0)
            return at + 1;
    }
    return NULL;
}

static void put_call(struct buf *out, int step, int number, struct json name, struct json arguments)
{
    scoped_free char *id = xprintf("call_%d_%d", step, number);

    json_open(out, NULL, '{');
    json_put_str(out, "id", id);
    json_put(out, "name", name);
    if (json_type(arguments) == JSON_STRING)
        json_put(out, "arguments", arguments);
    else
        json_put_text(out, "arguments", arguments.text, arguments.len);
    json_close(out, '}');
}

void calling_find_in_text(struct buf *out, const char *text, size_t len, struct json tools,
                          int step)
{
    static const char tag[] = "<tool_call>";
    const char *end = text + len, *after = text;
    const char *next_tag = memmem(text, len, tag, strlen(tag));
    bool tagged = next_tag != NULL;
    int count = 0;

    json_open(out, NULL, '[');
    for (const char *at; (at = memchr(after, '{', (size_t)(end - after)));) {
        bool after_tag = memmem(after, (size_t)(at - after), tag, strlen(tag)) != NULL;
        if (next_tag && next_tag < at)
            next_tag = memmem(at, (size_t)(end - at), tag, strlen(tag));
        /* A stray brace in prose must not swallow the calls after it. */
        const char *limit = next_tag && !after_tag ? next_tag : end;
        struct json call = {0};
        struct error err;
        after = object_end(at, limit);
        if (after)
            json_parse(at, (size_t)(after - at), &call, &err);
        else
            after = limit;
        if (json_type(json_get(call, "function")) == JSON_OBJECT)
            call = json_get(call, "function");
        struct json name = json_get(call, "name"), arguments = json_get(call, "arguments");
        if (!arguments.text)
            arguments = json_get(call, "parameters");
        /* Without the tag, an object is a call only if it is plainly not data. */
        bool known = json_is(name, FINAL) || find_tool(tools, name).text;
        if (json_type(name) == JSON_STRING && (after_tag || (known && (arguments.text || tagged))))
            put_call(out, step, ++count, name, arguments);
        else if (after_tag)
            put_call(out, step, ++count, JSON_LITERAL("\"unreadable\""),
                     (struct json){at, (size_t)(after - at)});
    }
    json_close(out, ']');
}

static bool is_final(struct json call)
{
    return json_is(json_get(call, "name"), FINAL);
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

/* Some models give an object's members as the arguments. Absent if there are none. */
static struct json answer_among(struct json arguments)
{
    struct json answer = json_get(arguments, "answer");

    return answer.text || json_same(arguments, JSON_LITERAL("{}")) ? answer : arguments;
}

void calling_put_final_answer(struct buf *out, struct json calls)
{
    json_each (call, calls) {
        scoped_buf struct buf text = {0};
        struct error err;
        if (is_final(call) && !out->len)
            json_put_optional(out, NULL, answer_among(arguments_of(call, &text, &err)));
    }
}

void calling_as_text(struct buf *out, struct json calls)
{
    json_each (call, calls) {
        scoped_buf struct buf text = {0};
        scoped_buf struct buf line = {0};
        struct error err;
        struct json arguments = arguments_of(call, &text, &err);
        json_open(&line, NULL, '{');
        json_put(&line, "name", json_get(call, "name"));
        json_put(&line, "arguments", arguments.text ? arguments : json_get(call, "arguments"));
        json_close(&line, '}');
        buf_printf(out, "%s<tool_call>%s</tool_call>", out->len ? "\n" : "", line.data);
    }
}

/* Our own spelling of a JSON string is also a Python one. */
static void add_string(struct buf *out, const char *text, size_t len)
{
    scoped_buf struct buf quoted = {0};

    json_put_text(&quoted, NULL, text, len);
    buf_add(out, quoted.data, quoted.len);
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
        add_string(out, text.data, text.len);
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
    buf_puts(out, FINAL "(");
    add_literal(out, answer);
    buf_putc(out, ')');
}

/* Appends the call as a Python expression, or fails with what to tell the model. */
static int add_call(struct buf *out, struct json call, struct json tools, bool is_last,
                    struct error *err)
{
    scoped_free char *name = json_strdup(json_get(call, "name"));
    scoped_buf struct buf text = {0};
    struct json arguments = arguments_of(call, &text, err);

    if (!arguments.text)
        return error_set(err, ERR_INVALID, "invalid_arguments", "The call is not valid JSON: %s",
                         err->message);
    if (is_final(call) && !is_last)
        return error_set(err, ERR_INVALID, "invalid_arguments",
                         "Only the first final answer counts");
    if (is_final(call)) {
        struct json answer = answer_among(arguments);
        if (!answer.text)
            return error_set(err, ERR_INVALID, "invalid_arguments",
                             FINAL " needs its argument, answer");
        calling_answer_as_python(out, answer);
        return 0;
    }
    if (!find_tool(tools, json_get(call, "name")).text)
        return error_set(err, ERR_INVALID, "unknown_tool", "There is no tool named %.200s",
                         name ? name : "");
    if (json_type(arguments) != JSON_OBJECT)
        return error_set(err, ERR_INVALID, "invalid_arguments",
                         "The arguments must be a JSON object");
    buf_printf(out, "%s(**", name);
    add_literal(out, arguments);
    buf_putc(out, ')');
    return 0;
}

void calling_as_python(struct buf *out, struct json calls, struct json tools)
{
    size_t count = json_count(calls), left = count;
    bool all_read = true;

    json_each (call, calls)
        all_read &= is_final(call) ||
                    json_is(json_get(find_tool(tools, json_get(call, "name")), "effect"), "read");
    buf_puts(out, "call_tools(\n");
    json_each (call, calls) {
        scoped_buf struct buf code = {0};
        struct error err;
        left--;
        buf_puts(out, "    ");
        if (add_call(&code, call, tools, left == 0, &err) < 0)
            add_string(out, err.message, strlen(err.message));
        else
            buf_printf(out, "%slambda: %s", is_final(call) ? "then=" : "", code.data);
        buf_puts(out, ",\n");
    }
    /* Writes keep the order that the model gave them. */
    buf_puts(out, all_read && count > 1 ? "    parallel=True,\n)" : ")");
}

struct json calling_whole_json(const char *text, size_t len)
{
    const char *end = text + len;
    struct json value = {0};
    struct error err;

    while (text < end && isspace((unsigned char)*text))
        text++;
    while (end > text && isspace((unsigned char)end[-1]))
        end--;
    const char *line_end = memchr(text, '\n', (size_t)(end - text));
    if (line_end && end - line_end > 3 && strncmp(text, "```", 3) == 0 &&
        strncmp(end - 3, "```", 3) == 0) {
        text = line_end;
        end -= 3;
    }
    json_parse(text, (size_t)(end - text), &value, &err);
    return value;
}

void calling_put_plain_answer(struct buf *out, const char *text, size_t len,
                              struct json answer_schema)
{
    struct json value = calling_whole_json(text, len);

    if (value.text && json_present(answer_schema) &&
        !json_is(json_get(answer_schema, "type"), "string"))
        json_put(out, NULL, value);
    else
        json_put_text(out, NULL, text, len);
}
